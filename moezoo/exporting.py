"""`moezoo export`: from a stored result or a checkpoint to a folder for `transformers` or PEFT.

A whole model passes through memory one parameter and one output file at a time.
"""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from moezoo.blueprint import Blueprint
from moezoo.checkpoints.checkpoint import MODEL_FOLDER, Checkpoint
from moezoo.checkpoints.metrics import read_metrics
from moezoo.checkpoints.tensors import Reader
from moezoo.errors import ModelError, UsageError
from moezoo.nn.decoder import Decoder
from moezoo.nn.linear import Lora
from moezoo.nn.lora import lora_scale, sites
from moezoo.nn.parts import add_patch
from moezoo.recipe import LoraSettings
from moezoo.weights.adapter_export import write_adapter
from moezoo.weights.adapter_names import ADAPTER_FILE
from moezoo.weights.card import CARD, is_ours, model_card
from moezoo.weights.dtypes import DTYPES, keeps_float32
from moezoo.weights.export import write_model
from moezoo.weights.folder import check_destination, staged, write_files
from moezoo.weights.merge import Read, as_trained, merged
from moezoo.weights.origin import Origin
from moezoo.weights.repository import ADAPTER_CONFIG, json_bytes
from moezoo.weights.source import Source, is_checkpoint, needs_no_base, rebased
from moezoo.weights.tensor_files import open_tensors

_META = torch.device("meta")


@dataclass(frozen=True)
class Target:
    """Where an export goes, and in what form."""

    output: str
    merge: bool = False
    overwrite: bool = False
    dtype: str | None = None
    shard_bytes: int | None = None


def export(name: str, target: Target, base: str | None) -> None:
    check_destination(target.output, target.overwrite)
    if is_checkpoint(path := Path(name).expanduser()):
        _export_checkpoint(Checkpoint.open(path), target, base)
        return
    source = rebased(name, None, base)
    card = (source.adapter or source.base).folder / CARD
    cards = {CARD: card.read_bytes()} if is_ours(card) else {}
    if source.adapter and not target.merge:
        _check_stays_as_it_is(target)
        config, tensors = source.adapter.json(ADAPTER_CONFIG), source.adapter.fetch(ADAPTER_FILE)
        if base is not None:
            Blueprint(source, _META)  # checks that the adapter fits that base
            config |= {"base_model_name_or_path": source.base.name, "revision": source.base.commit}
        with open_tensors(tensors), staged(target.output, target.overwrite) as staging:  # opening it proves it whole
            shutil.copyfile(tensors, staging / ADAPTER_FILE)
            write_files(staging, {**source.files, **cards, ADAPTER_CONFIG: json_bytes(config)})
        return
    blueprint = Blueprint(source, torch.device("cpu"))
    origin = blueprint.origin(blueprint.fetch().dtypes)
    read = merged(blueprint.model, _reader(blueprint, target))
    _write(blueprint.model, replace(origin, files={**origin.files, **cards}), read, target)


def _export_checkpoint(checkpoint: Checkpoint, target: Target, base: str | None) -> None:
    manifest, began_from, reader = checkpoint.manifest, checkpoint.manifest.base, Reader(checkpoint.path)
    recipe, blueprint = manifest.recipe, Blueprint(Source(checkpoint.path / MODEL_FOLDER), torch.device("cpu"))
    model = blueprint.model
    origin = blueprint.origin({name: getattr(torch, dtype) for name, dtype in began_from.dtypes.items()})
    card = model_card(recipe, began_from.name, began_from.revision, manifest.step, read_metrics(checkpoint.run))
    origin = replace(origin, name=began_from.name, revision=began_from.revision, files={**origin.files, CARD: card})
    if not (recipe.lora or recipe.esft):
        if base is not None:
            raise needs_no_base(str(checkpoint.path))
        _write(model, origin, reader.weight, target)
        return
    model.replaced = [name for name in model.state_dict() if reader.has(name)]
    for parameter, ids in manifest.patches.items():
        add_patch(model, parameter, ids)
    if recipe.lora:
        _read_lora(model, reader, recipe.lora)
    is_whole = target.merge or not recipe.lora
    if is_whole or base is not None:
        original = _base(checkpoint, base)
        original.model.resize(model.spec.vocab_size)
        origin = replace(origin, name=original.source.base.name, revision=original.source.base.commit)
    if is_whole:
        _write(model, origin, merged(model, as_trained(model, _reader(original, target), reader.weight)), target)
    else:
        _check_stays_as_it_is(target)
        model.origin = origin
        write_adapter(model, reader.weight, target.output, target.overwrite)


def _check_stays_as_it_is(target: Target) -> None:
    if target.dtype or target.shard_bytes:
        raise UsageError("--dtype and --shard-size are for a whole model. Add --merge, or leave them out.")


def _reader(base: Blueprint, target: Target) -> Read:
    """In another dtype, what is added to a weight is rounded once, to that."""
    return (lambda name: base.read(name).float()) if target.dtype else base.read


def _write(model: Decoder, origin: Origin, read: Read, target: Target) -> None:
    if target.dtype:
        kept = {name: dtype for name, dtype in origin.dtypes.items() if keeps_float32(name, dtype)}
        dtypes = dict.fromkeys(origin.dtypes, DTYPES[target.dtype]) | kept
        origin = replace(origin, dtypes=dtypes, config={**origin.config, "torch_dtype": target.dtype})
    write_model(model.spec, origin, read, target.output, target.overwrite, target.shard_bytes)


def _base(checkpoint: Checkpoint, name: str | None) -> Blueprint:
    """With its weights fetched."""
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
