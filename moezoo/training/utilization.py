"""Measures a step's speed, peak memory and share of the peak FLOP/s."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from moezoo.console import Harmless
from moezoo.data.batching import Step
from moezoo.nn.batch import Batch
from moezoo.nn.decoder import Decoder
from moezoo.planning.layers import mixing_flops, weight_flops
from moezoo.planning.machine import figures_of


class Utilization:
    peak_flops: float | None = None  # of all the ranks, if their card is known

    def __init__(self, model: Decoder, device: torch.device, dtype: str, ranks: int) -> None:
        self._device, self._harmless = device, Harmless("measure the speed and the memory")
        if device.type == "cuda" and dtype == "bfloat16" and (peak := peak_flops(torch.cuda.get_device_name(device))):
            self.peak_flops = peak * ranks
        self._sublayers = list(model.sublayers.values())
        self._flops_a_token = sum(weight_flops(sublayer) for sublayer in self._sublayers)
        self._flops_a_label = model.head_VD.numel() * (6 if model.head_VD.requires_grad else 4)

    def read(self, step: Step, seconds: float, saved_flops: float = 0) -> dict[str, float]:
        readings = {"tokens_per_second": step.tokens / max(seconds, 1e-9)}
        with self._harmless:
            readings["peak_gib"] = _peak_memory(self._device) / 2**30
            if self.peak_flops:
                readings["mfu"] = (self.flops(step) - saved_flops) / seconds / self.peak_flops
        return readings

    def flops(self, step: Step) -> float:
        """Counts a step's FLOPs, forward and backward. Recomputation and padding do not count."""
        return self._flops(step.examples.documents.lengths_N, step.examples.label_tokens)

    def saved_flops(self, batches: Sequence[Batch]) -> float:
        """Counts the FLOPs that shared prefixes spare, which are no use of the device."""
        with self._harmless:
            if sharings := [batch.sharing for batch in batches if batch.sharing is not None]:
                labels = sum(len(each.labels_M) - len(each.weights_N) for each in sharings)
                return self._flops(np.concatenate([each.shared for each in sharings]), labels)
        return 0

    def _flops(self, lengths_N: NDArray[np.int64], labels: int) -> float:
        mixing = sum(mixing_flops(sublayer, lengths_N) for sublayer in self._sublayers)
        return float(int(lengths_N.sum()) * self._flops_a_token + labels * self._flops_a_label + mixing)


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
