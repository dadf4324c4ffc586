"""From a name to a model."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from moezoo.errors import ResourceError, UsageError, suggest
from moezoo.loading.blueprint import Blueprint, set_recompute
from moezoo.nn.decoder import Decoder
from moezoo.parallel.fsdp import shard_for_user
from moezoo.ranks import leaders_first, together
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
    or hub id; `source` may also be an adapter or a run's folder, which names its own base. `quantize="nf4"` holds
    the projections in 4 bits, frozen. With a `mesh` of one dimension, or of replicas by shards, every rank calls this
    and gets the model sharded by FSDP2.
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
    """As `from_pretrained`, with random weights. A seed gives the same ones on any device and any mesh."""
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
    """With the source's weights if there is no `seed`."""
    if quantize not in STORAGES:
        raise UsageError(f"quantize cannot be {quantize!r}. {suggest(str(quantize), STORAGES)}")

    def download() -> Blueprint:
        blueprint = Blueprint(open_source(), device)
        set_recompute(blueprint.model, recompute)
        if seed is not None:
            blueprint.stored_dtype = dtype or blueprint.stored_dtype
        if device.type != "meta":
            _check_weights_fit(blueprint, dtype, quantize, 1 if mesh is None else mesh.size(mesh.ndim - 1))
            if seed is None:
                blueprint.fetch()
        return blueprint

    if mesh is None:
        return download().build(dtype, quantize=quantize, seed=seed)
    with together():
        return leaders_first(download).build(dtype, partial(shard_for_user, mesh=mesh), quantize=quantize, seed=seed)


def _check_weights_fit(blueprint: Blueprint, dtype: torch.dtype | None, quantize: str, shards: int) -> None:
    dtype = dtype or blueprint.stored_dtype
    needed = blueprint.parameter_count * dtype.itemsize
    packed = blueprint.model.quantizable() if quantize != DENSE else []
    needed -= sum(slot.values * dtype.itemsize - STORAGES[quantize].empty(slot.shape, dtype).nbytes for slot in packed)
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
