"""Pins host memory in place, at its own size. Torch's pinned allocator would round each tensor up to a power of two."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from weakref import finalize

import torch
from torch import Tensor

from moezoo.console import size, warn
from moezoo.weights.shards import local

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every CUDA context


def pin(tensors: Iterable[Tensor], owner: object) -> finalize:  # type: ignore[type-arg]
    """Pins this rank's part of each tensor, until `owner` is collected or the result is called."""
    pinned: list[torch.UntypedStorage] = []  # held here, as memory must not be freed while it is pinned
    unpin = finalize(owner, _unpin, pinned)
    unpin.atexit = False
    for storage in (part.untyped_storage() for part in map(local, tensors) if part.numel()):
        if status := int(torch.cuda.cudart().cudaHostRegister(storage.data_ptr(), storage.nbytes(), _PORTABLE)):
            with suppress(RuntimeError):  # CUDA keeps the error for the next launch to raise
                torch.zeros(2, device="cuda").add_(1)
            held = size(sum(each.nbytes() for each in pinned))
            warn(
                f"Cannot pin more than {held} of host memory (CUDA error {status}), so copies are slower.",
                any_rank=True,
            )
            break
        pinned.append(storage)
    return unpin


def _unpin(storages: list[torch.UntypedStorage]) -> None:
    for storage in storages:
        torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())


class HostCopies:
    """Copies the same tensors to the host again and again. Those on a GPU go to pinned buffers, which are reused."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._unpin, self._holds_all = pin((), self), False

    @property
    def is_allocated(self) -> bool:
        """Whether the next copies need no more memory, as the buffers hold all of them."""
        return self._holds_all

    @torch.no_grad()
    def of(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns copies of the tensors, which are valid until the next call."""
        if not self._buffers:
            self._buffers = {key: torch.empty_like(x, device="cpu") for key, x in tensors.items() if local(x).is_cuda}
            self._unpin, self._holds_all = pin(self._buffers.values(), self), len(self._buffers) == len(tensors)
        for key, buffer in self._buffers.items():
            local(buffer).copy_(local(tensors[key]), non_blocking=True)
        if self._buffers:
            torch.cuda.synchronize()
        return {key: self._buffers[key] if key in self._buffers else x.detach().clone() for key, x in tensors.items()}

    def release(self) -> None:
        self._unpin()
        self._buffers, self._holds_all = {}, False
