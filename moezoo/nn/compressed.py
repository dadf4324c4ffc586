"""DeepSeek-V4's attention: to a window of tokens, and to entries that each compress a block of earlier ones.

T tokens, Q some of them, N finished blocks, W tokens in a window, U rows of a table, K blocks that a token sees,
D hidden size, C the query latent's size, H heads, S head size, P rotated pairs.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.kernels import sparse
from moezoo.kernels.compile import ATTENTION, not_kept
from moezoo.nn.attention import rotate
from moezoo.nn.batch import Cache, CacheShape, Context, Sublayer
from moezoo.nn.indexer import Indexer, auxiliary, picked, pooled
from moezoo.nn.linear import Linear, RMSNorm, project_all
from moezoo.nn.past import Kept, Past, cache_for, past_of
from moezoo.nn.roles import Role
from moezoo.quant import FORMATS
from moezoo.spec import CompressedSpec, IndexerSpec, ModelSpec, RotarySpec


class CompressedAttention(Sublayer):
    """One head is the key and the value of all the queries, so the output is turned back by the query's position."""

    GROUP, PROFILE_LABEL, PARTS = "attention", ATTENTION, ("qkv", "output")

    def __init__(self, model: ModelSpec, spec: CompressedSpec) -> None:
        super().__init__()
        self.spec, self.eps, hidden, size = spec, model.norm_eps, model.hidden_size, spec.head_size
        self.q_a_proj, self.q_a_norm = Linear(hidden, spec.query_rank), RMSNorm(spec.query_rank, self.eps)
        self.q_b_proj = Linear(spec.query_rank, spec.heads * size)
        self.kv_proj, self.kv_norm = Linear(hidden, size), RMSNorm(size, self.eps)
        self.o_a_proj = _BlockDiagonal(spec.heads * size // spec.output_groups, spec.output_groups * spec.output_rank)
        self.o_b_proj = Linear(spec.output_groups * spec.output_rank, hidden)
        self.sinks, self.roles = nn.Parameter(torch.empty(spec.heads)), {"sinks": Role.SCALAR}
        self.kept_window = Kept(size, window=spec.window)
        self.kept_entries = Kept(size, ratio=spec.ratio) if spec.ratio else None
        self.compressor = Compressor(model, spec.rotary, size, spec.ratio, bool(spec.indexer)) if spec.ratio else None
        self.indexer = CompressedIndexer(model, spec, spec.indexer).requires_grad_(False) if spec.indexer else None
        self.chooser = spec.number if spec.indexer else None
        self.compiled: sparse.Compiled = sparse.uncompiled

    def prepare(self, context: Context) -> Past:
        return past_of(self, context, self.compiled)

    def new_cache(self, shape: CacheShape) -> Cache:
        return cache_for(self, shape)

    def paths(self, context: Context) -> dict[str, str]:
        return {"attention": "gathered keys"}

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # traced, each new set of lengths would compile again
    def forward(self, x_TD: Tensor, inputs: Past | None = None) -> tuple[Tensor, None]:
        past, spec = inputs or self.prepare(Context.of_one_document(x_TD)), self.spec
        rope = past.rope(spec.rotary)
        q_THS, kv_TS, latent_TC = self.qkv(x_TD, rope)
        table_US, window_TW = past.recent(self.kept_window, kv_TS)
        places = window_TW.__getitem__
        if self.compressor and self.kept_entries:
            is_picked = self.indexer and (past.context.decoding or past.longest // spec.ratio > self.indexer.spec.top)
            blocks_TK = picked(self.indexer, spec.number, x_TD, latent_TC, past) if is_picked else None
            entries_US = past.blocks(self.kept_entries, self.compressor(x_TD, past))
            places = partial(_places, self.kept_entries, past, blocks_TK, window_TW, len(entries_US))
            table_US = torch.cat([entries_US, table_US])
        seen = sparse.Seen(places, spec.head_size**-0.5, spec.head_size, past.compiled)
        return self.output(sparse.attend(seen, q_THS, table_US[:, None], self.sinks), rope), None

    def qkv(self, x_TD: Tensor, rope: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        q, kv = project_all(x_TD, self.q_a_proj, self.kv_proj)
        q_THS = self.q_b_proj(latent_TC := self.q_a_norm(q)).unflatten(1, (self.spec.heads, -1))
        q_THS = rotate_end(not_kept(_normed, q_THS, self.eps), *rope)
        return q_THS, rotate_end(self.kv_norm(kv)[:, None], *rope)[:, 0], latent_TC.detach()

    def output(self, heads_THS: Tensor, rope: tuple[Tensor, ...]) -> Tensor:
        return self.o_b_proj(self.o_a_proj(rotate_end(heads_THS, rope[0], -rope[1]).flatten(1)))


def _normed(q_THS: Tensor, eps: float) -> Tensor:
    return F.rms_norm(q_THS, q_THS.shape[-1:], eps=eps)


def _places(kept: Kept, past: Past, blocks_TK: Tensor | None, window_TW: Tensor, entries: int, rows: slice) -> Tensor:
    """Finds some tokens' entries, which are all the finished ones unless they are picked, and then their windows."""
    if blocks_TK is None:
        count = past.longest // kept.ratio  # rounded up to a power of two, so that few shapes compile
        blocks_K = torch.arange(1 << (count - 1).bit_length(), device=window_TW.device)
        blocks_QK = blocks_K.where(blocks_K < (past.positions_T[rows, None] + 1) // kept.ratio, -1)
    else:
        blocks_QK = blocks_TK[rows]
    window_QW = window_TW[rows]
    return torch.cat([past.places(kept, rows, blocks_QK), (window_QW + entries).where(window_QW >= 0, -1)], dim=1)


def rotate_end(x_THS: Tensor, cos_T1P: Tensor, sin_T1P: Tensor) -> Tensor:
    """Turns adjacent pairs at the end of each head, and leaves them in their places."""
    size = 2 * cos_T1P.shape[-1]
    plain, turned = x_THS.split([x_THS.shape[-1] - size, size], dim=-1)
    halves = rotate(turned, cos_T1P, sin_T1P, adjacent=True).chunk(2, dim=-1)
    return torch.cat([plain, torch.stack(halves, dim=-1).flatten(-2)], dim=-1)


class Compressor(nn.Module):
    """Makes one entry of each finished block.

    If it `overlaps`, each token has two halves. An entry takes the second of its own block, and the first of the block
    before.
    """

    def __init__(self, model: ModelSpec, rotary: RotarySpec, size: int, ratio: int, overlaps: bool) -> None:
        super().__init__()
        self.rotary, self.ratio, self.overlaps, width = rotary, ratio, overlaps, size * (1 + overlaps)
        self.kv_proj, self.gate_proj = auxiliary(model.hidden_size, width), auxiliary(model.hidden_size, width)
        self.position_bias, self.roles = nn.Parameter(torch.empty(ratio, width)), {"position_bias": Role.BIAS}
        self.kv_norm = RMSNorm(size, model.norm_eps)
        self.kept_tokens = Kept(2 * width, window=ratio * (1 + overlaps))

    def forward(self, x_TD: Tensor, past: Past) -> Tensor:
        both = torch.cat([self.kv_proj(x_TD), self.gate_proj(x_TD)], dim=-1)
        members, exists_NW = past.members(self.kept_tokens, both, self.ratio)
        (kv_NWS, gates_NWS), bias_WS = members.chunk(2, dim=-1), self.position_bias.float()
        if self.overlaps:
            kv_NWS, gates_NWS, bias_WS = map(self._halves, (kv_NWS, gates_NWS, bias_WS.repeat(2, 1)))
        entries_NS = pooled(kv_NWS, (gates_NWS + bias_WS).masked_fill(~exists_NW[..., None], -torch.inf))
        return rotate_end(self.kv_norm(entries_NS)[:, None], *past.rope(self.rotary, self.ratio))[:, 0]

    def _halves(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first[..., : self.ratio, :], second[..., self.ratio :, :]], dim=-2)


class CompressedIndexer(Indexer):
    def __init__(self, model: ModelSpec, attention: CompressedSpec, spec: IndexerSpec) -> None:
        super().__init__(spec, attention.rotary)
        self.wq_b = auxiliary(attention.query_rank, spec.heads * spec.head_size)
        self.weights_proj = auxiliary(model.hidden_size, spec.heads)
        self.compressor = Compressor(model, attention.rotary, spec.head_size, spec.ratio, overlaps=True)

    def project(self, x_TD: Tensor, latent_TC: Tensor | None, past: Past) -> tuple[Tensor, Tensor, Tensor]:
        q_THS = rotate_end(self.wq_b(latent_TC).unflatten(1, (self.spec.heads, -1)), *past.rope(self.rotary))
        return q_THS, self.weights_proj(x_TD).float(), self.compressor(x_TD, past)


class _BlockDiagonal(Linear):
    """Each group of outputs reads its own group of inputs, whose size is `inputs`."""

    def forward(self, x_TI: Tensor, lora_hidden_TA: Tensor | None = None) -> Tensor:
        parts = x_TI.split(self.inputs, dim=-1)
        weights = self.weight.chunk(len(parts))
        y_TO = torch.cat([FORMATS[self.storage].linear(*each) for each in zip(parts, weights, strict=True)], dim=-1)
        if self.lora is None:
            return y_TO
        return y_TO + torch.cat([self.lora(x).chunk(len(parts), dim=-1)[n] for n, x in enumerate(parts)], dim=-1)
