"""Reading and writing parameters that may be sharded over ranks, along their first dimension as FSDP2 does."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from moezoo.errors import MoezooError, UsageError

Result = TypeVar("Result")


def local_rows(parameter: Tensor) -> tuple[Tensor, slice]:
    """This rank's part of a parameter, and which rows of the whole it is."""
    if not isinstance(parameter, DTensor):
        return parameter.detach(), slice(0, len(parameter))
    start, rows = 0, len(parameter)
    for axis, placement in enumerate(parameter.placements):
        if placement.is_shard(0):
            each = -(-rows // parameter.device_mesh.size(axis))
            skipped = min(rows, each * parameter.device_mesh.get_local_rank(axis))
            start, rows = start + skipped, min(each, rows - skipped)
        elif not placement.is_replicate():
            raise UsageError(f"Only parameters sharded along their first dimension are supported, not {placement}.")
    return parameter.detach().to_local(), slice(start, start + rows)  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. If it is sharded, every rank must ask."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def reshard(model: nn.Module) -> None:
    """Drops the gathered copies that FSDP keeps after a forward pass. They may be narrower than the true weights."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def on_first_rank(action: Callable[[], Result], *, lockstep: Iterable[Any] = ()) -> Result:
    """Runs `action` on one rank, and gives its result or its error to all.

    `lockstep` is an iterator that runs collectives and that `action` consumes. Every rank takes it to its end.
    """
    if not dist.is_initialized():
        return action()
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = action()
        except MoezooError as error:
            outcome[0] = error
    for _ in lockstep:
        pass
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], MoezooError):
        raise outcome[0]
    return outcome[0]
