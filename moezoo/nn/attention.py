"""Softmax attention: what its kinds share, grouped-query attention, and rotary position embeddings.

T tokens, U those with any earlier ones, D hidden size, H query heads, G key-value heads, S head size,
V value size, P rotated pairs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.kernels import attention
from moezoo.kernels.attention import Attend, cache_places, decode_step, empty_kv_cache, prefill
from moezoo.kernels.compile import ATTENTION
from moezoo.nn import backends
from moezoo.nn.batch import Cache, CacheShape, Context, Decoding, Sublayer
from moezoo.nn.linear import Linear, RMSNorm, project_all
from moezoo.nn.roles import Role
from moezoo.spec import GroupedQuerySpec, LatentSpec, ModelSpec, RotarySpec

FLEX, SDPA = "FlexAttention", "SDPA"


def alone(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors


class AttentionInputs(NamedTuple):
    rope: tuple[Tensor, ...]  # cosine and sine, or nothing
    attend: Attend  # over the micro-batch's documents, or over a cache
    cache: Cache | None = None
    with_earlier: Callable[..., tuple[Tensor, ...]] = alone  # in a tile, it adds the keys of the tiles before


class Attention(Sublayer):
    GROUP, PROFILE_LABEL = "attention", ATTENTION
    PARTS: ClassVar[tuple[str, ...]] = ("qkv", "output")
    spec: GroupedQuerySpec | LatentSpec
    o_proj: Linear

    def __init__(self, rotary: RotarySpec | None) -> None:
        super().__init__()
        self.rotary = rotary
        self.sinks: Tensor | None = None

    def prepare(self, context: Context) -> AttentionInputs:
        positions_T, rotary = context.positions_T, self.rotary
        rope = context.cached(rotary, partial(rotary_tables, rotary, positions_T)) if rotary else ()
        if context.decoding:
            return AttentionInputs(rope, self._over_cache(context, context.decoding), context.decoding.caches[self])
        attend = context.cached(self.spec, partial(self._over_documents, context))
        if context.tile is None:
            return AttentionInputs(rope, attend)
        return AttentionInputs(rope, attend, None, partial(context.tile.with_earlier, self, self.spec.window))

    def new_cache(self, shape: CacheShape) -> Cache:
        return Cache(tuple(self._slots(shape, heads) for heads in self.spec.shapes[1:]))

    def paths(self, context: Context) -> dict[str, str]:
        is_flex = context.may_compile and backends.pick_flex(
            context.device, context.dtype, self.spec.shapes, self.spec.scale, self.sinks is not None
        )
        return {"attention": FLEX if is_flex else SDPA}

    def _slots(self, shape: CacheShape, heads: tuple[int, int]) -> Tensor:
        tokens = min(shape.length, self.spec.window or shape.length)
        return empty_kv_cache(shape.rows, tokens, heads, shape.dtype, shape.device)

    def _over_cache(self, context: Context, decoding: Decoding) -> Attend:
        batch, kept = context.batch, decoding.caches[self].by_row
        keys, values = kept[0], kept[-1]  # a cache of one tensor serves as both
        if decoding.rows is not None:
            return prefill(keys, values, self.spec.window, decoding.rows, decoding.starts, batch.lengths)
        places = context.cached(keys.shape, partial(cache_places, batch.positions_T, decoding.max_position, keys))
        return decode_step(keys, values, places)

    def _over_documents(self, context: Context) -> Attend:
        batch, window = context.batch, self.spec.window
        tokens = None if context.tile is None else context.tile.tokens(window)
        sdpa = attention.without_flex(tokens or batch.tree, window)
        # One block of tokens gains nothing from a block mask, and would need kernels of its own.
        if len(context.positions_T) <= attention.FLEX_BLOCK or self.paths(context)["attention"] != FLEX:
            return sdpa
        if tokens is None:
            return attention.Flex(batch.positions_T, window, sdpa, batch.sharing.ends_T if batch.sharing else None)
        positions_U, ends_U = (torch.from_numpy(each).to(context.device, non_blocking=True) for each in tokens[:2])
        return attention.Flex(positions_U, window, sdpa, ends_U, tokens.earlier)


class GroupedQueryAttention(Attention):
    spec: GroupedQuerySpec

    def __init__(self, model: ModelSpec, spec: GroupedQuerySpec) -> None:
        super().__init__(spec.rotary or model.rotary)
        self.spec, self.eps, hidden = spec, model.norm_eps, model.hidden_size
        self.q_proj = Linear(hidden, (1 + spec.output_gate) * spec.heads * spec.head_size, spec.qkv_bias)
        self.k_proj = Linear(hidden, spec.kv_heads * spec.head_size, spec.qkv_bias)
        if not spec.keys_are_values:
            self.v_proj = Linear(hidden, spec.kv_heads * spec.head_size, spec.qkv_bias)
        self.o_proj = Linear(spec.heads * spec.head_size, hidden, spec.out_bias)
        if spec.qk_norm:
            heads = (1, 1) if spec.qk_norm == "head" else (spec.heads, spec.kv_heads)
            self.q_norm, self.k_norm = (RMSNorm(n * spec.head_size, self.eps, model.norm_offset) for n in heads)
        self.sinks = nn.Parameter(torch.empty(spec.heads)) if spec.sinks else None
        self.roles = {"sinks": Role.SCALAR}

    def forward(self, x_TD: Tensor, inputs: AttentionInputs | None = None) -> tuple[Tensor, None]:
        """Returns a pair, as in `transformers`, whose second part would be the attention's weights."""
        inputs = inputs or self.prepare(Context.of_one_document(x_TD))
        q_THS, k_TGS, v_TGS, *gate = self.qkv(x_TD, inputs.rope)
        k_UGS, v_UGS = inputs.with_earlier(k_TGS, v_TGS)
        return self.output(inputs.attend(q_THS, k_UGS, v_UGS, self.spec.scale, self.sinks), *gate), None

    def qkv(self, x_TD: Tensor, rope: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        spec, gates = self.spec, []
        projected = project_all(x_TD, self.q_proj, self.k_proj, *(() if spec.keys_are_values else (self.v_proj,)))
        q, k, v = projected[0], projected[1], projected[-1]
        if spec.output_gate:
            q, *gates = (x.flatten(1) for x in q.unflatten(-1, (spec.heads, 2, -1)).unbind(2))
        if spec.qk_norm == "all":
            q, k = self.q_norm(q), self.k_norm(k)
        if spec.clip is not None:
            q, k, v = (x.clamp(-spec.clip, spec.clip) for x in (q, k, v))
        q_THS, k_TGS, v_TGS = (x.unflatten(-1, (-1, spec.head_size)) for x in (q, k, v))
        if spec.qk_norm == "head":
            q_THS, k_TGS = self.q_norm(q_THS), self.k_norm(k_TGS)
        if spec.value_norm:
            v_TGS = F.rms_norm(v_TGS.float(), (spec.head_size,), eps=self.eps).to(v_TGS.dtype)
        if len(rope) > 0:
            q_THS, k_TGS = rotate(q_THS, *rope), rotate(k_TGS, *rope)
        return q_THS, k_TGS, v_TGS, *gates

    def output(self, heads_THS: Tensor, gate: Tensor | None = None) -> Tensor:
        return self.o_proj(heads_THS.flatten(1) if gate is None else heads_THS.flatten(1) * gate.sigmoid())


def rotate(x_THS: Tensor, cos_T1P: Tensor, sin_T1P: Tensor, *, adjacent: bool = False) -> Tensor:
    """Turns pairs (i, i + P), or adjacent ones, at the start of each head.

    The result is in halves either way, which no dot product notices.
    """
    size, rest = 2 * cos_T1P.shape[-1], []
    if size < x_THS.shape[-1]:
        x_THS, *rest = x_THS.split([size, x_THS.shape[-1] - size], dim=-1)
    first_THP, second_THP = (x_THS[..., 0::2], x_THS[..., 1::2]) if adjacent else x_THS.chunk(2, dim=-1)
    rotated = (first_THP * cos_T1P - second_THP * sin_T1P, second_THP * cos_T1P + first_THP * sin_T1P)
    return torch.cat([half.to(x_THS.dtype) for half in rotated] + rest, dim=-1)


def rotary_tables(spec: RotarySpec, positions_T: Tensor) -> tuple[Tensor, Tensor]:
    """Returns cosine and sine, [T, 1, P] in float32. They are no buffers, so no cast of the model can spoil them."""
    angles_T1P = positions_T[:, None, None] * frequencies(spec, positions_T.device)
    return angles_T1P.cos() * spec.amplitude, angles_T1P.sin() * spec.amplitude


def frequencies(spec: RotarySpec, device: torch.device) -> Tensor:
    index_P = torch.arange(spec.size // 2, dtype=torch.float32, device=device)
    base_P = 1.0 / spec.theta ** (2 * index_P / spec.size)
    if spec.turning is not None:
        base_P = base_P * (index_P < spec.turning)
    ramp = spec.ramp
    if ramp is None:
        return base_P / spec.factor
    if ramp.kind == "llama3":
        slowed_P = (ramp.fast - base_P * ramp.context / math.tau) / (ramp.fast - ramp.slow)
    else:
        first, last = (
            spec.size / 2 * math.log(ramp.context / (turns * math.tau), spec.theta) for turns in (ramp.fast, ramp.slow)
        )
        if ramp.whole_indices:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, spec.size - 1)
        slowed_P = (index_P - first) / (last - first or 0.001)
    return base_P.lerp(base_P / spec.factor, slowed_P.clamp(0, 1))
