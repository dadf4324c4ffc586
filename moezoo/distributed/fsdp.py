"""Lists the layouts that `[parallel]` allows, and shards a decoder with FSDP2, a block at a time."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor

from moezoo.distributed.context import divide_tokens
from moezoo.distributed.experts import divide_experts
from moezoo.distributed.memory import pin
from moezoo.distributed.sync import reshard, whole
from moezoo.distributed.world import device_mesh
from moezoo.errors import UsageError
from moezoo.nn.decoder import Decoder
from moezoo.nn.roles import Role, slots
from moezoo.recipe import ParallelSettings
from moezoo.spec import ModelSpec


@dataclass(frozen=True)
class Sharding:
    """A run's layout. Consecutive ranks make a replica, and within that, consecutive ranks divide the experts."""

    replicas: int
    shards: int  # the ranks of one replica
    expert_degree: int
    reshard: bool
    offload: bool
    context_degree: int = 1  # so many consecutive ranks divide each micro-batch, in any replicas
    is_whole: bool = False  # each rank has the model as plain tensors, and the step sums their gradients

    @property
    def uses_fsdp(self) -> bool:
        return (self.replicas * self.shards > 1 or self.offload) and not self.is_whole

    @property
    def keeps_experts_whole(self) -> bool:
        """Whether each expert lives on one device alone, so that FSDP has nothing to gather, reduce or upload."""
        return 1 < self.expert_degree == self.replicas * self.shards and not self.offload

    def __str__(self) -> str:
        parts = {
            f"{self.replicas} replicas": self.replicas > 1,
            f"FSDP2 over {self.shards}": True,
            f"experts divided among {self.expert_degree}": self.expert_degree > 1,
            f"tokens divided among {self.context_degree}": self.context_degree > 1,
            "weights kept gathered": not self.reshard,
            "offloaded to the host": self.offload,
        }
        return ", ".join(part for part, applies in parts.items() if applies)


def shardings(settings: ParallelSettings, spec: ModelSpec, ranks: int, local_size: int) -> list[Sharding]:
    """Lists the allowed layouts, the usual one first. An `auto` splits no node, and keeps experts within one."""
    if settings.replicas != "auto" and ranks % settings.replicas:
        reason = f"it must divide the number of ranks, {ranks}"
        raise layout_refusal("replicas", settings.replicas, reason, _divisors(ranks))
    groups = _divisors(math.gcd(ranks, ranks // local_size)) if settings.replicas == "auto" else [settings.replicas]
    reshards = [settings.reshard] if settings.reshard != "auto" else [True, False] if ranks > 1 else [True]
    widest = {n: math.gcd(ranks // n, *(moe.router.experts for moe in spec.moes)) if spec.moes else 1 for n in groups}
    if (degree := settings.expert_degree) != "auto" and widest[groups[0]] % degree:
        reason = "the model has no routed experts"
        if spec.moes:
            experts, shards = spec.moes[0].router.experts, ranks // groups[0]
            reason = f"it must divide both the {experts} experts and the ranks of a replica, {shards}"
        raise layout_refusal("expert_degree", degree, reason, _divisors(widest[groups[0]]))
    return [
        Sharding(replicas, ranks // replicas, each, reshard, settings.offload)
        for replicas in groups
        for each in (_divisors(math.gcd(widest[replicas], local_size))[::-1] if degree == "auto" else [degree])
        if widest[replicas] % each == 0
        for reshard in reshards
    ]


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def layout_refusal(key: str, value: int, reason: str, choices: list[int]) -> UsageError:
    working = ", ".join(map(str, choices))
    return UsageError(f"parallel.{key} cannot be {value}: {reason}. With these ranks, choose from: {working}.")


def shard_for_trainer(model: Decoder, sharding: Sharding, device: torch.device) -> None:
    if not sharding.uses_fsdp:
        return
    if sharding.context_degree > 1:
        divide_tokens(model, sharding.context_degree)
    gathered = _gathered_dtype(model)
    wrap = partial(
        _fully_shard,
        mp_policy=MixedPrecisionPolicy(param_dtype=gathered, reduce_dtype=torch.float32, cast_forward_inputs=False),
        offload_policy=CPUOffloadPolicy(pin_memory=False) if sharding.offload else OffloadPolicy(),
        reshard_after_forward=None if sharding.reshard else False,  # None spares the root, which backward needs first
    )
    replicas = {"replica": sharding.replicas} if sharding.replicas > 1 else {}
    left_out = _tables(model)
    if (degree := sharding.expert_degree) > 1:
        mesh = device_mesh(device, **replicas, shard=sharding.shards // degree, expert=degree)
        for moe in model.moes.values():
            divide_experts(moe, mesh["expert"])
            if sharding.keeps_experts_whole:
                left_out.update(moe.experts.parameters())
            else:
                wrap(moe.experts, mesh=mesh[(*replicas, "shard")])
    mesh = device_mesh(device, **replicas, shard=sharding.shards)
    for module in (*model.layers, model):
        wrap(module, mesh=mesh, ignored_params=left_out)
    for unit in _units(model):
        # Each rank's loss is already divided by the whole step's labels, so gradients are summed and not averaged.
        unit.set_gradient_divide_factor(1)
        unit.set_force_sum_reduction_for_comms(True)
    if degree > 1:
        _prefetch_by_hand(model)
    for method in ("apply_loss", "routings"):
        register_fsdp_forward_method(model, method)
    model.compute_device = device


def pin_offloaded(model: Decoder, sharding: Sharding) -> None:
    """Pins offloaded weights once they have their memory, which makes their uploads faster."""
    if sharding.offload and model.device.type == "cuda":
        tables = _tables(model)
        pin((each for each in model.parameters() if each not in tables), owner=model)


def before_pass(model: Decoder, sharding: Sharding, *, last: bool, reduce_once: bool) -> None:
    """Puts off resharding and reducing gradients until a step's last micro-batch, where the layout allows."""
    for unit in _units(model):
        unit.set_reshard_after_backward(last or sharding.reshard, recurse=False)
        unit.set_requires_gradient_sync(last or not reduce_once, recurse=False)
        # Until replicas sum a gradient it stays on the device, where offloading has left no room for it.
        unit.set_requires_all_reduce(last or sharding.offload, recurse=False)


@contextmanager
def gathered_whole(model: Decoder) -> Iterator[None]:
    """Gives every rank the whole model as plain tensors, so that it can decode with no other rank.

    FSDP's own `unshard` would leave its hooks, and the experts divided, so each token would still be a collective.
    """
    reshard(model)
    with ExitStack() as stack:

        def replace(owner: object, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        dtype, tables = _gathered_dtype(model), {slot.module for slot in model.tables}
        for module in model.modules():
            for name, weight in [] if module in tables else list(module.named_parameters(recurse=False)):
                replace(module, name, nn.Parameter(whole(weight.detach().to(dtype or weight.dtype)), False))
        for unit in _units(model):
            replace(unit, "_forward_pre_hooks", {})
            replace(unit, "_forward_hooks", {})
        for moe in model.moes.values():
            replace(moe, "make_dispatcher", None)
            if moe.tuned:
                replace(moe.tuned, "among", None)
        yield


def _tables(model: Decoder) -> set[Any]:
    """Freezes and returns the tables of n-grams, which every rank reads whole on the host."""
    return {slot.tensor.requires_grad_(False) for slot in model.tables}


def _gathered_dtype(model: Decoder) -> torch.dtype | None:
    # A full fine-tune's weights travel in the compute dtype. Any other's go as held, so a float32 router stays whole.
    return model.compute_dtype if model.trains_all else None


def shard_for_user(model: Decoder, mesh: DeviceMesh) -> None:
    """Shards a model for a user's own loop, with FSDP2's defaults, which average gradients over the ranks."""

    def shard_added(module: nn.Module) -> None:
        """Gives a module's new parameters an FSDP group of their own, as a group cannot grow."""
        held = {parameter for parameter in module.parameters() if isinstance(parameter, DTensor)}
        for parameter in module.parameters():
            if mesh.ndim == 2 and parameter not in held and not parameter.is_meta:
                dist.broadcast(parameter.detach(), group=mesh.get_group(0), group_src=0)  # replicas must start equal
        _fully_shard(module, mesh=mesh, ignored_params=cast(Any, held))

    # The trained parameters of a group must share a dtype. A router or a norm that differs gets a group of its own,
    # but a mixer with scalars reads those and its norm's weight directly, so they are cast.
    for mixer in {slot.module for slot in model.slots().values() if slot.role is Role.SCALAR}:
        for slot in slots(mixer):
            if slot.role in (Role.SCALAR, Role.NORM) and slot.tensor.requires_grad:
                slot.tensor.data = slot.tensor.data.to(model.head_VD.dtype)
    for slot in model.slots().values():
        if slot.role in (Role.AUXILIARY, Role.CONVOLUTION, Role.BIAS) and slot.tensor.requires_grad:
            slot.tensor.data = slot.tensor.data.to(model.head_VD.dtype)
    for slot in model.slots().values():
        may_differ = slot.role in (Role.ROUTER, Role.NORM) and slot.tensor.requires_grad
        if may_differ and slot.tensor.dtype != model.head_VD.dtype:
            _fully_shard(slot.module, mesh=mesh)
    for module in (*model.layers, model):
        _fully_shard(module, mesh=mesh, ignored_params=_tables(model))
    model.shard_added = shard_added
    model.register_forward_pre_hook(lambda module, _: setattr(module, "shard_added", None))  # FSDP is now set up


def _fully_shard(module: nn.Module, **options: Any) -> None:
    if torch.__version__ >= "2.13":
        fully_shard(module, **options)
        return
    # Earlier versions make each shard trainable and then freeze it, which fails for the integers of a 4-bit weight.
    make: Any = nn.Parameter.__new__
    usual, make.__defaults__ = make.__defaults__, (None, False)
    try:
        fully_shard(module, **options)
    finally:
        make.__defaults__ = usual


def _units(module: nn.Module) -> Iterator[FSDPModule]:
    return (child for child in module.modules() if isinstance(child, FSDPModule))


def _prefetch_by_hand(model: Decoder) -> None:
    """Prefetches explicitly. FSDP's default needs the host to run ahead, and reading an all-to-all's sizes stops it."""
    root, blocks = cast(FSDPModule, model), [list(_units(block)) for block in model.layers]
    for earlier, later in pairwise([[root], *blocks]):
        earlier[0].set_modules_to_forward_prefetch(later)
    for earlier, later in pairwise([*blocks, [root]]):
        later[0].set_modules_to_backward_prefetch(earlier)
