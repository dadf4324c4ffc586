"""`moezoo export`: from a stored result or a checkpoint to a folder for `transformers` or PEFT.

A whole model passes through memory one parameter and one output file at a time.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

import torch
from torch import Tensor

from moezoo.checkpoints.checkpoint import MODEL_FOLDER, Checkpoint
from moezoo.checkpoints.metrics import read_metrics
from moezoo.checkpoints.tensors import Reader, weight_key
from moezoo.errors import DivergenceError, ModelError, UsageError
from moezoo.loading import DTYPES, Blueprint
from moezoo.nn.decoder import Decoder
from moezoo.nn.linear import Lora
from moezoo.nn.lora import add_lora
from moezoo.weights.adapter_export import write_adapter
from moezoo.weights.adapter_names import ADAPTER_FILE
from moezoo.weights.card import CARD, is_ours, model_card
from moezoo.weights.export import write_model
from moezoo.weights.folder import check_destination, staged, write_files
from moezoo.weights.merge import merged
from moezoo.weights.origin import Origin
from moezoo.weights.pretrained import Pretrained
from moezoo.weights.repository import ADAPTER_CONFIG, json_bytes
from moezoo.weights.source import Source, is_checkpoint, rebased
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
    weights = blueprint.fetch()
    model, origin = blueprint.model, blueprint.origin(weights.dtypes)
    _write(model, replace(origin, files={**origin.files, **cards}), _merged(model, weights, target), target)


def _export_checkpoint(checkpoint: Checkpoint, target: Target, base: str | None) -> None:
    recipe, began_from, reader = checkpoint.manifest.recipe, checkpoint.manifest.base, Reader(checkpoint.path)
    blueprint = Blueprint(Source(checkpoint.path / MODEL_FOLDER), torch.device("cpu"))
    model = blueprint.model
    origin = blueprint.origin({name: getattr(torch, dtype) for name, dtype in began_from.dtypes.items()})
    hub_id, metrics = began_from.name if began_from.revision else None, read_metrics(checkpoint.path.parent.parent)
    origin = replace(
        origin, files={**origin.files, CARD: model_card(recipe, hub_id, checkpoint.manifest.step, metrics)}
    )
    if recipe.lora is None:
        if base is not None:
            raise UsageError(
                f"model.name names the base of an adapter, and {checkpoint.path} needs none. Leave it out."
            )
        _write(model, origin, lambda name: reader.weight(name, attrgetter(name)(model).shape, torch.float32), target)
        return
    add_lora(model, **dict(recipe.lora))
    _read_lora(model, reader, DTYPES[recipe.optimizer.precision])
    model.origin = replace(origin, name=began_from.name, revision=began_from.revision)
    if target.merge or base is not None:
        source = _base(checkpoint, base)
        weights = Blueprint(source, _META).fetch()
        if weights.digest() != began_from.digest:
            raise ModelError(
                f"The weights or the config of {source.base.name} are not those that {checkpoint.path} was trained "
                "on. Name its base with --set model.name=BASE."
            )
        model.origin = replace(origin, name=source.base.name, revision=source.base.commit)
    if target.merge:
        _write(model, origin, _merged(model, weights, target), target)
    else:
        _check_stays_as_it_is(target)
        write_adapter(model, target.output, target.overwrite)


def _check_stays_as_it_is(target: Target) -> None:
    if target.dtype or target.shard_bytes:
        raise UsageError("--dtype and --shard-size are for a whole model. Add --merge, or leave them out.")


def _merged(model: Decoder, weights: Pretrained, target: Target) -> Callable[[str], Tensor]:
    """In another dtype, the sum is rounded once, to that."""
    return merged(model, (lambda name: weights.read(name).float()) if target.dtype else weights.read)


def _write(model: Decoder, origin: Origin, read: Callable[[str], Tensor], target: Target) -> None:
    if target.dtype:
        # Routing needs more precision, so a router that is stored in float32 stays so.
        kept = {name: dtype for name, dtype in origin.dtypes.items() if ".router." in name and dtype == torch.float32}
        dtypes = dict.fromkeys(origin.dtypes, DTYPES[target.dtype]) | kept
        origin = replace(origin, dtypes=dtypes, config={**origin.config, "torch_dtype": target.dtype})

    def checked(name: str) -> Tensor:
        tensor = read(name)
        if not torch.stack(tensor.aminmax()).to(origin.dtypes[name]).isfinite().all():
            raise DivergenceError(f"The weights are not finite in {origin.dtypes[name]}, so nothing was written.")
        return tensor

    write_model(model.spec, origin, checked, target.output, target.overwrite, target.shard_bytes)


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
