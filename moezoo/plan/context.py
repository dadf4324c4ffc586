"""The context degrees that a run allows, and the memory and the traffic that one adds to each token of a part."""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from moezoo.data.batching import LENGTH_MULTIPLE
from moezoo.distributed.context import divides_heads, head_shares
from moezoo.distributed.fsdp import layout_refusal
from moezoo.nn.attention import Attention
from moezoo.nn.batch import Sublayer
from moezoo.nn.recurrent import Recurrent
from moezoo.plan.layers import Carried, layer_carry
from moezoo.recipe import Recipe

_SAVED = 0.25  # of what a layer holds for each fetched row while it computes. The rest is copies and gradients


class Mixer(NamedTuple):
    """Describes how a layer looks beyond its own token. Sizes are the bytes of one token."""

    carried: Carried  # if it fetches earlier rows, as a tile does
    groups: int = 0  # of heads that share their keys, if ranks can divide them
    repeats: int = 0  # the heads in each
    by_head: int = 0  # attention's queries, or a scan's values
    by_group: int = 0  # the other inputs
    outputs: int = 0
    is_recurrent: bool = False


class Added(NamedTuple):
    """Bytes for each token of a part, on the rank that has the most."""

    saved: float  # for backward
    working: float
    sent: float  # in a forward pass


def mixer_of(layer: Sublayer, itemsize: int) -> Mixer:
    carried = layer_carry(layer, itemsize)
    if isinstance(layer, Recurrent):
        values, keys = itemsize * layer.values, itemsize * layer.keys
        return Mixer(carried, *layer.state_shape[:2], values, 2 * keys, values, is_recurrent=True)
    if not (isinstance(layer, Attention) and divides_heads(layer, 1)):
        return Mixer(carried)
    (heads, size), (groups, _), (_, value_size) = ((count, itemsize * size) for count, size in layer.spec.shapes)
    return Mixer(carried, groups, heads // groups, heads * size, groups * (size + value_size), heads * value_size)


@cache
def added(mixer: Mixer, degree: int) -> Added:
    carried, groups, repeats, by_head, by_group, outputs, _ = mixer
    if degree == 1:
        return Added(0, 0, 0)
    if degree > groups * repeats:
        return Added(_SAVED * degree * carried.seen, (1 - _SAVED) * degree * carried.seen, degree * carried.kept)
    shares = [[each.stop - each.start for each in share] for share in head_shares(groups, repeats, degree)]
    sent = degree * ((by_head + outputs) * max(map(math.prod, shares)) / repeats + by_group * max(shares)[0]) / groups
    # Outputs are saved both by head and by token. The exchange's buffers are gone before the layers' own working space.
    return Added(sent - by_head - by_group, 0, sent)


def allowed_degrees(recipe: Recipe, mixers: Iterable[Mixer], ranks: int) -> list[int]:
    """Lists the degrees in rising order, or only the recipe's own."""
    limits = {f"no more than {LENGTH_MULTIPLE} ranks can divide a micro-batch": LENGTH_MULTIPLE}  # the shortest row
    for heads in (each.groups * each.repeats for each in mixers if each.is_recurrent):
        limits[f"each rank needs one of a recurrent layer's {heads} heads"] = heads
    if (tokens := recipe.train.micro_batch_tokens) != "auto":
        limits[f"train.micro_batch_tokens is only {tokens}"] = tokens
    reason, most = min(limits.items(), key=lambda limit: limit[1])
    working = [degree for degree in range(1, most + 1) if ranks % degree == 0]
    if (degree := recipe.parallel.context_degree) == "auto":
        return working
    if degree not in working:
        reason = f"it must divide the number of ranks, {ranks}" if ranks % degree else reason
        raise layout_refusal("context_degree", degree, reason, working)
    return [degree]
