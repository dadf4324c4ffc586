"""Loads a model for Python callers: `from_pretrained` and `from_config`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import get_args

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from moezoo.errors import ResourceError, UsageError, suggest
from moezoo.loading.base_weights import BaseWeights, fetch_weights, fill_randomly
from moezoo.loading.blueprint import Blueprint
from moezoo.nn.decoder import Decoder
from moezoo.nn.transforms import set_recompute
from moezoo.parallel.fsdp import shard_for_user
from moezoo.ranks import leaders_first, together
from moezoo.recipe import Quantize
from moezoo.spec import Recompute
from moezoo.storage import DENSE, STORAGES
from moezoo.weights.capacity import check_memory
from moezoo.weights.dtypes import DTYPES, dtype_name
from moezoo.weights.source import Name, Source


def from_pretrained(
    source: Name,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    revision: str | None = None,
    token: str | bool | None = None,
    adapter: Name | None = None,
    quantize: str | None = None,
    recompute: Recompute | str = "none",
    mesh: DeviceMesh | None = None,
) -> Decoder:
    """Loads a model from a hub id or a folder, and returns it in eval mode.

    `dtype` is the checkpoint's by default. On the "meta" device only the config is needed. `adapter` is a PEFT folder
    or hub id; `source` may also be an adapter or a run's folder, which names its own base. `quantize` takes the values
    of `model.quantize`, and freezes what it packs. With a `mesh` of one dimension, or of replicas by shards, every rank
    calls this and gets the model sharded by FSDP2.
    """
    opened = partial(Source, source, adapter=adapter, revision=revision, token=token)
    return _load(opened, _dtype(dtype), _device(device, mesh), quantize or DENSE, recompute, mesh, seed=None)


def from_config(
    source: Name,
    *,
    seed: int = 0,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    revision: str | None = None,
    token: str | bool | None = None,
    adapter: Name | None = None,
    quantize: str | None = None,
    recompute: Recompute | str = "none",
    mesh: DeviceMesh | None = None,
) -> Decoder:
    """Builds a model as `from_pretrained` does, with random weights that the seed fixes on any device or mesh."""
    opened = partial(Source, source, adapter=adapter, revision=revision, token=token)
    return _load(opened, _dtype(dtype), _device(device, mesh), quantize or DENSE, recompute, mesh, seed=seed)


def _load(
    open_source: Callable[[], Source],
    dtype: torch.dtype | None,
    device: torch.device,
    quantize: str,
    recompute: str,
    mesh: DeviceMesh | None,
    seed: int | None,
) -> Decoder:
    """Loads the source's weights, or random ones if there is a `seed`."""
    if quantize not in (choices := get_args(Quantize)):
        raise UsageError(f"quantize cannot be {quantize!r}. {suggest(str(quantize), choices)}")

    def download() -> tuple[Blueprint, BaseWeights | None]:
        blueprint = Blueprint(open_source(), device)
        set_recompute(blueprint.model.blocks, recompute)
        if device.type == "meta":
            return blueprint, None
        _check_weights_fit(blueprint, dtype, quantize, 1 if mesh is None else mesh.size(mesh.ndim - 1))
        return blueprint, fetch_weights(blueprint) if seed is None else None

    def shard(model: Decoder) -> None:
        if mesh is not None:
            shard_for_user(model, mesh)

    with nullcontext() if mesh is None else together():
        blueprint, weights = download() if mesh is None else leaders_first(download)
        stored = blueprint.stored_dtype if seed is None or dtype is None else dtype
        metadata = weights.metadata if weights else blueprint.metadata(stored)
        model = blueprint.allocate(metadata, dtype, shard, quantize=quantize)
        if weights:
            weights.fill(model)
        elif seed is not None and device.type != "meta":
            fill_randomly(model, blueprint, seed)
        return model


def _check_weights_fit(blueprint: Blueprint, dtype: torch.dtype | None, quantize: str, shards: int) -> None:
    dtype = dtype or blueprint.stored_dtype
    needed = blueprint.parameter_count * dtype.itemsize
    slots, packed = blueprint.model.slots(), blueprint.formats(quantize)
    for name, storage in packed.items():
        needed -= slots[name].values * dtype.itemsize - STORAGES[storage].empty(slots[name].shape, dtype).nbytes
    narrower = "" if packed else f"""load it {"in bfloat16 or " * (dtype.itemsize > 2)}with quantize="nf4", """
    check_memory(
        needed // shards,
        blueprint.device,
        f"{blueprint.source.base.name} in {quantize if packed else dtype_name(dtype)}",
        f'Use a larger machine, {narrower}shard it over more ranks with mesh=, or inspect it with device="meta".',
    )


def _dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise UsageError(f"dtype cannot be {dtype!r}. {suggest(name, DTYPES)}")
    return DTYPES[name]


def _device(device: torch.device | str | int, mesh: DeviceMesh | None) -> torch.device:
    if mesh is not None:
        if not (isinstance(mesh, DeviceMesh) and mesh.ndim <= 2 and mesh.size() == dist.get_world_size()):
            raise UsageError("mesh must be a DeviceMesh of all the ranks: one dimension, or replicas by shards.")
        device = device if str(device) == "meta" else mesh.device_type
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ResourceError(f'Cannot use device {device!r}: {reason}. Give "cpu", "cuda" or "meta".') from error
