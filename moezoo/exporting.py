"""`moezoo export`: from a stored result or a checkpoint to a folder for `transformers` or PEFT.

A whole model passes through memory one parameter and one output file at a time.
"""

import shutil
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import torch
from torch import Tensor

from moezoo.checkpoints.checkpoint import MODEL_FOLDER, Checkpoint
from moezoo.checkpoints.tensors import Reader, weight_key
from moezoo.errors import DivergenceError, ModelError, UsageError
from moezoo.loading import DTYPES, Blueprint
from moezoo.nn.decoder import Decoder
from moezoo.nn.linear import Lora
from moezoo.nn.lora import add_lora
from moezoo.weights.adapter import ADAPTER_FILE, write_adapter
from moezoo.weights.export import write_model
from moezoo.weights.folder import check_destination, staged, write_files
from moezoo.weights.merge import merged
from moezoo.weights.repository import ADAPTER_CONFIG, json_bytes
from moezoo.weights.source import Source, is_checkpoint, rebased
from moezoo.weights.tensor_files import open_tensors

_META = torch.device("meta")


def export(name: str, output: str, *, base: str | None, merge: bool, overwrite: bool) -> None:
    check_destination(output, overwrite)
    if is_checkpoint(path := Path(name).expanduser()):
        _export_checkpoint(Checkpoint.open(path), output, base, merge, overwrite)
        return
    source = rebased(name, None, base)
    if source.adapter and not merge:
        config, tensors = source.adapter.json(ADAPTER_CONFIG), source.adapter.fetch(ADAPTER_FILE)
        if base is not None:
            Blueprint(source, _META)  # checks that the adapter fits that base
            config |= {"base_model_name_or_path": source.base.name, "revision": source.base.commit}
        with open_tensors(tensors), staged(output, overwrite) as staging:  # opening it proves it whole
            shutil.copyfile(tensors, staging / ADAPTER_FILE)
            write_files(staging, {**source.files, ADAPTER_CONFIG: json_bytes(config)})
        return
    blueprint = Blueprint(source, torch.device("cpu"))
    weights = blueprint.fetch()
    model, origin = blueprint.model, blueprint.origin(weights.dtypes)
    write_model(model.spec, origin, merged(model, weights.read), output, overwrite)


def _export_checkpoint(checkpoint: Checkpoint, output: str, base: str | None, merge: bool, overwrite: bool) -> None:
    recipe, began_from, reader = checkpoint.manifest.recipe, checkpoint.manifest.base, Reader(checkpoint.path)
    blueprint = Blueprint(Source(checkpoint.path / MODEL_FOLDER), torch.device("cpu"))
    model = blueprint.model
    origin = blueprint.origin({name: getattr(torch, dtype) for name, dtype in began_from.dtypes.items()})
    if recipe.lora is None:
        if base is not None:
            raise UsageError(
                f"model.name names the base of an adapter, and {checkpoint.path} needs none. Leave it out."
            )
        read = _finite(lambda name: reader.weight(name, attrgetter(name)(model).shape, origin.dtypes[name]))
        write_model(model.spec, origin, read, output, overwrite)
        return
    add_lora(model, **dict(recipe.lora))
    _read_lora(model, reader, DTYPES[recipe.optimizer.precision])
    model.origin = replace(origin, name=began_from.name, revision=began_from.revision)
    if merge or base is not None:
        source = _base(checkpoint, base)
        weights = Blueprint(source, _META).fetch()
        if weights.digest() != began_from.digest:
            raise ModelError(
                f"The weights or the config of {source.base.name} are not those that {checkpoint.path} was trained "
                "on. Name its base with --set model.name=BASE."
            )
        model.origin = replace(origin, name=source.base.name, revision=source.base.commit)
    if merge:
        write_model(model.spec, origin, merged(model, weights.read), output, overwrite)
    else:
        write_adapter(model, output, overwrite)


def _base(checkpoint: Checkpoint, name: str | None) -> Source:
    began_from = checkpoint.manifest.base
    try:
        return Source(name) if name else Source(began_from.name, revision=began_from.revision)
    except ModelError as error:
        hint = "Name it with --set model.name=BASE."
        raise ModelError(f"The base of {checkpoint.path} cannot be opened. {hint}\n{error}") from error


def _read_lora(model: Decoder, reader: Reader, dtype: torch.dtype) -> None:
    for module in model.modules():
        if isinstance(module, Lora):
            module.to_empty(device="cpu").to(dtype)
    reader.fill(
        {weight_key(name): weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    )


def _finite(read: Callable[[str], Tensor]) -> Callable[[str], Tensor]:
    """A float16 export can overflow where float32 training did not."""

    def checked(name: str) -> Tensor:
        tensor = read(name)
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise DivergenceError(f"The checkpoint's weights are not finite in {tensor.dtype}. Export an earlier one.")
        return tensor

    return checked
