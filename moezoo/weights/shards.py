"""Reads and writes parameters that FSDP2 may have sharded along their first dimension."""

from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from moezoo.errors import UsageError


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a tensor."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def local_rows(parameter: Tensor) -> tuple[Tensor, slice]:
    """Returns this rank's part of a parameter, and which rows of the whole it is."""
    if not isinstance(parameter, DTensor):
        return parameter.detach(), slice(0, len(parameter))
    start, rows = 0, len(parameter)
    # Where FSDP cuts up what expert parallelism has already cut, its placement is a strided one, and applies last.
    for axis, placement in sorted(enumerate(parameter.placements), key=lambda pair: hasattr(pair[1], "split_factor")):
        if getattr(placement, "dim", None) == 0:
            each = -(-rows // parameter.device_mesh.size(axis))
            skipped = min(rows, each * parameter.device_mesh.get_local_rank(axis))
            start, rows = start + skipped, min(each, rows - skipped)
        elif not placement.is_replicate():
            raise UsageError(f"Only parameters sharded along their first dimension are supported, not {placement}.")
    return local(parameter), slice(start, start + rows)


def whole(tensor: Tensor) -> Tensor:
    """All-gathers a tensor if it is sharded, in which case every rank must call this."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):  # an offloaded one is on the host, and its collectives are not
        return tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    return tensor


def gather(model: nn.Module, name: str) -> Tensor:
    """All-gathers a parameter by its name in the decoder, whatever wrappers a live model has been given."""
    return whole(attrgetter(name)(model))


def reshard(model: nn.Module) -> None:
    """Drops the gathered copies that FSDP keeps after a forward pass. They may be narrower than the true weights."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
