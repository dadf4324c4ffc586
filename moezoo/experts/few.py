"""Routed experts for the few tokens of decoding on a CPU, where sorting the rows would cost more than it saves.

It has no backward pass. The shapes are those of `rows`, with K experts per token.
"""

import torch
from torch import Tensor

from moezoo.experts import rows as maths
from moezoo.experts.rows import Rows, Stack
from moezoo.ops.gemm import matmul
from moezoo.storage import DENSE

MOST_TOKENS = 2


class _RowByRow:
    def __init__(self, experts_TK: Tensor) -> None:
        self._experts = experts_TK.flatten().tolist()

    def matmul(self, x_RI: Tensor, weight_EIO: Tensor, onto_RO: Tensor | None = None) -> Tensor:
        rows = zip(x_RI[:, None].unbind(), self._experts, strict=True)
        y_RO = torch.cat([matmul(x_1I, weight_EIO[expert]) for x_1I, expert in rows])
        return y_RO if onto_RO is None else onto_RO.add_(y_RO)


def suits(x_TD: Tensor, stack: Stack) -> bool:
    """Tells whether to take this path. Quantized experts do not, because their whole stack would be unpacked."""
    return not torch.is_grad_enabled() and x_TD.is_cpu and len(x_TD) <= MOST_TOKENS and stack.storage == DENSE


def routed_experts(x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, stack: Stack) -> Tensor:
    token_R = torch.arange(experts_TK.numel()) // experts_TK.shape[1]
    rows = Rows(token_R, weights_TK.to(x_TD.dtype).reshape(-1, 1), None, None)
    return maths.forward(_RowByRow(experts_TK), x_TD, rows, stack)[0].unflatten(0, experts_TK.shape).sum(dim=1)
