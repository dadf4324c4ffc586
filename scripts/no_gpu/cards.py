"""The cards that a dry run can stand in for: the planner's, with what the compiler also asks of a device."""

import tomllib
from pathlib import Path
from typing import NamedTuple

# Read as a file, because importing the planner would load torch, and with it the real CUDA runtime.
_PUBLISHED = tomllib.loads((Path(__file__).parents[2] / "moezoo/plan/gpus.toml").read_text())
DOCUMENT = 512  # tokens, unless a dry run is given another length
# Compute capability, multiprocessors, KiB of shared memory in each, MiB of L2 cache, and float32 TFLOP/s.
_CHIPS = {
    "a100-40g": (80, 108, 164, 40, 19.5),
    "a100-80g": (80, 108, 164, 40, 19.5),
    "h100-pcie-80g": (90, 114, 228, 50, 51),
    "h100-nvl-94g": (90, 132, 228, 50, 60),
    "h100-80g": (90, 132, 228, 50, 67),
    "h200-nvl-141g": (90, 132, 228, 50, 60),
    "h200-141g": (90, 132, 228, 50, 67),
    "b200-180g": (100, 148, 228, 126, 75),
    "l40s-48g": (89, 142, 100, 96, 91.6),
    "t4-16g": (75, 40, 64, 4, 8.1),
    "rtx3090-24g": (86, 82, 100, 6, 35.6),
    "rtx4090-24g": (89, 128, 100, 72, 82.6),
    "rtx5090-32g": (120, 170, 100, 96, 104.8),
}


class Card(NamedTuple):
    name: str  # as `moezoo plan --gpu` takes it
    device: str
    gib: float
    tflops: float  # bfloat16
    memory_gbs: float
    link_gbs: float
    capability: int
    processors: int
    shared_kib: int
    cache_mib: int
    float32_tflops: float


CARDS = {
    name: Card._make([name, *(figures[key] for key in Card._fields[1:6]), *_CHIPS[name]])
    for name, figures in _PUBLISHED.items()
}
