"""How well a step used its devices."""

import math
from pathlib import Path

import psutil
import torch

from moezoo.data.batching import Step
from moezoo.nn.decoder import Decoder
from moezoo.nn.lora import quantizable
from moezoo.planning.machine import figures_of


class Gauges:
    def __init__(self, model: Decoder, device: torch.device, dtype: str, ranks: int) -> None:
        self._model, self._device = model, device
        peak = peak_flops(torch.cuda.get_device_name(device)) if device.type == "cuda" and dtype == "bfloat16" else None
        self.peak_flops = peak and peak * ranks
        share = model.spec.moes[0].router.top_k / model.spec.moes[0].router.experts if model.spec.moes else 1
        shapes = {site.parameter: site.shape for site in quantizable(model)}
        self._in_layers = sum(
            # Tuned experts have their frozen twins counted already, and add only their weights' gradients.
            (2 * parameter.numel() if ".tuned." in name else _flops_a_token(parameter, shapes.get(name)))
            * (share if parameter.ndim == 3 or ".tuned." in name else 1)
            for name, parameter in model.named_parameters()
            if parameter.ndim > 1 and name.startswith("layers.")
        )

    def read(self, step: Step, seconds: float) -> dict[str, float]:
        readings = {"tokens_per_second": step.tokens / seconds, "peak_gib": _peak_memory(self._device) / 2**30}
        return readings | ({"mfu": self.flops(step) / seconds / self.peak_flops} if self.peak_flops else {})

    def flops(self, step: Step) -> float:
        """What the step's products need, forward and backward. Recomputation and padding do not count."""
        lengths, attention = step.examples.lengths_N, 0
        for layer in self._model.spec.layers:
            (heads, size), _, (_, value_size) = layer.attention.shapes
            seen = lengths.clip(max=layer.attention.window or lengths.max())
            pairs = int((seen * (seen + 1) // 2 + (lengths - seen) * seen).sum())
            attention += 6 * pairs * heads * (size + value_size)
        return step.tokens * self._in_layers + step.label_tokens * _flops_a_token(self._model.head_VD) + attention


def _flops_a_token(weight: torch.Tensor, unpacked: tuple[int, ...] | None = None) -> int:
    return math.prod(unpacked or weight.shape) * (6 if weight.requires_grad else 4)


def peak_flops(device_name: str) -> float | None:
    return figures["tflops"] * 1e12 if (figures := figures_of(device_name)) else None


def _peak_memory(device: torch.device) -> int:
    """Since the process began."""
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
