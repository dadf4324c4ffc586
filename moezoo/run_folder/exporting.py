"""`moezoo export`: from a stored result or a checkpoint to a folder for `transformers` or PEFT.

A whole model passes through memory one parameter and one output file at a time.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from moezoo.checkpoints.checkpoint import MODEL_FOLDER, Checkpoint
from moezoo.checkpoints.metrics import read_metrics
from moezoo.checkpoints.tensors import Reader
from moezoo.console import warn
from moezoo.errors import ModelError
from moezoo.loading.blueprint import Blueprint
from moezoo.nn.decoder import Decoder
from moezoo.nn.linear import Lora
from moezoo.nn.lora import lora_scale, sites
from moezoo.nn.parts import add_patch
from moezoo.recipe import LoraSettings
from moezoo.weights.card import CARD, is_ours, with_licence
from moezoo.weights.dtypes import DTYPES
from moezoo.weights.export import Target, write_model
from moezoo.weights.folder import check_destination, result_folder, write_files, write_tensors
from moezoo.weights.merge import Read, merged
from moezoo.weights.repository import ADAPTER_CONFIG, CONFIG, Repository, json_bytes
from moezoo.weights.result import write_result
from moezoo.weights.serving import gpus_to_serve, how_to_serve
from moezoo.weights.source import (
    ADAPTER_FILES,
    BASE_DIGEST_FILE,
    Source,
    adapter_file,
    is_checkpoint,
    licence_files,
    needs_no_base,
    rebased,
)
from moezoo.weights.tensor_files import open_tensors
from moezoo.weights.tokenizer_files import portable_tokenizer

_META = torch.device("meta")


def export(name: str, target: Target, base: str | None) -> None:
    check_destination(target.output, target.overwrite)
    if is_checkpoint(path := Path(name).expanduser()):
        _export_checkpoint(Checkpoint.open(path), target, base)
    elif (source := rebased(name, None, base)).adapter and not target.merge:
        _copy_adapter(source, source.adapter, target, is_rebased=base is not None)
    else:
        _export_model(source, target, is_rebased=base is not None)


def serving_command(folder: str) -> str:
    gpus = None
    with suppress(ModelError):  # an adapter's base need not be at hand
        base = Blueprint(Source(folder).without_adapter(), _META)
        gpus = gpus_to_serve(base.parameter_count, base.source.base.json(CONFIG).get("num_attention_heads", 1))
    return how_to_serve(folder, gpus)


def _export_model(source: Source, target: Target, *, is_rebased: bool) -> None:
    blueprint, card = Blueprint(source, torch.device("cpu")), _own_card(source, source.licence)
    origin = blueprint.origin(blueprint.fetch(strict=not is_rebased).dtypes).in_dtype(DTYPES.get(target.dtype or ""))
    origin = replace(origin, files={**origin.files, **card})
    read = merged(blueprint.model, blueprint.read, origin)
    seed = 0 if source.adapter or card else None  # a model that was not tuned here has no small updates to keep
    write_model(blueprint.model.spec, origin, read, target.output, target.overwrite, target.shard_bytes, seed=seed)
    if source.adapter and source.base.folder.samefile(Path(target.output).expanduser()):
        warn(f"{target.output} was the adapter's base, and now holds the merged model. Use it without the adapter.")


def _copy_adapter(source: Source, adapter: Repository, target: Target, *, is_rebased: bool) -> None:
    target.check_fits_adapter()
    config, licence = adapter.json(ADAPTER_CONFIG), licence_files(adapter)
    if is_rebased:
        Blueprint(source, _META)  # checks that the adapter fits that base
        config |= {"base_model_name_or_path": source.base.name, "revision": source.base.commit}
    with suppress(ModelError):  # an adapter can be copied without its base
        licence = source.licence
    files = portable_tokenizer(source.files) | licence | _own_card(source, licence)
    files[ADAPTER_CONFIG] = json_bytes(config)
    files |= {BASE_DIGEST_FILE: adapter.read(BASE_DIGEST_FILE)} if adapter.has(BASE_DIGEST_FILE) else {}
    with open_tensors(adapter_file(adapter)) as file:
        tensors = {key: file.get_tensor(key).contiguous().clone() for key in file.keys()}  # noqa: SIM118
    with result_folder(target.output, target.overwrite) as staging:
        write_tensors(staging / ADAPTER_FILES[0], tensors)
        write_files(staging, files)


def _own_card(source: Source, licence: dict[str, bytes]) -> dict[str, bytes]:
    card = (source.adapter or source.base).folder / CARD
    return {CARD: with_licence(card.read_bytes(), licence.get(CARD))} if is_ours(card) else {}


def _export_checkpoint(checkpoint: Checkpoint, target: Target, base: str | None) -> None:
    manifest, began_from, reader = checkpoint.manifest, checkpoint.manifest.base, Reader(checkpoint.path)
    recipe, blueprint = manifest.recipe, Blueprint(Source(checkpoint.path / MODEL_FOLDER), torch.device("cpu"))
    model = blueprint.model
    origin = blueprint.origin({name: getattr(torch, dtype) for name, dtype in began_from.dtypes.items()})
    origin = replace(origin, name=began_from.name, revision=began_from.revision, digest=began_from.weights_digest)
    if base is not None and not (recipe.lora or recipe.esft):
        raise needs_no_base(str(checkpoint.path))
    named = None if base is None else _base(checkpoint, base)
    model.origin, model.replaced = origin, [name for name in model.state_dict() if reader.has(name)]
    for parameter, ids in manifest.patches.items():
        add_patch(model, parameter, ids)
    if recipe.lora:
        _read_lora(model, reader, recipe.lora)

    def open_base() -> Read:
        original = named or _base(checkpoint, None)
        original.model.resize(model.spec.vocab_size)
        return original.read

    metrics = read_metrics(checkpoint.run)
    write_result(
        model,
        recipe,
        manifest.step,
        metrics,
        target,
        read_trained=reader.weight,
        open_base=open_base,
        moved_base=named.source.base if named else None,
    )


def _base(checkpoint: Checkpoint, name: str | None) -> Blueprint:
    """Opens the base that a checkpoint was trained on, and checks that its weights have not changed."""
    began_from, hint = checkpoint.manifest.base, "Name its base with --set model.name=BASE."
    try:
        source = Source(name) if name else Source(began_from.name, revision=began_from.revision)
    except ModelError as error:
        raise ModelError(f"The base of {checkpoint.path} cannot be opened. {hint}\n{error}") from error
    if (blueprint := Blueprint(source, _META)).fetch().digest() != began_from.digest:
        raise ModelError(
            f"The weights or the config of {source.base.name} are not those that {checkpoint.path} was trained on. "
            + hint
        )
    return blueprint


def _read_lora(model: Decoder, reader: Reader, settings: LoraSettings) -> None:
    """The checkpoint says where it is, as a run that went on from an adapter has that adapter's targets."""
    for site in (site for site in sites(model) if reader.has(f"{site.path}.b")):
        a, b = (reader.weight(name) if reader.has(name) else None for name in (f"{site.path}.a", f"{site.path}.b"))
        assert b is not None
        site.attach(Lora(a, b, lora_scale(settings.alpha, b.shape[-1], settings.rank_stabilized)))
