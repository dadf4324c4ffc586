"""The learning rate's schedule."""

import math

from moezoo.recipe import OptimizerSettings


def warmup_steps(settings: OptimizerSettings, steps: int) -> int:
    return _share_of(steps, settings.warmup)


def _share_of(steps: int, share: float) -> int:
    return math.ceil(round(share * steps, 9))  # 0.07 * 100 is just over 7


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """Returns the learning rate of a step, counted from 1. It is above zero at the first step and at the last."""
    if step <= (warmup := warmup_steps(settings, steps)):
        return settings.lr * step / warmup
    done = (step - warmup - 1) / max(steps - warmup, 1)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    decaying = min(_share_of(steps, settings.decay), steps - warmup)
    shares["wsd"] = min(1, (steps - step + 1) / max(decaying, 1))
    return settings.min_lr + (settings.lr - settings.min_lr) * shares[settings.schedule]
