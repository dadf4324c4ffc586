"""AdamW with clipping. It works on each rank's own part of a tensor, whatever mesh that is on.  N values."""

from collections import defaultdict
from collections.abc import Iterator
from ctypes import c_float
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from moezoo.distributed.sync import local
from moezoo.kernels.compile import OPTIMIZER, Compiler, marked
from moezoo.nn.roles import slots
from moezoo.recipe import OptimizerSettings


class _Part(NamedTuple):
    weight: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class Optimizer:
    def __init__(self, model: nn.Module, settings: OptimizerSettings, compiler: Compiler | None = None) -> None:
        self._settings = settings
        self.weights = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.exp_avgs = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        self.exp_avg_sqs = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        self._undecayed = {slot.name for slot in slots(model) if not slot.role.decays}
        self._bfloat16_adamw = compiler.for_any_length(bfloat16_adamw) if compiler else bfloat16_adamw

    def squared_norm(self, device: torch.device | str = "cpu") -> Tensor:
        """Returns the squared norm of this rank's part of the gradient, on this device."""
        with marked(OPTIMIZER):
            grads = [part.grad for _, part in self._parts()] or [torch.zeros(1)]
            # On a CPU, a long float32 sum loses its small terms, and bfloat16 is widened whole.
            pieces = [piece for grad in grads if grad.is_cpu for piece in grad.flatten().split(2**20)]
            groups = filter(None, (pieces, [grad for grad in grads if not grad.is_cpu]))
            norms = [torch.stack(torch._foreach_norm(each, 2, torch.float32)) for each in groups]
            return torch.cat([each.to(device, non_blocking=True) for each in norms]).square().sum()

    @torch.no_grad()
    def step(self, number: int, lr: float, grad_norm: float) -> None:
        """Applies update `number`, counted from 1, and clears the gradients."""
        settings, groups = self._settings, defaultdict[tuple[bool, bool], list[_Part]](list)
        for name, part in self._parts():
            groups[name in self._undecayed, part.weight.is_cpu].append(part)
        scale = settings.clip / (grad_norm + 1e-6) if 0 < settings.clip < grad_norm else 1.0
        update = self._update_bfloat16 if settings.precision == "bfloat16" else self._update_float32
        for (is_undecayed, _), group in sorted(groups.items()):
            with marked(OPTIMIZER):
                update(group, number, lr, 0 if is_undecayed else settings.weight_decay, scale)
        for weight in self.weights.values():
            weight.grad = None

    def _parts(self) -> Iterator[tuple[str, _Part]]:
        for name, weight in self.weights.items():
            if weight.grad is not None and local(weight).numel():
                tensors = (weight, weight.grad, self.exp_avgs[name], self.exp_avg_sqs[name])
                yield name, _Part(*map(local, tensors))

    def _update_float32(self, parts: list[_Part], number: int, lr: float, decay: float, scale: float) -> None:
        weights, grads, exp_avgs, exp_avg_sqs = map(list, zip(*parts, strict=True))
        steps_taken = list(torch.full((len(parts),), number - 1.0, dtype=torch.float32, device=weights[0].device))
        (beta1, beta2), eps = self._settings.betas, self._settings.eps
        options: dict[str, Any] = {"beta1": beta1, "beta2": beta2, "lr": lr, "weight_decay": decay, "eps": eps}
        if scale != 1:  # the kernel divides by it on the way
            options["grad_scale"] = _scalar(1 / max(scale, 1e-300), weights[0].device)
        # The fused kernel updates in place, where the default one would hold a copy of every moment.
        adamw(
            weights, grads, exp_avgs, exp_avg_sqs, [], steps_taken, fused=True, amsgrad=False, maximize=False, **options
        )

    def _update_bfloat16(self, parts: list[_Part], number: int, lr: float, decay: float, scale: float) -> None:
        """Rounds stochastically, as an update under 0.4% of a weight would otherwise be lost. It clips on the way."""
        (beta1, beta2), device = self._settings.betas, parts[0].weight.device
        corrections = lr / (1 - beta1**number), 1 / (1 - beta2**number)
        values = (scale, beta1, beta2, 1 - lr * decay, *corrections, self._settings.eps)
        scalars = [_scalar(value, device) for value in values]
        chunk = min(2**22 if device.type == "cpu" else 2**24, max(part.weight.numel() for part in parts))
        # Drawing noise for every value would cost more than the update, so each chunk reads one pool at a new place.
        noise = uniform_noise(2 * chunk, device)
        for part in parts:
            flat = (tensor.view(-1) for tensor in part._replace(grad=part.grad.contiguous()))
            for chunks in zip(*(tensor.split(chunk) for tensor in flat), strict=True):
                start = int(torch.randint(chunk, ())) // 16 * 16
                self._bfloat16_adamw(*(x.detach() for x in (*chunks, noise[start : start + len(chunks[0])])), *scalars)


def _scalar(value: float, device: torch.device) -> Tensor:
    """Rounds on the host first, as `torch.full` raises for a value that overflows float32."""
    return torch.full((), c_float(value).value, dtype=torch.float32, device=device)


def uniform_noise(size: int, device: torch.device) -> Tensor:
    """Draws noise evenly within (-0.5, 0.5), on a grid coarse enough to add to a bfloat16 value without rounding."""
    return (torch.randint(2**14, (size,), dtype=torch.float32, device=device) + 0.5) / 2**14 - 0.5


def round_stochastically(x_N: Tensor, noise_N: Tensor) -> Tensor:
    """Returns one of the two bfloat16 neighbours of each float32 `x`, with `x` as its mean over the noise.

    It is arithmetic because on a CPU the compiler does not vectorise a bit cast.
    """
    shifted_N = x_N * 2**16  # its float32 spacing is the bfloat16 spacing of x, so a sum with it rounds to that
    spacing_N = (shifted_N + x_N / 180) - shifted_N  # x is 128 to 256 spacings, so x / 180 rounds to one
    return (shifted_N + (x_N + spacing_N * noise_N)) - shifted_N


def bfloat16_adamw(
    weight_N: Tensor, grad_N: Tensor, exp_avg_N: Tensor, exp_avg_sq_N: Tensor, noise_N: Tensor, *scalars: Tensor
) -> None:
    """Applies one update in place. The scalars are tensors, so that a new learning rate compiles nothing."""
    grad_scale, beta1, beta2, decay, step_size, square_correction, eps = scalars
    grad_N = grad_N.float() * grad_scale
    new_exp_avg_N = beta1 * exp_avg_N.float() + (1 - beta1) * grad_N
    new_exp_avg_sq_N = beta2 * exp_avg_sq_N.float() + (1 - beta2) * grad_N * grad_N
    denominator_N = (new_exp_avg_sq_N * square_correction).sqrt() + eps
    new_weight_N = decay * weight_N.float() - step_size * new_exp_avg_N / denominator_N
    weight_N.copy_(round_stochastically(new_weight_N, noise_N))
    exp_avg_N.copy_(round_stochastically(new_exp_avg_N, noise_N))
    exp_avg_sq_N.copy_(round_stochastically(new_exp_avg_sq_N, noise_N))
