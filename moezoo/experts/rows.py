"""The maths of routed experts on rows sorted by expert, forward and backward. A backend supplies the GEMMs.

The routing weight is applied before the down projection, so backward never needs that projection's output. It keeps
the gate/up output and LoRA's hidden state `x @ A.T`, and recomputes the activation.

R rows, D hidden size, F expert width, G the gate/up output's width, E experts, I inputs, O outputs, A LoRA's rank,
J = I + A.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.kernels.activations import activate
from moezoo.kernels.compile import force_save, not_before
from moezoo.kernels.gemm import gemm_dtype
from moezoo.quant import DENSE, FORMATS, QuantFormat
from moezoo.quant.format import Matmul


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
    storage: str = DENSE  # names the format of the two weights

    @property
    def format(self) -> QuantFormat:
        return FORMATS[self.storage]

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
    lora_RA: Tensor | None = None  # LoRA's hidden state, if `by_token` has applied a factor in the stack's place


class Gemm(Matmul, Protocol):
    def outer(self, dy_RO: Tensor, x_RI: Tensor, /) -> Tensor:
        """Returns `dy.T @ x` over each expert's rows, and zero for an expert with none."""


class Folding(Protocol):
    def folded(self, x_RJ: Tensor, lora_RA: Tensor, weight_EIO: Tensor, factor_EAO: Tensor, /) -> Tensor:
        """Returns `[x | lora] @ [weight; factor]`, where `x` and the weight each have room for what follows them."""


Pass = Callable[..., list[Tensor]]
# Pads the sorted rows: (order, counts, storage) -> (the source of each new row, the counts that the passes take).
# The source of padding is the row after the last.
Arrange = Callable[[Tensor, Tensor, str], tuple[Tensor, Tensor]]


class Backend(NamedTuple):
    """A forward and a backward pass over sorted rows, given the number of rows of each expert."""

    forward: Pass  # (x, rows, stack, counts)
    backward: Pass  # (x, rows, stack, counts, dy, saved, trained)
    reads_counts: bool  # on the host
    is_traced: bool = False  # the compiler sees all but the GEMMs
    arrange: Arrange | None = None


def traced(gemm: Callable[[Tensor, bool], Gemm], *, reads_counts: bool, arrange: Arrange | None = None) -> Backend:
    """Makes a backend that takes all rows at once. `gemm` gets the counts, and whether it computes the output."""

    def forward_all(x_TD: Tensor, rows: Rows, stack: Stack, counts_E: Tensor) -> list[Tensor]:
        weighted_RF, *saved = before_output(gemm(counts_E, False), x_TD, rows, stack, stack.format.encode(x_TD))
        return [output(gemm(counts_E, True), weighted_RF, saved[-1], rows, stack), *saved]

    def backward_all(
        x_TD: Tensor, rows: Rows, stack: Stack, counts_E: Tensor, dy_TD: Tensor, *rest: Any
    ) -> list[Tensor]:
        # The copies make the compiler recompute the gather and the activation, instead of saving them.
        rows = Rows(not_before(rows.token_R, dy_TD), not_before(rows.weight_R1, dy_TD), *rows[2:])
        if stack.format.has_own_gemm:  # and the weights' scales for every row
            counts_E = not_before(counts_E, dy_TD)
        dy_RD = dy_TD.index_select(0, rows.token_R)
        return backward(gemm(counts_E, False), x_TD, dy_RD, rows, stack, *rest)

    return Backend(forward_all, backward_all, reads_counts, is_traced=True, arrange=arrange)


def forward(gemm: Matmul, x_TD: Tensor, rows: Rows, stack: Stack, codes: Sequence[Tensor] = ()) -> list[Tensor]:
    """Returns the output rows, followed by what `backward` takes as `saved`. `codes` are from `format.encode`."""
    weighted_RF, *saved = before_output(gemm, x_TD, rows, stack, codes)
    return [output(gemm, weighted_RF, saved[-1], rows, stack), *saved]


def before_output(gemm: Matmul, x_TD: Tensor, rows: Rows, stack: Stack, codes: Sequence[Tensor] = ()) -> list[Tensor]:
    """Returns the input of the down projection, followed by what `backward` takes as `saved`."""
    x_RD = _for_output(gemm, x_TD.index_select(0, rows.token_R), stack.gate_up)
    lora_in_RA = _lora_hidden(gemm, x_RD, rows.keep_RD, stack.gate_up) if rows.lora_RA is None else rows.lora_RA
    codes = [each.index_select(0, rows.token_R) for each in codes]
    inputs = _Inputs(x_RD, lora_in_RA, rows.keep_RD, None)
    h_RG = _project(gemm, inputs, stack.gate_up, stack.format, codes, is_output=False)
    h_RG = force_save(h_RG) if stack.format.has_own_gemm else h_RG  # or it would save the 32-bit sums
    del x_RD, inputs, codes
    weighted_RF = _for_output(gemm, activate(stack.activation, h_RG)[0] * rows.weight_R1, stack.down)
    return [weighted_RF, h_RG, lora_in_RA, _lora_hidden(gemm, weighted_RF, rows.keep_RF, stack.down)]


def output(gemm: Matmul, weighted_RF: Tensor, lora_RA: Tensor, rows: Rows, stack: Stack) -> Tensor:
    inputs = _Inputs(weighted_RF, lora_RA, rows.keep_RF, rows.weight_R1)
    return _project(gemm, inputs, stack.down, stack.format, (), is_output=True)


def backward(
    gemm: Gemm, x_TD: Tensor, dy_RD: Tensor, rows: Rows, stack: Stack, saved: Sequence[Tensor], trained: Sequence[bool]
) -> list[Tensor]:
    """Returns the gradients of the input rows, of the routing weights, and of each of the stack's `trained` tensors.

    `rows.lora_RA`, if set, is the gradient of the down LoRA's hidden state. The gate/up LoRA's is then returned last.
    """
    h_RG, lora_in_RA, lora_out_RA = saved
    act_RF, derivative = activate(stack.activation, h_RG)
    dy_RD, dy_RJ = _for_input_grad(gemm, [dy_RD], rows.keep_RF, stack.down)
    d_lora_RA = rows.lora_RA if stack.down.b_EOA is None else gemm.matmul(dy_RD, stack.down.b_EOA)
    inputs = _Inputs(act_RF * rows.weight_R1, lora_out_RA, rows.keep_RF, rows.weight_R1)
    d_act_RF = _input_grad(gemm, inputs, dy_RJ, d_lora_RA, stack.down, stack.format)
    down_grads = _weight_grads(gemm, inputs, dy_RD, d_lora_RA, trained[PER_PROJECTION:])
    del inputs
    d_weight_R1 = (d_act_RF * act_RF).sum(dim=-1, keepdim=True)
    if stack.down.bias_EO1 is not None:
        d_weight_R1 = gemm.matmul(dy_RD, stack.down.bias_EO1, d_weight_R1)
    dh_RG, dh_RJ = _for_input_grad(gemm, derivative(d_act_RF * rows.weight_R1), rows.keep_RD, stack.gate_up)
    del act_RF, derivative, d_act_RF
    d_lora_RA = None if stack.gate_up.b_EOA is None else gemm.matmul(dh_RG, stack.gate_up.b_EOA)
    inputs = _Inputs(x_TD.index_select(0, rows.token_R), lora_in_RA, rows.keep_RD, None)
    dx_RD = _input_grad(gemm, inputs, dh_RJ, d_lora_RA, stack.gate_up, stack.format)
    up_grads = _weight_grads(gemm, inputs, dh_RG, d_lora_RA, trained[:PER_PROJECTION])
    lora_grads = [] if rows.lora_RA is None or d_lora_RA is None else [d_lora_RA]
    return [dx_RD, d_weight_R1, *up_grads, *down_grads, *lora_grads]


class _Inputs(NamedTuple):
    x_RI: Tensor
    lora_RA: Tensor
    keep_RI: Tensor | None
    bias_weight_R1: Tensor | None


def _dropped(x_RI: Tensor, keep_RI: Tensor | None) -> Tensor:
    return x_RI if keep_RI is None else x_RI * keep_RI


def _bias_input(x_RI: Tensor, weight_R1: Tensor | None) -> Tensor:
    """Treats a bias as a matrix with one input, so that a backend needs nothing for it but its GEMMs."""
    return x_RI.new_ones(x_RI.shape[0], 1) if weight_R1 is None else weight_R1


def _lora_hidden(gemm: Matmul, x_RI: Tensor, keep_RI: Tensor | None, of: Projection) -> Tensor:
    if of.a_EAI is None:
        return x_RI.new_empty(x_RI.shape[0], 0)
    return gemm.matmul(_dropped(x_RI[:, : of.a_EAI.shape[-1]], keep_RI), of.a_EAI.mT)


def _project(
    gemm: Matmul, inputs: _Inputs, of: Projection, storage: QuantFormat, codes: Sequence[Tensor], is_output: bool
) -> Tensor:
    b_EOA = of.b_EOA
    if b_EOA is not None and _folds(gemm, inputs.x_RI, of.weight_EOI.mT, b_EOA.mT):
        y_RO, b_EOA = gemm.folded(inputs.x_RI, inputs.lora_RA, of.weight_EOI.mT, b_EOA.mT), None
    else:
        y_RO = storage.matmul(gemm, inputs.x_RI, of.weight_EOI, codes, is_output)
    if of.bias_EO1 is not None:
        y_RO = gemm.matmul(_bias_input(inputs.x_RI, inputs.bias_weight_R1), of.bias_EO1.mT, y_RO)
    return y_RO if b_EOA is None else gemm.matmul(inputs.lora_RA, b_EOA.mT, y_RO)


def _input_grad(
    gemm: Gemm, inputs: _Inputs, dy_RO: Tensor, d_lora_RA: Tensor | None, of: Projection, storage: QuantFormat
) -> Tensor:
    a_EAI = of.a_EAI if inputs.keep_RI is None else None
    if a_EAI is not None and d_lora_RA is not None and _folds(gemm, dy_RO, of.weight_EOI, a_EAI):
        return gemm.folded(dy_RO, d_lora_RA, of.weight_EOI, a_EAI)
    dx_RI = storage.input_grad(gemm, dy_RO, of.weight_EOI, inputs.x_RI.shape[1])
    if of.a_EAI is None or d_lora_RA is None:
        return dx_RI
    if inputs.keep_RI is None:
        return gemm.matmul(d_lora_RA, of.a_EAI, dx_RI)
    return dx_RI + gemm.matmul(d_lora_RA, of.a_EAI) * inputs.keep_RI


def _weight_grads(
    gemm: Gemm, inputs: _Inputs, dy_RO: Tensor, d_lora_RA: Tensor | None, trained: Sequence[bool]
) -> list[Tensor]:
    x_RI, lora_RA, keep_RI, bias_weight_R1 = inputs
    trains_weight, trains_a, trains_b, trains_bias = trained
    grads = [gemm.outer(dy_RO, x_RI)] if trains_weight else []
    if trains_a and d_lora_RA is not None:
        grads.append(gemm.outer(d_lora_RA, _dropped(x_RI, keep_RI)))
    if trains_b:
        grads.append(gemm.outer(dy_RO, lora_RA))
    if trains_bias:
        grads.append(gemm.outer(dy_RO, _bias_input(x_RI, bias_weight_R1)))
    return grads


# LoRA folded into a frozen stack's GEMM: `x @ W + hidden @ factor` is `[x | hidden] @ [W; factor]`. As a GEMM of its
# own, the second product is written out and read again, which takes several times longer than its FLOPs. So the stack
# becomes a view with spare rows or columns, the GEMM's input gets spare columns, and each GEMM first fills both.
# Compiled, the kernel that makes the input writes it beside those columns, so nothing large is copied.
# An input that `_folds` has those columns from the start, whatever its name says, so other readers slice them off.


ALIGNMENT = 8  # every size must be a multiple of this, for strides that are multiples of 16 bytes


def with_room(stack_EOI: Tensor, rows: int, columns: int) -> Tensor:
    """Returns an equal stack, whose matrices have so many spare rows, for LoRA's A, and columns, for its B."""
    return F.pad(stack_EOI, (0, columns, 0, rows))[:, : stack_EOI.shape[1], : stack_EOI.shape[2]]


def _has_room(weight_EIO: Tensor, factor_EAO: Tensor) -> bool:
    (_, inputs, outputs), rank = weight_EIO.shape, factor_EAO.shape[1]
    if inputs % ALIGNMENT or outputs % ALIGNMENT or rank % ALIGNMENT or weight_EIO.dtype != factor_EAO.dtype:
        return False
    joined, widths = inputs + rank, (outputs, outputs + rank)
    return weight_EIO.stride() in [(joined * width, *inner) for width in widths for inner in ((width, 1), (1, joined))]


def _folds(gemm: Matmul, x_RI: Tensor, weight_EIO: Tensor, factor_EAO: Tensor) -> TypeGuard[Folding]:
    is_native = gemm_dtype(factor_EAO.dtype, factor_EAO.device.type) == factor_EAO.dtype
    if not (hasattr(gemm, "folded") and is_native and _has_room(weight_EIO, factor_EAO)):
        return False
    # A decoding step has too few rows to repay copying the factor.
    return torch.compiler.is_compiling() or len(x_RI) >= len(factor_EAO) * factor_EAO.shape[1]


def _joined(gemm: Matmul, parts: list[Tensor], weight_EIO: Tensor, factor_EAO: Tensor | None) -> Tensor:
    """Joins the columns of a GEMM's input, and adds spare ones if it will fold the factor in."""
    if factor_EAO is not None and _folds(gemm, parts[0], weight_EIO, factor_EAO):
        parts = [*parts, parts[0].new_empty(parts[0].shape[0], factor_EAO.shape[1])]
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def _for_output(gemm: Matmul, x_RI: Tensor, of: Projection) -> Tensor:
    return x_RI if of.b_EOA is None else _joined(gemm, [x_RI], of.weight_EOI.mT, of.b_EOA.mT)


def _for_input_grad(gemm: Matmul, parts: list[Tensor], keep_RI: Tensor | None, of: Projection) -> tuple[Tensor, Tensor]:
    """Returns an output's gradient twice in the same memory: without any spare columns, and with them."""
    dy_RJ = _joined(gemm, parts, of.weight_EOI, of.a_EAI if keep_RI is None else None)
    return dy_RJ[:, : of.weight_EOI.shape[-2]], dy_RJ


def filled(x_RJ: Tensor, lora_RA: Tensor, weight_EIO: Tensor, factor_EAO: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `[x | lora]` and `[weight; factor]`. It writes to their spare room, so it must run inside an operator."""
    (experts, inputs, outputs), joined_RJ = weight_EIO.shape, x_RJ.data
    joined_EJO = weight_EIO.data.as_strided((experts, x_RJ.shape[1], outputs), weight_EIO.stride())
    joined_RJ[:, inputs:], joined_EJO[:, inputs:] = lora_RA, factor_EAO
    return joined_RJ, joined_EJO
