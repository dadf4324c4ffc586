"""What the recurrent mixers share: a causal convolution, and a state in each head that decays.

T tokens, N chunks, C tokens in a chunk, U those with the ones before them, P the kernel size, W channels, G key
heads, R value heads for each, H = G * R, K key size, V value size.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moezoo.kernels import scan
from moezoo.kernels.compile import ATTENTION, force_save
from moezoo.kernels.recurrence import FORGOTTEN, Inputs, step
from moezoo.kernels.scan import EAGER, Chunks, Recur, cut_into_chunks, into_chunks, out_of_chunks, recur
from moezoo.kernels.tree import Tokens, Tree
from moezoo.nn.batch import Cache, CacheShape, Context, Decoding, Sublayer
from moezoo.nn.linear import Linear
from moezoo.nn.roles import Role
from moezoo.nn.tiles import PARENTS, Tile


class Convolution(nn.Module):
    def __init__(self, channels: int, kernel_size: int, bias: bool) -> None:
        super().__init__()
        self.channels, self.kernel_size = channels, kernel_size
        self.weight = nn.Parameter(torch.empty(channels, 1, kernel_size))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.roles = {"weight": Role.CONVOLUTION, "bias": Role.BIAS}

    def by_lag(self) -> list[Tensor]:
        """Returns the weights of the current token, then of the one before it, and so on."""
        return [tap.float().contiguous() for tap in reversed(self.weight[:, 0].unbind(1))]

    def forward(self, x_NUW: Tensor, positions_NC: Tensor, weights: list[Tensor]) -> Tensor:
        """Convolves with zeros before each document. It takes `by_lag()`, as a CPU reads strided weights slowly."""
        size = positions_NC.shape[1]
        y_NCW = x_NUW[:, -size:] * weights[0]
        for lag in range(1, self.kernel_size):
            y_NCW = y_NCW + torch.where(positions_NC[..., None] >= lag, x_NUW[:, -size - lag : -lag] * weights[lag], 0)
        return (y_NCW if self.bias is None else y_NCW + self.bias).to(x_NUW.dtype)


class Recurrent(Sublayer):
    GROUP, PROFILE_LABEL = "attention", ATTENTION
    IS_DELTA: ClassVar[bool]
    out_proj: Linear

    def __init__(self, groups: int, heads: int, key_size: int, value_size: int, kernel_size: int, bias: bool) -> None:
        super().__init__()
        self.state_shape = (groups, heads // groups, value_size, key_size)
        self.keys, self.values = groups * key_size, heads * value_size
        self.conv1d = Convolution(2 * self.keys + self.values, kernel_size, bias)
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.roles = dict.fromkeys(("A_log", "dt_bias"), Role.SCALAR)
        self.initial = {"A_log": math.log(4), "dt_bias": math.log(0.01)}  # so a state loses about 4% at each token
        self.kernels = EAGER

    def prepare(self, context: Context) -> Context | Chunks:
        return self._row_in_chunks(context) if is_traceable(context) else context

    def forward(self, x_TD: Tensor, inputs: Context | Chunks | None = None) -> Tensor:
        x_TW, gates_T2H, z = self.project(x_TD)
        if isinstance(inputs, Chunks):
            return self.output(self._recur(inputs, x_TW, gates_T2H)[0], z)
        return self.output(self._scan(x_TW, gates_T2H, inputs or Context.of_one_document(x_TD)), z)

    def project(self, x_TD: Tensor) -> tuple[Tensor, ...]:
        """Returns the convolution's input, each head's log decay and beta, and the gate of the output."""
        raise NotImplementedError

    def heads(self, x_NCW: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Activates the convolution's output. Returns queries and keys as [N, C, G, K], and values as [N, C, H * V]."""
        raise NotImplementedError

    def gated(self, y_THV: Tensor, z: Tensor) -> Tensor:
        """Norms and gates the heads' outputs."""
        raise NotImplementedError

    def decay_and_beta(self, gates_NC2H: Tensor) -> tuple[Tensor, Tensor]:
        """Lays the gates out as the recurrence takes them, with the log decays summed along each chunk."""
        decay, beta = gates_NC2H.movedim(1, -1).unflatten(2, self.state_shape[:2]).unbind(1)
        # Beside a far larger decay, float32 would lose the later ones from the sum.
        return decay.clamp(min=FORGOTTEN).cumsum(dim=-1), beta

    def with_skip(self, y_NGRVC: Tensor, v_NGRVC: Tensor) -> Tensor:
        return y_NGRVC

    def output(self, y_THV: Tensor, z: Tensor) -> Tensor:
        return self.out_proj(recomputed(self.gated, y_THV, z))

    def split_heads(self, x_NCW: Tensor) -> tuple[Tensor, ...]:
        """Returns the queries, keys and values, laid out as the recurrence takes them."""
        return recomputed(self._laid_out, x_NCW)

    def _laid_out(self, x_NCW: Tensor) -> tuple[Tensor, ...]:
        q, k, v = (x.to(x_NCW.dtype) for x in self.heads(x_NCW))
        v_NGRVC = v.mT.contiguous().unflatten(1, self.state_shape[:3])
        return q.transpose(1, 2).contiguous(), k.transpose(1, 2).contiguous(), v_NGRVC

    def join_heads(self, y_NGRVC: Tensor, v_NGRVC: Tensor) -> Tensor:
        """Returns the outputs as [N, C, H, V]."""
        return self.with_skip(y_NGRVC, v_NGRVC).flatten(1, 2).movedim(-1, 1).contiguous()

    def new_cache(self, shape: CacheShape) -> Cache:
        """Holds each row's last inputs to the convolution, and its state."""
        history_shape = shape.rows, self.conv1d.kernel_size - 1, self.conv1d.channels
        history = torch.zeros(history_shape, dtype=shape.dtype, device=shape.device)
        return Cache((history, history.new_zeros(shape.rows, *self.state_shape, dtype=torch.float32)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # traced, each new set of lengths would compile again
    def _scan(self, x_TW: Tensor, gates_T2H: Tensor, context: Context) -> Tensor:
        if decoding := context.decoding:
            if decoding.rows is None:
                return self._step(decoding.caches[self], x_TW, gates_T2H)
            return self._over_prompts(context, decoding, x_TW, gates_T2H)
        kernel_size, tile = self.conv1d.kernel_size, context.tile
        if tile is None:
            return self._recur(self._row_in_chunks(context), x_TW, gates_T2H)[0]
        if not isinstance(tile, Tile):
            chunks, over_ranks = context.cached((Chunks, kernel_size), partial(tile.scan, kernel_size))
            return self._recur(chunks, tile.with_earlier(self, kernel_size, x_TW)[0], gates_T2H, run=over_ranks)[0]
        window = max(kernel_size, PARENTS)
        chunks = self._chunks(tile.tokens(window), context, tile.kept(PARENTS))
        given = tile.take((self, "state"), PARENTS, gates_T2H[:0].reshape(0, *self.state_shape))
        y_THV, left = self._recur(chunks, tile.with_earlier(self, window, x_TW)[0], gates_T2H, given)
        tile.give((self, "state"), PARENTS, left)
        return y_THV

    def _over_prompts(self, context: Context, decoding: Decoding, x_TW: Tensor, gates_T2H: Tensor) -> Tensor:
        (history, states), earlier, outputs = decoding.caches[self].by_row, self.conv1d.kernel_size - 1, []
        parts = (each.split(list(context.batch.lengths)) for each in (x_TW, gates_T2H))
        for row, x, gates in zip(decoding.rows or (), *parts, strict=True):
            x = torch.cat([history[row], x])
            history[row] = x[len(gates) :]
            tokens = Tree.flat([len(x)]).tokens()._replace(earlier=earlier)
            chunks = context.cached((Chunks, earlier, len(x)), partial(self._chunks, tokens, context, [len(gates) - 1]))
            y, states[row : row + 1] = self._recur(chunks, x, gates, states[row : row + 1])
            outputs.append(y)
        return torch.cat(outputs)

    def _step(self, cache: Cache, x_TW: Tensor, gates_T2H: Tensor) -> Tensor:
        history, states = (each[: len(x_TW)] for each in cache.by_row)
        x_TPW = torch.cat([history, x_TW[:, None]], dim=1)
        history.copy_(x_TPW[:, 1:])
        positions_T1 = torch.full((len(x_TW), 1), self.conv1d.kernel_size, device=x_TW.device)
        x = self._inputs(x_TPW, gates_T2H[:, None], positions_T1)
        return self._by_token(step(x, self.IS_DELTA, states), x)

    def _row_in_chunks(self, context: Context) -> Chunks:
        key = Chunks, self.conv1d.kernel_size
        return context.cached(key, lambda: self._chunks(context.batch.tree.tokens(), context))

    def _chunks(self, tokens: Tokens, context: Context, leaves: Iterable[int] = ()) -> Chunks:
        return cut_into_chunks(tokens, self.conv1d.kernel_size, context.device, leaves)

    def _recur(
        self, chunks: Chunks, x_UW: Tensor, gates_T2H: Tensor, given: Tensor | None = None, run: Recur = recur
    ) -> tuple[Tensor, Tensor]:
        """Returns the outputs and the states that are left. `x` starts with the earlier tokens."""
        x_NUW = into_chunks(x_UW, chunks)
        padded = gates_T2H.new_zeros(chunks.positions_NC.numel(), *gates_T2H.shape[1:])
        gates_NC2H = padded.index_copy(0, chunks.places_T, gates_T2H).unflatten(0, chunks.positions_NC.shape)
        x = self._inputs(x_NUW, gates_NC2H, chunks.positions_NC)
        del x_NUW
        y_NGRVC, left = run(x, self.IS_DELTA, chunks, self.kernels if torch.is_grad_enabled() else EAGER, given)
        return out_of_chunks(self._by_token(y_NGRVC, x), chunks), left

    def _inputs(self, x_NUW: Tensor, gates_NC2H: Tensor, positions_NC: Tensor) -> Inputs:
        # Saved, so that no kernel both gathers and transposes, which would scatter its reads.
        q, k, v = self.split_heads(force_save(self.conv1d(x_NUW, positions_NC, self.conv1d.by_lag())))
        decay, beta = self.decay_and_beta(gates_NC2H)
        return Inputs(q, k, v, decay.contiguous(), beta.contiguous(), positions_NC)

    def _by_token(self, y_NGRVC: Tensor, x: Inputs) -> Tensor:
        return self.join_heads(y_NGRVC, x.v_NGRVC).flatten(0, 1)


def is_traceable(context: Context) -> bool:
    """Tells whether a recurrent mixer compiles whole: if it takes all chunks at once, and is given no state."""
    return context.may_compile and scan.takes_all_at_once(context.device) and not (context.decoding or context.tile)


def recomputed(function: Callable[..., Any], *inputs: Tensor) -> Any:
    """Calls a function of which backward keeps only the inputs, and not their copies in float32."""
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
