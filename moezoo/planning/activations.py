"""The bytes that a token leaves for backward in one layer, and those that the layer needs for a moment."""

from typing import NamedTuple

from moezoo.planning.work import Settings, Work
from moezoo.spec import LatentSpec, LayerSpec, MlpSpec, MoeSpec


class Kept(NamedTuple):
    always: float  # whatever is recomputed
    attention: float
    feed_forward: float
    passing: float

    def under(self, recompute: str) -> float:
        return self.always + self.attention * (recompute != "full") + self.feed_forward * (recompute == "none")

    @property
    def at_most(self) -> float:
        return self.under("none") + self.passing


def kept_by(layer: LayerSpec, work: Work, settings: Settings, is_gpu: bool) -> Kept:
    size, hidden, mlp = work.compute_bytes, work.spec.hidden_size, layer.feed_forward
    dropout = bool(work.recipe.lora and work.recipe.lora.dropout) * (size + 1)
    queries, keys, values = (heads * head_size for heads, head_size in layer.attention.shapes)
    heads = layer.attention.heads * layer.attention.shapes[2][1]
    if isinstance(layer.attention, LatentSpec):  # its values are padded to the size of its keys
        values, heads = keys + 3 * layer.attention.kv_rank, (heads + queries) // 2
    attention = size * (2 * hidden + queries + keys + values + 2 * heads) + dropout * (3 * hidden + heads)
    if not work.compiled:  # each norm keeps two float32 tensors, and the first one's output is kept too
        attention += (size + 16 - 2 * size * (size == 4)) * hidden

    def dense(spec: MlpSpec | None) -> float:
        return size * spec.width * (2 if work.compiled else 4) + dropout * (2 * hidden + spec.width) if spec else 0

    if not isinstance(mlp, MoeSpec):
        return Kept(size * hidden, attention, dense(mlp), size * (3 * mlp.width + 2 * hidden))
    top_k, travels = mlp.router.top_k, settings.sharding.expert_degree > 1
    row = size * (2 * mlp.width + 2 * work.expert_rank + hidden * travels) + 32 + bool(dropout) * (hidden + mlp.width)
    feed_forward = top_k * row + dense(mlp.shared) + size * hidden * mlp.shared_gate
    # A CPU takes one expert at a time, and holds only the results for all rows.
    passing = size * top_k * ((3 * hidden + 7 * mlp.width if is_gpu else hidden) + 2 * hidden * travels)
    always = size * hidden + 12 * mlp.router.experts + 16 * top_k  # the balance loss holds every layer's scores
    return Kept(always, attention, feed_forward, max(passing, 1.5 * dense(mlp.shared)))
