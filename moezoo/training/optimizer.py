"""AdamW, its schedule and its clipping."""

import math

import torch
from torch import Tensor, nn

from moezoo.recipe import OptimizerSettings
from moezoo.weights.shards import whole


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """The rate of a step, counted from 1. It is above zero at the first step and at the last."""
    warmup = math.ceil(round(settings.warmup * steps, 9))  # 0.07 * 100 is just over 7
    if step <= warmup:
        return settings.lr * step / warmup
    done = (step - warmup - 1) / (steps - warmup)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * shares[settings.schedule]


class Optimizer:
    def __init__(self, model: nn.Module, settings: OptimizerSettings) -> None:
        self._clip = settings.clip
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in self._trained if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in self._trained if p.ndim == 1], "weight_decay": 0.0},  # norms and biases
        ]
        # The fused kernel updates in place. The default one would hold a copy of every moment.
        self._adamw = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=True)

    def grad_norm(self) -> Tensor:
        return whole(nn.utils.get_total_norm([p.grad for p in self._trained if p.grad is not None]))

    def step(self, lr: float, grad_norm: float) -> None:
        if 0 < self._clip < grad_norm:
            for parameter in self._trained:
                if parameter.grad is not None:
                    parameter.grad.mul_(self._clip / (grad_norm + 1e-6))
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._adamw.step()
        self._adamw.zero_grad()
