"""What the recurrent mixers share: a causal convolution, and a state in each head that decays.

Each kind's `begin` returns the convolution's input, each head's log decay and beta, and the gate of the output.

T tokens, N chunks, C tokens in a chunk, U those with the ones before them, P taps, W channels, G key heads, R value
heads for each, H = G * R, K key size, V value size.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moezoo.nn.linear import Linear
from moezoo.nn.roles import Role
from moezoo.nn.sublayer import Cache, Call, Conditions, Context, Decoding, Memory, Room, Sublayer
from moezoo.ops import recurrence
from moezoo.ops.chunk_maths import FORGOTTEN, Inputs
from moezoo.ops.chunks import Chunks, cut
from moezoo.ops.compiled import Compiler
from moezoo.ops.marks import ATTENTION
from moezoo.ops.tree import Tree
from moezoo.spec import chunk_size

_FLOAT = 4  # bytes


class Convolution(nn.Module):
    def __init__(self, channels: int, taps: int, bias: bool) -> None:
        super().__init__()
        self.channels, self.taps = channels, taps
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.roles = {"weight": Role.CONVOLUTION, "bias": Role.BIAS}

    def by_lag(self) -> list[Tensor]:
        """Returns the weights of the current token, then of the one before it, and so on."""
        return [tap.float().contiguous() for tap in reversed(self.weight[:, 0].unbind(1))]

    def forward(self, x_NUW: Tensor, positions_NC: Tensor, weights: list[Tensor]) -> Tensor:
        """Convolves with zeros before each document. It takes `by_lag()`, as a CPU is slow to read taps in place."""
        size = positions_NC.shape[1]
        y_NCW = x_NUW[:, -size:] * weights[0]
        for lag in range(1, self.taps):
            y_NCW = y_NCW + torch.where(positions_NC[..., None] >= lag, x_NUW[:, -size - lag : -lag] * weights[lag], 0)
        return (y_NCW if self.bias is None else y_NCW + self.bias).to(x_NUW.dtype)


class Recurrent(Sublayer):
    GROUP, PROFILE_LABEL = "attention", ATTENTION
    IS_DELTA: ClassVar[bool]
    out_proj: Linear

    def __init__(self, groups: int, heads: int, key_size: int, value_size: int, taps: int, bias: bool) -> None:
        super().__init__()
        self.state_shape = (groups, heads // groups, value_size, key_size)
        self.keys, self.values = groups * key_size, heads * value_size
        self.conv1d = Convolution(2 * self.keys + self.values, taps, bias)
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.roles = dict.fromkeys(("A_log", "dt_bias"), Role.SCALAR)
        self.initial = {"A_log": math.log(4), "dt_bias": math.log(0.01)}  # so a state loses about 4% at each token
        self._regions, self._kernels = EAGER, recurrence.EAGER

    def heads(self, x_NCW: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Activates the convolution's output. Returns queries and keys as [N, C, G, K], and values as [N, C, H * V]."""
        raise NotImplementedError

    def gated(self, y_THV: Tensor, z: Tensor) -> Tensor:
        """Norms and gates the heads' outputs."""
        raise NotImplementedError

    def with_skip(self, y_NGRVC: Tensor, v_NGRVC: Tensor) -> Tensor:
        return y_NGRVC

    def prepare(self, context: Context) -> Call:
        decoding, taps = context.decoding, self.conv1d.taps
        if decoding is None:
            chunks = context.shared((Chunks, taps), lambda: cut(context.batch.tree, taps, context.device))
            mix = partial(self._over_documents, chunks)
        elif decoding.rows is None:
            mix = partial(self._step, decoding.caches[self])
        else:
            mix = partial(self._over_prompts, context, decoding)
        return Call(middle=lambda x, gates, z: ((mix(x, gates), z), None))

    def forward(self, y_THV: Tensor, z: Tensor) -> Tensor:
        return self.out_proj(_recomputed(self.gated, y_THV, z))

    def new_cache(self, room: Room) -> Cache:
        """Holds each row's last inputs to the convolution, and its state."""
        shape = room.rows, self.conv1d.taps - 1, self.conv1d.channels
        history = torch.zeros(shape, dtype=room.dtype, device=room.device)
        return Cache((history, history.new_zeros(room.rows, *self.state_shape, dtype=torch.float32)))

    def compile_middle(self, compiler: Compiler) -> None:
        self._regions = Regions(*map(compiler.for_training, EAGER))
        self._kernels = recurrence.Kernels(*map(compiler.once, recurrence.EAGER))

    def memory(self, conditions: Conditions) -> Memory:
        size, chunk = conditions.itemsize, chunk_size(conditions.is_gpu)
        channels, heads, state = self.conv1d.channels, len(self.A_log), math.prod(self.state_shape)
        convolution = channels * (2 + self.conv1d.weight.requires_grad * (1 + (self.conv1d.taps - 1) / chunk))
        in_chunks = state / chunk + self.IS_DELTA * heads * chunk
        saved = size * (convolution + in_chunks + self.values * (2 if conditions.compiled else 3)) + 6 * _FLOAT * heads
        saved += sum(each.dropout_bytes(size) for each in self.children() if isinstance(each, Linear))
        at_once = _FLOAT * 2 * state / chunk + size * (8 * self.values + 4 * heads * chunk)
        in_convolution = channels * (3 * size + _FLOAT * (0 if conditions.compiled else 3))
        return Memory(saved, max(in_convolution, conditions.is_gpu * at_once))

    def mixing_flops(self, lengths_N: NDArray[np.int64]) -> int:
        """Counts writing and reading the state at each token, and not the further products of the chunked form."""
        return 6 * int(lengths_N.sum()) * math.prod(self.state_shape) * (2 + self.IS_DELTA)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # traced, each new set of lengths would compile again
    def _over_documents(self, chunks: Chunks, x_TW: Tensor, gates_T2H: Tensor) -> Tensor:
        x = self._in_chunks(chunks, x_TW, gates_T2H)
        kernels = self._kernels if torch.is_grad_enabled() else recurrence.EAGER
        return self._by_token(recurrence.recur(x, self.IS_DELTA, chunks, kernels), x).index_select(0, chunks.places_T)

    def _over_prompts(self, context: Context, decoding: Decoding, x_TW: Tensor, gates_T2H: Tensor) -> Tensor:
        (history, states), taps, outputs = decoding.caches[self].by_row, self.conv1d.taps, []
        parts = (each.split(list(context.batch.lengths)) for each in (x_TW, gates_T2H))
        for row, x, gates in zip(decoding.rows or (), *parts, strict=True):
            # With gates of zero, the remembered tokens are seen by the convolution and leave the state as it is.
            x, gates = torch.cat([history[row], x]), F.pad(gates, (0, 0, 0, 0, taps - 1, 0))
            history[row] = x[len(x) - taps + 1 :]
            chunks = context.shared((Chunks, taps, len(x)), partial(cut, Tree.flat([len(x)]), taps, context.device))
            inputs = self._in_chunks(chunks, x, gates)
            y = recurrence.extend(inputs, self.IS_DELTA, chunks, states[row : row + 1])
            outputs.append(self._by_token(y, inputs)[taps - 1 : len(x)])
        return torch.cat(outputs)

    def _step(self, cache: Cache, x_TW: Tensor, gates_T2H: Tensor) -> Tensor:
        history, states = (each[: len(x_TW)] for each in cache.by_row)
        x_TPW = torch.cat([history, x_TW[:, None]], dim=1)
        history.copy_(x_TPW[:, 1:])
        positions_T1 = torch.full((len(x_TW), 1), self.conv1d.taps, device=x_TW.device)
        x = self._inputs(x_TPW, gates_T2H[:, None], positions_T1)
        return self._by_token(recurrence.step(x, self.IS_DELTA, states), x)

    def _in_chunks(self, chunks: Chunks, x_TW: Tensor, gates_T2H: Tensor) -> Inputs:
        x_NUW = x_TW.index_select(0, chunks.tokens_NU.flatten()).unflatten(0, chunks.tokens_NU.shape)
        padded = gates_T2H.new_zeros(chunks.positions_NC.numel(), *gates_T2H.shape[1:])
        gates_NC2H = padded.index_copy(0, chunks.places_T, gates_T2H).unflatten(0, chunks.positions_NC.shape)
        return self._inputs(x_NUW, gates_NC2H, chunks.positions_NC)

    def _inputs(self, x_NUW: Tensor, gates_NC2H: Tensor, positions_NC: Tensor) -> Inputs:
        x_NCW = self._regions.convolve(self.conv1d, x_NUW, positions_NC, self.conv1d.by_lag())
        q, k, v = self._regions.enter(self, x_NCW)
        decay, beta = gates_NC2H.movedim(1, -1).unflatten(2, self.state_shape[:2]).unbind(1)
        # Beside a far larger decay, float32 would lose the later ones from the sum.
        return Inputs(q, k, v, decay.clamp(min=FORGOTTEN).cumsum(dim=-1).contiguous(), beta.contiguous(), positions_NC)

    def _by_token(self, y_NGRVC: Tensor, x: Inputs) -> Tensor:
        return self._regions.leave(self, y_NGRVC, x.v_NGRVC).flatten(0, 1)


def _enter(mixer: Recurrent, x_NCW: Tensor) -> tuple[Tensor, ...]:
    """Returns the queries, keys and values, laid out as the recurrence takes them."""
    q, k, v = (x.to(x_NCW.dtype) for x in _recomputed(mixer.heads, x_NCW))
    v_NGRVC = v.mT.contiguous().unflatten(1, mixer.state_shape[:3])
    return q.transpose(1, 2).contiguous(), k.transpose(1, 2).contiguous(), v_NGRVC


def _leave(mixer: Recurrent, y_NGRVC: Tensor, v_NGRVC: Tensor) -> Tensor:
    """Returns the outputs as [N, C, H, V]."""
    return mixer.with_skip(y_NGRVC, v_NGRVC).flatten(1, 2).movedim(-1, 1).contiguous()


def _recomputed(function: Callable[..., Any], *inputs: Tensor) -> Any:
    """Calls a function of which backward keeps only the inputs, and not their copies in float32."""
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


class Regions(NamedTuple):
    """What compiles around the recurrence. With the first two joined, backward would convolve again."""

    convolve: Callable[..., Any]
    enter: Callable[..., Any]
    leave: Callable[..., Any]


EAGER = Regions(Convolution.forward, _enter, _leave)
