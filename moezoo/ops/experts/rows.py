"""The maths of routed experts on rows sorted by expert, forward and backward. A strategy supplies the GEMMs.

The routing weight is applied before the down projection, so backward never needs that projection's output. It keeps
the gate/up output and LoRA's thin products, and recomputes SwiGLU.

R rows, D hidden size, F expert width, G = 2 * F, E experts, I inputs, O outputs, A LoRA's rank.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.ops.nf4 import unpacked


class Stack(NamedTuple):
    """All experts' weights, plain or packed. LoRA's factors are in the compute dtype, with its scale in B."""

    gate_up_EGD: Tensor
    gate_up_a_EAD: Tensor | None
    gate_up_b_EGA: Tensor | None
    down_EDF: Tensor
    down_a_EAF: Tensor | None
    down_b_EDA: Tensor | None


class Rows(NamedTuple):
    """What each row carries: its token, its routing weight, and the inputs that LoRA's dropout keeps."""

    token_R: Tensor
    weight_R1: Tensor
    keep_RD: Tensor | None
    keep_RF: Tensor | None


class Matmul(Protocol):
    def matmul(self, x_RI: Tensor, weight_EIO: Tensor, /, onto_RO: Tensor | None = None) -> Tensor:
        """Each row times its expert's matrix, plus `onto`, which may be overwritten."""


class Gemm(Matmul, Protocol):
    def outer(self, dy_RO: Tensor, x_RI: Tensor, /) -> Tensor:
        """`dy.T @ x` over each expert's rows, and zero for an expert with none."""


def forward(gemm: Matmul, x_TD: Tensor, rows: Rows, stack: Stack) -> list[Tensor]:
    """The output rows, followed by what `backward` takes as `saved`."""
    h_RG, thin_in_RA = _project(gemm, x_TD.index_select(0, rows.token_R), rows.keep_RD, *stack[:3])
    gate_RF, up_RF = h_RG.chunk(2, dim=-1)
    y_RD, thin_out_RA = _project(gemm, F.silu(gate_RF) * up_RF * rows.weight_R1, rows.keep_RF, *stack[3:])
    return [y_RD, h_RG, thin_in_RA, thin_out_RA]


def backward(
    gemm: Gemm, x_TD: Tensor, dy_RD: Tensor, rows: Rows, stack: Stack, saved: Sequence[Tensor], trained: Sequence[bool]
) -> list[Tensor]:
    """Gradients of the input rows, of the routing weights, and of each tensor of the stack that is `trained`."""
    h_RG, thin_in_RA, thin_out_RA = saved
    gate_RF, up_RF = h_RG.chunk(2, dim=-1)
    silu_RF = F.silu(gate_RF)
    act_RF = silu_RF * up_RF
    d_act_RF, down_grads = _project_backward(
        gemm, act_RF * rows.weight_R1, thin_out_RA, dy_RD, rows.keep_RF, trained[3:], *stack[3:]
    )
    d_weight_R1 = (d_act_RF * act_RF).sum(dim=-1, keepdim=True)
    d_act_RF = d_act_RF * rows.weight_R1
    dh_RG = torch.cat([torch.ops.aten.silu_backward(d_act_RF * up_RF, gate_RF), d_act_RF * silu_RF], dim=-1)
    dx_RD, gate_up_grads = _project_backward(
        gemm, x_TD.index_select(0, rows.token_R), thin_in_RA, dh_RG, rows.keep_RD, trained[:3], *stack[:3]
    )
    return [dx_RD, d_weight_R1, *gate_up_grads, *down_grads]


def _dropped(x_RI: Tensor, keep_RI: Tensor | None) -> Tensor:
    return x_RI if keep_RI is None else x_RI * keep_RI


def _project(
    gemm: Matmul, x_RI: Tensor, keep_RI: Tensor | None, weight_EOI: Tensor, a_EAI: Tensor | None, b_EOA: Tensor | None
) -> tuple[Tensor, Tensor]:
    y_RO = gemm.matmul(x_RI, unpacked(weight_EOI, x_RI).mT)
    if a_EAI is None or b_EOA is None:
        return y_RO, x_RI.new_empty(x_RI.shape[0], 0)
    thin_RA = gemm.matmul(_dropped(x_RI, keep_RI), a_EAI.mT)
    return gemm.matmul(thin_RA, b_EOA.mT, y_RO), thin_RA


def _project_backward(
    gemm: Gemm,
    x_RI: Tensor,
    thin_RA: Tensor,
    dy_RO: Tensor,
    keep_RI: Tensor | None,
    trained: Sequence[bool],
    weight_EOI: Tensor,
    a_EAI: Tensor | None,
    b_EOA: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    dx_RI = gemm.matmul(dy_RO, unpacked(weight_EOI, x_RI))
    grads = [gemm.outer(dy_RO, x_RI)] if trained[0] else []
    if a_EAI is not None and b_EOA is not None:
        d_thin_RA = gemm.matmul(dy_RO, b_EOA)
        if keep_RI is None:
            dx_RI = gemm.matmul(d_thin_RA, a_EAI, dx_RI)
        else:
            dx_RI = dx_RI + gemm.matmul(d_thin_RA, a_EAI) * keep_RI
        if trained[1]:
            grads.append(gemm.outer(d_thin_RA, _dropped(x_RI, keep_RI)))
        if trained[2]:
            grads.append(gemm.outer(dy_RO, thin_RA))
    return dx_RI, grads
