"""AdamW on bfloat16 weights and moments. Rounded to nearest, an update under 0.4% of a weight would be lost.

N values.
"""

import torch
from torch import Tensor


def round_stochastically(x_N: Tensor, noise_N: Tensor) -> Tensor:
    """Float32 values that bfloat16 holds exactly, and whose mean over the low 16 bits of the int32 noise is `x`."""
    return ((x_N.view(torch.int32) + (noise_N & 0xFFFF)) & -0x10000).view(torch.float32)


def adamw(
    weight_N: Tensor, grad_N: Tensor, mean_N: Tensor, square_N: Tensor, noise_N: Tensor, *scalars: Tensor
) -> None:
    """One update, in place. The scalars are tensors, so that a new rate does not compile a new kernel."""
    grad_scale, beta1, beta2, decay, step_size, square_correction, eps = scalars
    grad_N = grad_N.float() * grad_scale
    new_mean_N = beta1 * mean_N.float() + (1 - beta1) * grad_N
    new_square_N = beta2 * square_N.float() + (1 - beta2) * grad_N * grad_N
    new_weight_N = decay * weight_N.float() - step_size * new_mean_N / ((new_square_N * square_correction).sqrt() + eps)
    weight_N.copy_(round_stochastically(new_weight_N, noise_N))
    mean_N.copy_(round_stochastically(new_mean_N, noise_N >> 8))
    square_N.copy_(round_stochastically(new_square_N, noise_N >> 16))
