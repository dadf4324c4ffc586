"""Loads a model: `load` for a caller in Python, and `build` for a recipe."""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import TypeVar, cast, get_args

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from moezoo.data.encoder import Encoder, context_length
from moezoo.data.prompts import encoder_for
from moezoo.distributed.fsdp import Sharding, pin_offloaded, shard_for_trainer, shard_for_user
from moezoo.distributed.memory import check_memory
from moezoo.distributed.sync import barrier, leaders_first, on_rank_zero, together
from moezoo.distributed.world import World
from moezoo.errors import ResourceError, UsageError, suggest
from moezoo.hf.source import Source
from moezoo.hf.tensors import DTYPES, dtype_name
from moezoo.kernels.gemm import native_dtype
from moezoo.load.meta_model import BaseWeights, MetaModel, RandomWeights, StoredWeights, fetch_weights
from moezoo.nn.decoder import Decoder
from moezoo.nn.transforms import set_recompute
from moezoo.recipe import Quantize, Recipe
from moezoo.stream.schedule import stream
from moezoo.stream.weights import Streaming
from moezoo.tokenizer.tokenizer import template_fault

Model = TypeVar("Model", bound=Decoder)


def load(
    kind: type[Model],
    open_source: Callable[[], Source],
    dtype_choice: torch.dtype | str | None,
    device_choice: torch.device | str | int,
    quantize: str,
    recompute: str,
    mesh: DeviceMesh | None,
    seed: int | None,
) -> Model:
    """Loads the source's weights, or random ones if there is a `seed`. `kind` adds methods to the decoder, no state."""
    dtype, device = _dtype(dtype_choice), _device(device_choice, mesh)
    if quantize not in (choices := get_args(Quantize)):
        raise UsageError(f"quantize cannot be {quantize!r}. {suggest(str(quantize), choices)}")

    def fetch() -> BaseWeights | RandomWeights:
        meta_model = MetaModel(open_source(), device)
        meta_model.model.__class__ = kind
        set_recompute(meta_model.model.blocks, recompute)
        if device.type != "meta":
            _check_weights_fit(meta_model, dtype, quantize, 1 if mesh is None else mesh.size(mesh.ndim - 1))
            if seed is None:
                return fetch_weights(meta_model)
        stored = meta_model.stored_dtype if seed is None or dtype is None else dtype
        return RandomWeights(meta_model, meta_model.metadata(stored), seed or 0)

    if mesh is None:
        return cast(Model, _materialize(fetch(), dtype, quantize))
    with together():
        return cast(Model, _materialize(leaders_first(fetch), dtype, quantize, partial(shard_for_user, mesh=mesh)))


def build(
    weights: StoredWeights,
    recipe: Recipe,
    world: World,
    sharding: Sharding,
    streaming: Streaming | None = None,
    *,
    may_compile: bool,
    recompute: str = "none",
    fill: bool = True,
) -> Decoder:
    """Loads a model in the recipe's dtypes, sharded over the ranks. Without `fill`, its base weights stay unset."""
    dtype = compute_dtype(recipe, world.device)

    def shard(model: Decoder) -> None:
        model.compute_dtype, model.may_compile = dtype, may_compile
        set_recompute(model.blocks, "none" if streaming else recompute)  # the schedule recomputes by itself
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(DTYPES[recipe.optimizer.precision])
        shard_for_trainer(model, sharding, world.device)

    frozen = weights.meta_model.frozen_dtype(dtype, world.device.type == "cuda")
    model = weights.meta_model.model
    homes = streaming.away(model, weights.meta_model.edited) if streaming else {}
    _materialize(weights, frozen, recipe.model.quantize, shard, homes=homes, on_host=sharding.offload, fill=fill)
    pin_offloaded(model, sharding)
    if streaming:
        stream(model, streaming, weights.copy_rows)
    barrier()
    return model


def _materialize(
    weights: StoredWeights | RandomWeights,
    dtype: torch.dtype | None,
    quantize: str,
    shard: Callable[[Decoder], None] = lambda model: None,
    *,
    homes: Mapping[str, str] | None = None,
    on_host: bool = False,
    fill: bool = True,
) -> Decoder:
    """Shards a meta model, gives it memory and fills it. Every model is loaded through here."""
    model = weights.meta_model.allocate(weights.metadata, dtype, shard, quantize=quantize, homes=homes, on_host=on_host)
    if fill and weights.meta_model.device.type != "meta":
        weights.fill(model)
    return model


def _check_weights_fit(meta_model: MetaModel, dtype: torch.dtype | None, quantize: str, shards: int) -> None:
    dtype = dtype or meta_model.stored_dtype
    on_host = sum(slot.values for slot in meta_model.model.tables if meta_model.device.type != "cpu" or shards > 1)
    needed = meta_model.bytes_in(dtype, packed := meta_model.formats(quantize)) - on_host * dtype.itemsize
    narrower = "" if packed else f"""load it {"in bfloat16 or " * (dtype.itemsize > 2)}with quantize="nf4", """
    check_memory(
        needed // shards,
        meta_model.device,
        f"{meta_model.source.base.name} in {quantize if packed else dtype_name(dtype)}",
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


def compute_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    return DTYPES.get(recipe.model.dtype) or native_dtype(device)


def make_encoder(meta_model: MetaModel, recipe: Recipe, now: datetime | None = None) -> Encoder:
    name, vocab_size = meta_model.source.base.name, meta_model.model.spec.vocab_size
    now = now or on_rank_zero(datetime.now)
    context, fault = context_length(meta_model.config), template_fault(meta_model.source)
    return encoder_for(recipe)(meta_model.files, name, vocab_size, recipe.data, now, context, fault).checked()
