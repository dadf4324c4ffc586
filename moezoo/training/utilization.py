"""Measures a step's speed, peak memory and share of the peak FLOP/s."""

from pathlib import Path

import psutil
import torch

from moezoo.data.batching import Step
from moezoo.nn.decoder import Decoder
from moezoo.planning.machine import figures_of


class Utilization:
    def __init__(self, model: Decoder, device: torch.device, dtype: str, ranks: int) -> None:
        self._device = device
        peak = peak_flops(torch.cuda.get_device_name(device)) if device.type == "cuda" and dtype == "bfloat16" else None
        self.peak_flops = peak and peak * ranks
        self._sublayers = list(model.sublayers.values())
        self._flops_a_token = sum(sublayer.weight_flops() for sublayer in self._sublayers)
        self._flops_a_label = model.head_VD.numel() * (6 if model.head_VD.requires_grad else 4)

    def read(self, step: Step, seconds: float) -> dict[str, float]:
        readings = {"tokens_per_second": step.tokens / seconds, "peak_gib": _peak_memory(self._device) / 2**30}
        return readings | ({"mfu": self.flops(step) / seconds / self.peak_flops} if self.peak_flops else {})

    def flops(self, step: Step) -> float:
        """Counts a step's FLOPs, forward and backward. Recomputation and padding do not count."""
        mixing = sum(sublayer.mixing_flops(step.examples.lengths_N) for sublayer in self._sublayers)
        return step.tokens * self._flops_a_token + step.label_tokens * self._flops_a_label + mixing


def peak_flops(device_name: str) -> float | None:
    return figures["tflops"] * 1e12 if (figures := figures_of(device_name)) else None


def _peak_memory(device: torch.device) -> int:
    """Returns the most bytes in use since the process began."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset
    if psutil.LINUX:  # where getrusage starts from the peak of the process that launched this one
        _, found, rest = Path("/proc/self/status").read_bytes().partition(b"VmHWM:")
        if found:  # a sandbox's /proc may lack it
            return 1024 * int(rest.split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
