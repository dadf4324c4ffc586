"""The maths of routed experts on rows sorted by expert, forward and backward. A strategy supplies the GEMMs.

The routing weight is applied before the down projection, so backward never needs that projection's output. It keeps
the gate/up output and LoRA's thin product `x @ A.T`, and recomputes the activation.

R rows, D hidden size, F expert width, G the gate/up output's width, E experts, I inputs, O outputs, A LoRA's rank.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moezoo.ops.activations import ACTIVATIONS, Derivative
from moezoo.storage import DENSE, STORAGES


class Projection(NamedTuple):
    """One projection of all the experts. LoRA's factors are in the compute dtype, with its scale in B."""

    weight_EOI: Tensor
    a_EAI: Tensor | None = None
    b_EOA: Tensor | None = None
    bias_EO1: Tensor | None = None


PER_PROJECTION = len(Projection._fields)


class Stack(NamedTuple):
    """The MLPs of all the experts of a layer."""

    gate_up: Projection
    down: Projection
    activation: str = "swiglu"
    storage: str = DENSE  # of the two weights

    def tensors(self) -> list[Any]:
        """Lists the tensors and Nones of both projections, as autograd and custom operators take them."""
        return [*self.gate_up, *self.down]


def stack_of(tensors: Sequence[Any], activation: str, storage: str) -> Stack:
    return Stack(Projection(*tensors[:PER_PROJECTION]), Projection(*tensors[PER_PROJECTION:]), activation, storage)


class Rows(NamedTuple):
    """Each row's token, its routing weight, and the masks of LoRA's dropout for the two projections."""

    token_R: Tensor
    weight_R1: Tensor
    keep_RD: Tensor | None
    keep_RF: Tensor | None


class Matmul(Protocol):
    def matmul(self, x_RI: Tensor, weight_EIO: Tensor, /, onto_RO: Tensor | None = None) -> Tensor:
        """Multiplies each row by its expert's matrix, and adds `onto`, which may be overwritten."""


class Gemm(Matmul, Protocol):
    def outer(self, dy_RO: Tensor, x_RI: Tensor, /) -> Tensor:
        """Returns `dy.T @ x` over each expert's rows, and zero for an expert with none."""


def forward(gemm: Matmul, x_TD: Tensor, rows: Rows, stack: Stack) -> list[Tensor]:
    """Returns the output rows, followed by what `backward` takes as `saved`."""
    x_RD = x_TD.index_select(0, rows.token_R)
    h_RG, thin_in_RA = _project(gemm, x_RD, rows.keep_RD, None, stack.gate_up, stack.storage)
    del x_RD
    weighted_RF = _activate(h_RG, stack)[0] * rows.weight_R1
    y_RD, thin_out_RA = _project(gemm, weighted_RF, rows.keep_RF, rows.weight_R1, stack.down, stack.storage)
    return [y_RD, h_RG, thin_in_RA, thin_out_RA]


def backward(
    gemm: Gemm, x_TD: Tensor, dy_RD: Tensor, rows: Rows, stack: Stack, saved: Sequence[Tensor], trained: Sequence[bool]
) -> list[Tensor]:
    """Returns the gradients of the input rows, of the routing weights, and of each of the stack's `trained` tensors."""
    h_RG, thin_in_RA, thin_out_RA = saved
    act_RF, derivative = _activate(h_RG, stack)
    inputs = _Inputs(act_RF * rows.weight_R1, thin_out_RA, rows.keep_RF, rows.weight_R1)
    d_act_RF, down_grads = _project_backward(gemm, inputs, dy_RD, stack.down, stack.storage, trained[PER_PROJECTION:])
    del inputs
    d_weight_R1 = (d_act_RF * act_RF).sum(dim=-1, keepdim=True)
    if stack.down.bias_EO1 is not None:
        d_weight_R1 = gemm.matmul(dy_RD, stack.down.bias_EO1, d_weight_R1)
    d_act_RF = d_act_RF * rows.weight_R1
    dh_RG = torch.cat(derivative(d_act_RF), dim=-1)
    inputs = _Inputs(x_TD.index_select(0, rows.token_R), thin_in_RA, rows.keep_RD, None)
    dx_RD, up_grads = _project_backward(gemm, inputs, dh_RG, stack.gate_up, stack.storage, trained[:PER_PROJECTION])
    return [dx_RD, d_weight_R1, *up_grads, *down_grads]


class _Inputs(NamedTuple):
    x_RI: Tensor
    thin_RA: Tensor
    keep_RI: Tensor | None
    bias_weight_R1: Tensor | None


def _activate(h_RG: Tensor, stack: Stack) -> tuple[Tensor, Derivative]:
    activation = ACTIVATIONS[stack.activation]
    return activation.function(*h_RG.chunk(activation.inputs, dim=-1))


def _dropped(x_RI: Tensor, keep_RI: Tensor | None) -> Tensor:
    return x_RI if keep_RI is None else x_RI * keep_RI


def _bias_input(x_RI: Tensor, weight_R1: Tensor | None) -> Tensor:
    """A bias is a matrix with one input, so that a strategy needs nothing for it but its GEMMs."""
    return x_RI.new_ones(x_RI.shape[0], 1) if weight_R1 is None else weight_R1


def _project(
    gemm: Matmul, x_RI: Tensor, keep_RI: Tensor | None, bias_weight_R1: Tensor | None, of: Projection, storage: str
) -> tuple[Tensor, Tensor]:
    y_RO = gemm.matmul(x_RI, STORAGES[storage].unpack(of.weight_EOI, x_RI).mT)
    if of.bias_EO1 is not None:
        y_RO = gemm.matmul(_bias_input(x_RI, bias_weight_R1), of.bias_EO1.mT, y_RO)
    if of.a_EAI is None or of.b_EOA is None:
        return y_RO, x_RI.new_empty(x_RI.shape[0], 0)
    thin_RA = gemm.matmul(_dropped(x_RI, keep_RI), of.a_EAI.mT)
    return gemm.matmul(thin_RA, of.b_EOA.mT, y_RO), thin_RA


def _project_backward(
    gemm: Gemm, inputs: _Inputs, dy_RO: Tensor, of: Projection, storage: str, trained: Sequence[bool]
) -> tuple[Tensor, list[Tensor]]:
    x_RI, thin_RA, keep_RI, bias_weight_R1 = inputs
    trains_weight, trains_a, trains_b, trains_bias = trained
    dx_RI = gemm.matmul(dy_RO, STORAGES[storage].unpack(of.weight_EOI, x_RI))
    grads = [gemm.outer(dy_RO, x_RI)] if trains_weight else []
    if of.a_EAI is not None and of.b_EOA is not None:
        d_thin_RA = gemm.matmul(dy_RO, of.b_EOA)
        if keep_RI is None:
            dx_RI = gemm.matmul(d_thin_RA, of.a_EAI, dx_RI)
        else:
            dx_RI = dx_RI + gemm.matmul(d_thin_RA, of.a_EAI) * keep_RI
        if trains_a:
            grads.append(gemm.outer(d_thin_RA, _dropped(x_RI, keep_RI)))
        if trains_b:
            grads.append(gemm.outer(dy_RO, thin_RA))
    if trains_bias:
        grads.append(gemm.outer(dy_RO, _bias_input(x_RI, bias_weight_R1)))
    return dx_RI, grads
