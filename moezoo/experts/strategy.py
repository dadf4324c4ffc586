"""A strategy is a forward and a backward pass over sorted rows, given the number of rows of each expert.

The shapes are those of `rows`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from moezoo.experts import rows as maths
from moezoo.experts.rows import Gemm, Rows, Stack
from moezoo.ops.compiled import not_before

Pass = Callable[..., list[Tensor]]
# Pads the sorted rows. From their choices and counts, it makes each new row's old one, which for padding is the one
# after the last, and the counts that the passes take.
Arrange = Callable[[Tensor, Tensor, str], tuple[Tensor, Tensor]]  # the string names the weights' storage


class Strategy(NamedTuple):
    forward: Pass  # (x, rows, stack, counts)
    backward: Pass  # (x, rows, stack, counts, dy, saved, trained)
    reads_counts: bool  # on the host
    is_traced: bool = False  # the compiler sees all but the GEMMs
    arrange: Arrange | None = None


def traced(gemm: Callable[[Tensor, bool], Gemm], *, reads_counts: bool, arrange: Arrange | None = None) -> Strategy:
    """Makes a strategy that takes all rows at once. `gemm` gets the counts, and whether it computes the output."""

    def forward(x_TD: Tensor, rows: Rows, stack: Stack, counts_E: Tensor) -> list[Tensor]:
        weighted_RF, *saved = maths.before_output(gemm(counts_E, False), x_TD, rows, stack, maths.encoded(x_TD, stack))
        return [maths.output(gemm(counts_E, True), weighted_RF, saved[-1], rows, stack), *saved]

    def backward(x_TD: Tensor, rows: Rows, stack: Stack, counts_E: Tensor, dy_TD: Tensor, *rest: Any) -> list[Tensor]:
        # The copies make the compiler recompute the gather and the activation, instead of saving them.
        rows = Rows(not_before(rows.token_R, dy_TD), not_before(rows.weight_R1, dy_TD), *rows[2:])
        dy_RD = dy_TD.index_select(0, rows.token_R)
        return maths.backward(gemm(counts_E, False), x_TD, dy_RD, rows, stack, *rest)

    return Strategy(forward, backward, reads_counts, is_traced=True, arrange=arrange)
