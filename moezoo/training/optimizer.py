"""AdamW, its schedule and its clipping."""

import math

import torch
from torch import Tensor, nn

from moezoo.recipe import OptimizerSettings
from moezoo.training.narrow_adamw import NarrowAdamW
from moezoo.weights.shards import local_rows


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """The rate of a step, counted from 1. It is above zero at the first step and at the last."""
    warmup = math.ceil(round(settings.warmup * steps, 9))  # 0.07 * 100 is just over 7
    if step <= warmup:
        return settings.lr * step / warmup
    done = (step - warmup - 1) / (steps - warmup)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * shares[settings.schedule]


class Optimizer:
    def __init__(self, model: nn.Module, settings: OptimizerSettings, *, compiled: bool) -> None:
        self._clip = settings.clip
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in self._trained if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in self._trained if p.ndim == 1], "weight_decay": 0.0},  # norms and biases
        ]
        self._adamw: torch.optim.Optimizer
        if settings.precision == "bfloat16":
            self._adamw = NarrowAdamW(groups, betas=settings.betas, eps=settings.eps, compiled=compiled)
        else:  # the fused kernel updates in place, where the default one would hold a copy of every moment
            self._adamw = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=True)

    def squared_norm(self) -> Tensor:
        """Of this rank's part of the gradient."""
        parts = [local_rows(grad)[0] for grad in self._grads()]
        if parts[0].is_cpu:  # there a long float32 sum loses its small terms, and a bfloat16 tensor is widened whole
            parts = [piece for part in parts for piece in part.flatten().split(2**20)]
        return torch.stack([torch.linalg.vector_norm(part, dtype=torch.float32) for part in parts]).square().sum()

    def step(self, lr: float, grad_norm: float) -> None:
        scale = self._clip / (grad_norm + 1e-6) if 0 < self._clip < grad_norm else 1.0
        if isinstance(self._adamw, NarrowAdamW):
            self._adamw.grad_scale = scale
        elif scale != 1:
            for grad in self._grads():
                grad.mul_(scale)
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._adamw.step()
        self._adamw.zero_grad()

    def _grads(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._trained if parameter.grad is not None]
