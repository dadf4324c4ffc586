"""Room beside a frozen stack for one of LoRA's factors, so that one GEMM gives `x @ W + thin @ factor`.

That GEMM is `[x | thin] @ [W; factor]`. Apart, the second product is written out and read again, and for an MoE's many
rows that takes several times longer than its FLOPs. The stack stays a view with its own shape. The room is scratch
memory between its rows or its experts, which each GEMM fills just before it runs.

E experts, I inputs, O outputs, A LoRA's rank, J = I + A.
"""

import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 8  # every size must be a multiple of this, for strides that are multiples of 16 bytes


def with_room(stack: Tensor, dim: int, rank: int) -> Tensor:
    """Returns an equal stack, with room for `rank` more entries along `dim`, which is -1 or -2."""
    return F.pad(stack, (0, 0) * (-1 - dim) + (0, rank)).narrow(dim, 0, stack.shape[dim])


def has_room(weight_EIO: Tensor, factor_EAO: Tensor) -> bool:
    (_, inputs, outputs), rank = weight_EIO.shape, factor_EAO.shape[1]
    if inputs % ALIGNMENT or outputs % ALIGNMENT or rank % ALIGNMENT or weight_EIO.dtype != factor_EAO.dtype:
        return False
    joined = inputs + rank
    return weight_EIO.stride() in ((joined * outputs, outputs, 1), (joined * outputs, 1, joined))


def filled(weight_EIO: Tensor, factor_EAO: Tensor) -> Tensor:
    """Returns `[weight; factor]` with no copy of the weight. It must run inside an operator, hidden from autograd."""
    experts, inputs, outputs = weight_EIO.shape
    joined_EJO = weight_EIO.data.as_strided((experts, inputs + factor_EAO.shape[1], outputs), weight_EIO.stride())
    joined_EJO[:, inputs:] = factor_EAO
    return joined_EJO
