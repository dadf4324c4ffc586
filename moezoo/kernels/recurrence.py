"""The maths of the recurrent mixers within a chunk of tokens, given the states at its ends.

N chunks, C tokens in a chunk, G key heads, R value heads for each, K key size, V value size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moezoo.kernels.gemm import gemm_dtype, wide_matmul
from moezoo.spec import STEEPEST_DECAY

FORGOTTEN = -30.0  # a log decay that counts as total. Smaller factors would end as denormals, which are slow
RUN = 16  # tokens whose decays by channel are taken from one point. Half as many of the steepest must fit float32


class Inputs(NamedTuple):
    q_NGCK: Tensor
    k_NGCK: Tensor
    v_NGRVC: Tensor
    decay_NGRC: Tensor  # the log of the decay since the chunk's start, in float32. [N, G, 1, C, K] if by channel
    beta_NGRC: Tensor  # in float32, and 0 for padding
    positions_NC: Tensor


class Maths:
    """The gated delta rule and Mamba-2 within chunks, forward and backward, given the states at their ends.

    At each token a head's state S decays, gains `outer(u, k)`, and gives `S q`. In Mamba-2, u is `beta * v`. The delta
    rule takes `S k` from v first, so a chunk's u solve a triangular system, whose inverse is kept for backward.

    A [C, C] matrix has the earlier token in its rows. Values have their tokens last, so that the heads that share a key
    are rows of one matrix. Products take their operands in the compute dtype, and all else is in float32.
    """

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
        self.scores = (self._pairs(self.q) * self.between).to(self.dtype)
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
        d_kept = self._shared(d_last, self.k.mT)
        d_written = self._solve(self._mm(dy, self.scores.mT) + self.until * d_kept, transposed=True)
        dv, d_beta = self.beta * d_written, (d_written * residual.float()).sum(dim=-2)

        d_read, d_scores = (self.since * dy).to(self.dtype), self._mm(u.mT, dy)
        d_pairs = (d_scores * self.between).sum(dim=2)
        dq = self._summed(d_read, state).float() + self._mm(d_pairs.mT, self.k)
        dk = self._summed(u * self.until, d_last).float() + self._mm(d_pairs, self.q)
        d_first = self.since[..., -1:] * d_last_NGRVK + self._shared(d_read, self.q)
        # These three are gradients of the logs of the decays.
        d_between = d_scores.float() * self.scores
        d_since = self.since[..., 0, :] * (dy.float() * self._shared(state, self.q.mT)).sum(dim=-2)
        d_until = self.until[..., 0, :] * (d_kept.float() * u).sum(dim=-2)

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
        erased = self._mm((self.k[:, :, None] * self.since.mT).mT, self._spread(self.inverse))
        return self.since[..., -1:] * torch.eye(self.k.shape[-1], device=self.k.device) - erased

    def last_from_values(self) -> Tensor:
        """Returns the last state if the first is zero."""
        if self.inverse is None:
            kept = (self.v * self.beta * self.until).to(self.dtype)
            return wide_matmul(kept.flatten(2, 3), self.k.to(self.dtype)).unflatten(2, kept.shape[2:4])
        return wide_matmul(self.v.to(self.dtype), self._spread(self.inverse))

    def first_from_outputs(self, dy: Tensor) -> Tensor:
        """Returns the gradient of the first state if that of the last is zero."""
        d_first = self._shared(self.since * dy, self.q).float()
        if self.inverse is None:
            return d_first
        d_written = self._solve(self._mm(dy, self.scores.mT), transposed=True)
        return d_first - self._shared(self.since * self.beta * d_written, self.k)

    def _invert(self) -> Tensor:
        """Decay only scales the entries of the inverse, so the system is solved without it."""
        return (_inverse(self._pairs(self.k) * self.beta) * self.between).to(self.q.dtype)

    def _residual(self, state: Tensor) -> Tensor:
        return self.v if self.inverse is None else self.v - self.since * self._shared(state, self.k.mT)

    def _solve(self, x: Tensor, transposed: bool = False) -> Tensor:
        return x if self.inverse is None else self._mm(x, self.inverse.mT if transposed else self.inverse)

    def _spread(self, inverse: Tensor) -> Tensor:
        """Returns the key under which each token's residual ends up in the last state."""
        return self._shared(self.beta.mT * self.until * inverse, self.k)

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


class ChannelMaths:
    """The delta rule in which each channel of the state decays by itself, with one value head to a key head.

    What is left of token j at token i, `exp(decay_i - decay_j)`, now lies inside the sum over a key's channels. Split
    into a factor for each token it would overflow, so it is split anew for each of A runs of tokens i, at its middle.
    """

    def __init__(self, x: Inputs, inverse: Tensor | None = None) -> None:
        self.q, self.k, self.v = x.q_NGCK[:, :, None], x.k_NGCK[:, :, None], x.v_NGRVC
        self.dtype, self.beta = gemm_dtype(self.q.dtype, self.q.device.type), x.beta_NGRC[..., None, :]
        decay, size = x.decay_NGRC, x.positions_NC.shape[1]
        index_C, self.run = torch.arange(size, device=self.q.device), min(RUN, size)
        self.distance_CC, positions = index_C - index_C[:, None], x.positions_NC[:, None, None, None]
        self.visible = (self.distance_CC >= 0) & (self.distance_CC <= positions)
        self.since = _exp(decay, (index_C <= positions).mT)
        self.until = _exp(decay[..., -1:, :] - decay, self.visible[..., -1:])
        self.whole, self.erasing, self.writing = self.since[..., -1:, :], self.k * self.since, self.k * self.until
        middles = decay[..., self.run // 2 :: self.run, None, :]
        self.later = (self._by_run(decay) - middles).exp()  # [..., A, run, K]
        is_earlier_AC1 = index_C[:, None] < index_C[:: self.run, None, None] + self.run
        shift = -STEEPEST_DECAY * self.run / 2  # the most that a later token's factor can make up for
        logs = middles - decay[..., None, :, :]
        self.earlier = torch.where(is_earlier_AC1 & (logs > FORGOTTEN - shift), logs, -torch.inf).exp()
        self.keys = (self.k[..., None, :, :] * self.earlier).to(self.dtype)  # [..., A, C, K]
        self.scores = self._pairs(self.q)
        self.inverse = (
            _inverse(self._pairs(self.k).float() * self.beta).to(self.q.dtype) if inverse is None else inverse
        )

    def forward(self, state_NGRVK: Tensor) -> tuple[Tensor, Tensor]:
        u = self._mm(self.beta * self._residual(state_NGRVK), self.inverse)
        y = self._mm(state_NGRVK, (self.q * self.since).mT) + self._mm(u, self.scores)
        return y.to(self.v.dtype), self.whole * state_NGRVK + self._mm(u, self.writing)

    def backward(self, state: Tensor, dy: Tensor, d_last_NGRVK: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        residual = self._residual(state)
        u = self._mm(self.beta * residual, self.inverse)
        d_written = self._mm(self._mm(dy, self.scores.mT) + self._mm(d_last_NGRVK, self.writing.mT), self.inverse.mT)
        dv, d_system = self.beta * d_written, -self._mm(u.mT, d_written) * (self.visible & (self.distance_CC > 0))
        d_beta = (d_written * residual.float()).sum(dim=-2) + (d_system.float() * self._pairs(self.k)).sum(dim=-2)
        dq, dk_scored, d_scored = self._pairs_backward(self._mm(u.mT, dy) * self.visible, self.q)
        dk_later, dk_earlier, d_solved = self._pairs_backward(d_system * self.beta, self.k)
        dq_read, dk_erased = self.since * self._mm(dy.mT, state), -self.since * self._mm(dv.mT, state)
        dk_kept = self.until * self._mm(u.mT, d_last_NGRVK)
        dq, dk = dq + dq_read, dk_scored + dk_later + dk_earlier + dk_erased + dk_kept
        d_whole = (self.k * dk_kept).sum(dim=-2) + (self.whole * d_last_NGRVK * state).sum(dim=-2)
        d_decay = d_scored + d_solved + self.q * dq_read + self.k * (dk_erased - dk_kept)
        d_decay = d_decay + d_whole[..., None, :] * (self.distance_CC[:, -1:] == 0)
        d_first = self.whole * d_last_NGRVK + self._mm(dy, self.q * self.since) - self._mm(dv, self.erasing)
        return (
            *(x.to(self.v.dtype) for x in (dq[:, :, 0], dk[:, :, 0], dv)),
            d_decay,
            d_beta,
        ), d_first

    def transition(self) -> Tensor:
        erased = self._mm(self.erasing.mT * self.beta, self._mm(self.inverse, self.writing))
        return self.whole * torch.eye(self.k.shape[-1], device=self.k.device) - erased

    def last_from_values(self) -> Tensor:
        return self._mm(self.v * self.beta, self._mm(self.inverse, self.writing)).float()

    def first_from_outputs(self, dy: Tensor) -> Tensor:
        d_written = self._mm(self._mm(dy, self.scores.mT), self.inverse.mT)
        return self._mm(dy, self.q * self.since).float() - self._mm(self.beta * d_written, self.erasing)

    def _residual(self, state: Tensor) -> Tensor:
        return self.v - self._mm(state, self.erasing.mT)

    def _pairs(self, x: Tensor) -> Tensor:
        """Returns the product of each decayed key with each later token of `x`. A hidden pair may have overflowed."""
        return self._mm(self._by_run(x) * self.later, self.keys.mT).flatten(-3, -2).mT.where(self.visible, 0)

    def _pairs_backward(self, d_pairs: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradients of `x`, of the keys and of the decays.

        A pair adds to the decay of its later token what it takes from the earlier one's. So that the two cancel
        outside the pair, both are float32 sums of the same rounded factors.
        """
        d_by_run, x_by_run = self._by_run(d_pairs.mT).to(self.dtype), (self._by_run(x) * self.later).to(self.dtype)
        dx, dk = wide_matmul(d_by_run, self.keys), wide_matmul(d_by_run.mT, x_by_run)
        d_decay = (x_by_run * dx).flatten(-3, -2) - (self.keys * dk).sum(dim=-3)
        return (self.later * dx).flatten(-3, -2), (self.earlier * dk).sum(dim=-3), d_decay

    def _by_run(self, x: Tensor) -> Tensor:
        return x.unflatten(-2, (-1, self.run))

    def _mm(self, left: Tensor, right: Tensor) -> Tensor:
        return left.to(self.dtype) @ right.to(self.dtype)


def maths_of(x: Inputs, is_delta: bool, inverse: Tensor | None = None) -> Maths | ChannelMaths:
    return ChannelMaths(x, inverse) if x.decay_NGRC.ndim > x.beta_NGRC.ndim else Maths(x, is_delta, inverse)


def step(x: Inputs, is_delta: bool, state_NGRVK: Tensor) -> Tensor:
    """Returns the outputs of chunks of one token, each of which continues its own state, which is updated in place."""
    q, k, v = (each.float() for each in x[:3])

    def read(key: Tensor) -> Tensor:
        return (state_NGRVK.flatten(2, 3) @ key.mT).view_as(v)

    state_NGRVK.mul_(x.decay_NGRC.exp().view(*v.shape[:3], 1, -1))
    state_NGRVK.addcmul_(x.beta_NGRC[..., None] * (v - read(k) if is_delta else v), k[:, :, None])
    return read(q).to(x.v_NGRVC.dtype)


def _inverse(system: Tensor) -> Tensor:
    """Inverts the identity plus the part of a matrix above its diagonal."""
    identity = torch.eye(system.shape[-1], device=system.device)
    # LAPACK stores by columns, so the transposed system needs no copy, and gives the inverse by rows.
    return torch.linalg.solve_triangular(system.mT, identity, upper=False, unitriangular=True).mT


def _exp(log: Tensor, where: Tensor) -> Tensor:
    return torch.where(where & (log > FORGOTTEN), log, -torch.inf).exp()
