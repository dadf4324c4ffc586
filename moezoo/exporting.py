"""`moezoo export`: from a stored result to a folder for `transformers` or PEFT."""

import shutil

import torch

from moezoo.loading import Blueprint
from moezoo.weights.adapter import ADAPTER_FILE
from moezoo.weights.checkpoint import open_tensors
from moezoo.weights.export import save_pretrained
from moezoo.weights.folder import check_destination, staged, write_files
from moezoo.weights.merge import merge_lora
from moezoo.weights.repository import ADAPTER_CONFIG, json_bytes
from moezoo.weights.source import rebased


def export(name: str, output: str, *, base: str | None, merge: bool, overwrite: bool) -> None:
    check_destination(output, overwrite)
    source = rebased(name, None, base)
    if source.adapter and not merge:
        config, tensors = source.adapter.json(ADAPTER_CONFIG), source.adapter.fetch(ADAPTER_FILE)
        if base is not None:
            Blueprint(source, torch.device("meta"))  # checks that the adapter fits that base
            config |= {"base_model_name_or_path": source.base.name, "revision": source.base.commit}
        with open_tensors(tensors), staged(output, overwrite) as staging:  # opening it proves it whole
            shutil.copyfile(tensors, staging / ADAPTER_FILE)
            write_files(staging, {**source.files, ADAPTER_CONFIG: json_bytes(config)})
        return
    blueprint = Blueprint(source, torch.device("cpu"))
    blueprint.check_weights_fit(None)
    blueprint.fetch()
    model = blueprint.build(None)
    if source.adapter:
        merge_lora(model)
    save_pretrained(model, output, overwrite=overwrite)
