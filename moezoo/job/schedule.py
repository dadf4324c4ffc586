"""The learning rate's schedule."""

import math

from moezoo.recipe import OptimizerSettings


def warmup_steps(settings: OptimizerSettings, steps: int) -> int:
    return math.ceil(round(settings.warmup * steps, 9))  # 0.07 * 100 is just over 7


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """Returns the learning rate of a step, counted from 1. It is above zero at the first step and at the last."""
    if step <= (warmup := warmup_steps(settings, steps)):
        return settings.lr * step / warmup
    done = (step - warmup - 1) / (steps - warmup)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * shares[settings.schedule]
