"""The gated delta rule and Mamba-2 within chunks, forward and backward, given the states at their ends.

At each token a head's state S decays, gains `outer(u, k)`, and gives `S q`. In Mamba-2, u is `beta * v`. The delta rule
takes `S k` from v first, so a chunk's u solve a triangular system, whose inverse is kept for backward.

N chunks, C tokens in a chunk, G key heads, R value heads for each, K key size, V value size. A [C, C] matrix has the
earlier token in its rows. Values have their tokens last, so that the heads that share a key are rows of one matrix.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moezoo.ops.gemm import gemm_dtype

FORGOTTEN = -30.0  # a log decay that counts as total. Smaller factors would end as denormals, which are slow


class Inputs(NamedTuple):
    q_NGCK: Tensor
    k_NGCK: Tensor
    v_NGRVC: Tensor
    decay_NGRC: Tensor  # the log of the decay since the chunk's start, in float32
    beta_NGRC: Tensor  # in float32, and 0 for padding
    positions_NC: Tensor


class Maths:
    """Products take their operands in the compute dtype. All else is in float32."""

    def __init__(self, x: Inputs, is_delta: bool, inverse: Tensor | None = None) -> None:
        self.q, self.k, self.v = x.q_NGCK, x.k_NGCK, x.v_NGRVC
        self.dtype, self.beta = gemm_dtype(self.q.dtype, self.q.device.type), x.beta_NGRC[..., None, :]
        index_C = torch.arange(x.positions_NC.shape[1], device=self.q.device)
        self.distance_CC, positions = index_C - index_C[:, None], x.positions_NC[:, None, None, None]
        visible = (self.distance_CC >= 0) & (self.distance_CC <= positions)
        decay = x.decay_NGRC[..., None, :]
        # What is left of one token at another, of the first state at a token, and of a token in the last state.
        self.between = _exp(decay - decay.mT, visible)
        self.since = _exp(decay, index_C <= positions)
        self.until = _exp(decay[..., -1:] - decay, visible[..., -1:].mT)
        self.scores = self._pairs(self.q) * self.between
        self.inverse = self._invert() if is_delta and inverse is None else inverse

    def forward(self, state_NGRVK: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the outputs and the last state."""
        state = state_NGRVK.to(self.dtype)
        u = self._solve(self.beta * self._residual(state))
        y = self.since * self._shared(state, self.q.mT) + self._mm(u, self.scores)
        return y.to(self.v.dtype), self.since[..., -1:] * state_NGRVK + self._shared(u * self.until, self.k)

    def backward(self, state: Tensor, dy: Tensor, d_last_NGRVK: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        """Returns the gradients of the first five inputs, and that of the first state."""
        d_last, residual = d_last_NGRVK.to(self.dtype), self._residual(state)
        u = self._solve(self.beta * residual)
        d_kept = self.until * self._shared(d_last, self.k.mT)
        d_written = self._solve(self._mm(dy, self.scores.mT) + d_kept, transposed=True)
        dv, d_beta = self.beta * d_written, (d_written * residual.float()).sum(dim=-2)

        d_read, d_scores = (self.since * dy).to(self.dtype), self._mm(u.mT, dy)
        d_pairs = (d_scores * self.between).sum(dim=2)
        dq = self._summed(d_read, state).float() + self._mm(d_pairs.mT, self.k)
        dk = self._summed(u * self.until, d_last).float() + self._mm(d_pairs, self.q)
        d_first = self.since[..., -1:] * d_last_NGRVK + self._shared(d_read, self.q)
        # These three are gradients of the logs of the decays.
        d_between = d_scores * self.scores
        d_since = (self.since * dy * self._shared(state, self.q.mT)).sum(dim=-2)
        d_until = (d_kept * u).sum(dim=-2)

        if self.inverse is not None:
            d_erased = (-self.since * dv).to(self.dtype)
            d_system = -self._mm(u.mT, d_written) * self.between * (self.distance_CC > 0)
            d_pairs = (d_system * self.beta).sum(dim=2)
            dk = dk + self._summed(d_erased, state) + self._mm(d_pairs + d_pairs.mT, self.k)
            d_first = d_first + self._shared(d_erased, self.k)
            d_system = d_system * self._pairs(self.k)
            d_beta = d_beta + d_system.sum(dim=-2)
            d_between = d_between + d_system * self.beta
            d_since = d_since + (dv * (residual - self.v)).sum(dim=-2)

        d_whole = d_until.sum(dim=-1) + self.since[..., 0, -1] * (d_last_NGRVK * state).sum(dim=(-2, -1))
        d_decay = d_between.sum(dim=-2) - d_between.sum(dim=-1) + d_since - d_until
        d_decay = d_decay + d_whole[..., None] * (self.distance_CC[-1] == 0)
        return (*(x.to(self.v.dtype) for x in (dq, dk, dv)), d_decay, d_beta), d_first

    def transition(self) -> Tensor:
        """Returns the matrix that multiplies the first state in the last, which for Mamba-2 is one number."""
        if self.inverse is None:
            return self.since[..., -1:].contiguous()
        erased = self._mm((self.k[:, :, None] * (self.since * self.beta).mT).mT, self._spread(self.inverse))
        return self.since[..., -1:] * torch.eye(self.k.shape[-1], device=self.k.device) - erased

    def last_from_values(self) -> Tensor:
        """Returns the last state if the first is zero."""
        if self.inverse is None:
            return self._shared(self.v * self.beta * self.until, self.k).float()
        return self._mm(self.v * self.beta, self._spread(self.inverse)).float()

    def first_from_outputs(self, dy: Tensor) -> Tensor:
        """Returns the gradient of the first state if that of the last is zero."""
        d_first = self._shared(self.since * dy, self.q).float()
        if self.inverse is None:
            return d_first
        d_written = self._solve(self._mm(dy, self.scores.mT), transposed=True)
        return d_first - self._shared(self.since * self.beta * d_written, self.k)

    def _invert(self) -> Tensor:
        """Decay only scales the entries of the inverse, so the system is solved without it."""
        system = self._pairs(self.k) * self.beta
        identity = torch.eye(system.shape[-1], device=system.device)
        # LAPACK stores by columns, so the transposed system needs no copy, and gives the inverse by rows.
        inverse = torch.linalg.solve_triangular(system.mT, identity, upper=False, unitriangular=True).mT
        return (inverse * self.between).to(self.q.dtype)

    def _residual(self, state: Tensor) -> Tensor:
        return self.v if self.inverse is None else self.v - self.since * self._shared(state, self.k.mT)

    def _solve(self, x: Tensor, transposed: bool = False) -> Tensor:
        return x if self.inverse is None else self._mm(x, self.inverse.mT if transposed else self.inverse)

    def _spread(self, inverse: Tensor) -> Tensor:
        """Returns the key under which what each token writes ends up in the last state."""
        return self._shared(self.until * inverse, self.k)

    def _pairs(self, x_NGCK: Tensor) -> Tensor:
        return self._mm(self.k, x_NGCK.mT)[:, :, None]

    def _mm(self, left: Tensor, right: Tensor) -> Tensor:
        return left.to(self.dtype) @ right.to(self.dtype)

    def _shared(self, left: Tensor, right: Tensor) -> Tensor:
        """Multiplies each value head's matrix by its key head's."""
        return self._mm(left.flatten(2, 3), right).unflatten(2, left.shape[2:4])

    def _summed(self, left_NGRVC: Tensor, right_NGRVK: Tensor) -> Tensor:
        """Sums the products over the values of all the heads that share a key."""
        return self._mm(left_NGRVC.flatten(2, 3).mT, right_NGRVK.flatten(2, 3))


def _exp(log: Tensor, where: Tensor) -> Tensor:
    return torch.where(where & (log > FORGOTTEN), log, -torch.inf).exp()
