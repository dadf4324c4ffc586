"""What suits each kind of NVIDIA GPU. Every choice follows from a description, so a test needs no card."""

from functools import cache
from typing import NamedTuple

import torch

_SMALL_SHARED = 100 * 2**10  # bytes a multiprocessor, on every card since Ampere but those built for data centres


class Card(NamedTuple):
    capability: tuple[int, int]
    shared_bytes: int  # of shared memory in a multiprocessor

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_grouped_gemm(self) -> bool:
        """Whether one launch multiplies all the experts in bfloat16. Elsewhere `grouped_mm` is a loop."""
        return self.capability[0] in (9, 10)

    @property
    def has_grouped_fp8(self) -> bool:
        return self.capability[0] == 9

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_int8(self) -> bool:
        """Whether int8 GEMMs are fast. A B300 lacks Blackwell's instructions for them (pytorch#188209)."""
        return self.capability >= (8, 0) and self.capability != (10, 3)

    def flex_tiles(self, head_size: int, dtype: torch.dtype) -> dict[str, int]:
        """Returns FlexAttention's `kernel_options`, where Inductor's own tiles would overflow the shared memory."""
        row_bytes = (1 << (head_size - 1).bit_length()) * dtype.itemsize  # the kernel pads a head to a power of two
        if self.shared_bytes > _SMALL_SHARED or row_bytes <= 256:
            return {}
        rows = 32 if row_bytes <= 512 else 16
        blocks = ("fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2")
        return dict.fromkeys(blocks, rows) | {"fwd_num_stages": 2, "bwd_num_stages": 2}


def card_of(device: torch.device) -> Card | None:
    return _described(device) if device.type == "cuda" else None


@cache
def _described(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card((properties.major, properties.minor), properties.shared_memory_per_multiprocessor)
