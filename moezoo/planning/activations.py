"""The bytes that a token leaves for backward in one layer, and those that the layer needs for a moment."""

from typing import NamedTuple

from moezoo.planning.work import Settings, Work
from moezoo.spec import GroupedQuerySpec, LatentSpec, LayerSpec, MlpSpec

_FLOAT, _INDEX = 4, 8  # bytes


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
    attention = _attention(layer.attention, work, is_flex=is_gpu and work.compiled)
    if isinstance(mlp, MlpSpec):
        return Kept(size * hidden, attention, _dense(mlp, work), size * (3 * mlp.width + 2 * hidden))
    travelling = size * hidden if settings.sharding.expert_degree > 1 else 0
    row = size * (2 * mlp.width + 2 * work.expert_rank) + travelling + 4 * _INDEX
    row += hidden + mlp.width if _dropped(work) else 0  # only the masks
    shared = (_dense(mlp.shared, work) if mlp.shared else 0) + (size * hidden if mlp.shared_gate else 0)
    # A GPU's backward pass has all rows' inputs, outputs and gradients at once. A CPU takes an expert at a time.
    passing = size * (3 * hidden + 7 * mlp.width if is_gpu else hidden) + 2 * travelling
    routing = 3 * _FLOAT * mlp.router.experts + 2 * _INDEX * mlp.router.top_k  # which the balance loss holds on to
    top_k = mlp.router.top_k
    return Kept(size * hidden + routing, attention, top_k * row + shared, max(top_k * passing, 1.5 * shared))


def _attention(spec: GroupedQuerySpec | LatentSpec, work: Work, *, is_flex: bool) -> float:
    size, hidden = work.compute_bytes, work.spec.hidden_size
    queries, keys, values = (heads * head_size for heads, head_size in spec.shapes)
    output, latent = spec.heads * spec.shapes[2][1], 3 * spec.kv_rank if isinstance(spec, LatentSpec) else 0
    # SDPA pads values to the size of the keys, and keeps each document's output beside the joined one.
    kept = size * (2 * hidden + queries + keys + latent + output + (values if is_flex else keys + queries))
    if not work.compiled:  # the first norm's output too, and for each norm its normalised input and any widened one
        kept += hidden * (size + 2 * _FLOAT * (1 if size == _FLOAT else 2))
    return kept + _dropped(work) * (3 * hidden + output)


def _dense(spec: MlpSpec, work: Work) -> float:
    """Gate and up. Uncompiled, also the activation and the product."""
    inputs = 2 * work.spec.hidden_size + spec.width
    return work.compute_bytes * spec.width * (2 if work.compiled else 4) + _dropped(work) * inputs


def _dropped(work: Work) -> int:
    """The bytes that LoRA's dropout keeps for an input: the result, and the mask."""
    return work.compute_bytes + 1 if work.recipe.lora and work.recipe.lora.dropout else 0
