"""AdamW on bfloat16 weights and moments. Rounded to nearest, an update under 0.4% of a weight would be lost.

N values.
"""

import torch
from torch import Tensor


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


def adamw(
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
