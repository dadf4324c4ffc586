"""What all kinds of softmax attention share. Each kind's `begin` returns queries, keys and values, and then
anything else that its `forward` takes.

T tokens, H query heads, V value size, N documents.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moezoo.nn import paths
from moezoo.nn.linear import Linear
from moezoo.nn.sublayer import Cache, Call, Conditions, Context, Decoding, Memory, Room, Sublayer
from moezoo.ops import attention, kv_cache, rotary
from moezoo.ops.attention import Attend
from moezoo.ops.marks import ATTENTION
from moezoo.spec import GroupedQuerySpec, LatentSpec, RotarySpec

FLEX, SDPA = "FlexAttention", "SDPA"


class Attention(Sublayer):
    GROUP, PROFILE_LABEL = "attention", ATTENTION
    spec: GroupedQuerySpec | LatentSpec
    o_proj: Linear

    def __init__(self, rotary: RotarySpec | None) -> None:
        super().__init__()
        self.rotary = rotary
        self.sinks: Tensor | None = None

    def prepare(self, context: Context) -> Call:
        attend = self.attend(context)
        return Call(
            self.tables(context), lambda q, k, v, *rest: ((attend(q, k, v, self.spec.scale, self.sinks), *rest), None)
        )

    def forward(self, heads_THV: Tensor) -> Tensor:
        return self.o_proj(heads_THV.flatten(1))

    def new_cache(self, room: Room) -> Cache:
        return Cache(tuple(self._slots(room, heads) for heads in self.spec.shapes[1:]))

    def paths(self, context: Context) -> dict[str, str]:
        is_flex = context.may_compile and paths.pick_flex(
            context.device, context.dtype, self.spec.shapes, self.spec.scale, self.sinks is not None
        )
        return {"attention": FLEX if is_flex else SDPA}

    def tables(self, context: Context) -> tuple[Tensor, ...]:
        if self.rotary is None:
            return ()
        return context.shared(self.rotary, partial(rotary.tables, self.rotary, context.batch.positions_T))

    def attend(self, context: Context) -> Attend:
        if context.decoding:
            return self._over_cache(context, context.decoding)
        return context.shared(self.spec, partial(self._over_documents, context))

    def _slots(self, room: Room, heads: tuple[int, int]) -> Tensor:
        tokens = min(room.length, self.spec.window or room.length)
        return kv_cache.empty(room.rows, tokens, heads, room.dtype, room.device)

    def _over_cache(self, context: Context, decoding: Decoding) -> Attend:
        batch, kept = context.batch, decoding.caches[self].by_row
        keys, values = kept[0], kept[-1]  # a cache of one tensor serves as both
        if decoding.rows is not None:
            return kv_cache.for_prompts(keys, values, self.spec.window, decoding.rows, decoding.starts, batch.lengths)
        places = context.shared(keys.shape, partial(kv_cache.places, batch.positions_T, decoding.reach, keys))
        return kv_cache.for_step(keys, values, places)

    def _over_documents(self, context: Context) -> Attend:
        batch, window = context.batch, self.spec.window
        sdpa = attention.without_flex(batch.tree, window)
        # One block of tokens gains nothing from a block mask, and would need kernels of its own.
        if len(batch.positions_T) > attention.FLEX_BLOCK and self.paths(context)["attention"] == FLEX:
            return attention.flex(
                batch.positions_T, window, sdpa, None if batch.sharing is None else batch.sharing.ends_T
            )
        return sdpa

    def memory(self, conditions: Conditions) -> Memory:
        queries, keys, values = (heads * size for heads, size in self.spec.shapes)
        if conditions.is_gpu and conditions.compiled and attention.suits_flex(self.spec.shapes):
            in_kernel = values + (self.sinks is not None) * self.o_proj.inputs
        elif not conditions.is_gpu and (conditions.itemsize < 4 or self.sinks is not None):
            in_kernel = values  # and the output, which is the input of o_proj
        else:  # SDPA pads values to the size of the keys, and keeps each document's output beside the joined one
            in_kernel = keys + queries
        saved = conditions.itemsize * (queries + keys + in_kernel + self.o_proj.inputs)
        return Memory(saved + sum(each.dropout_bytes(conditions.itemsize) for each in self._projections()))

    def mixing_flops(self, lengths_N: NDArray[np.int64]) -> int:
        (heads, size), _, (_, value_size) = self.spec.shapes
        seen_N = lengths_N.clip(max=self.spec.window) if self.spec.window else lengths_N
        pairs = int((seen_N * (seen_N + 1) // 2 + (lengths_N - seen_N) * seen_N).sum())
        return 6 * pairs * heads * (size + value_size)

    def _projections(self) -> list[Linear]:
        return [child for child in self.children() if isinstance(child, Linear)]
