"""Times each rank's GEMMs, and the links between ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from moezoo.ops.gemm import native_dtype
from moezoo.parallel import links
from moezoo.parallel.links import Node, clock
from moezoo.parallel.world import World

GEMM_SECONDS = 1.5


class Link(NamedTuple):
    """The bytes a second that one rank sends, among the ranks of one node or across several."""

    nodes: tuple[Node, ...]
    all_gather: float
    all_to_all: float


class Network(NamedTuple):
    within: list[Link]  # of each node with several ranks
    across: Link | None  # of all the nodes
    pairs: list[Link]  # each node with the next, if there are three or more


def timed_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Returns `dtype`, or float32 where the device would emulate it."""
    return dtype if dtype == native_dtype(device) else torch.float32


def gemm_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the FLOP/s of the fastest of many GEMMs, as noise can slow one and never speeds it up."""
    # On a CPU, short enough that some fit between two of the scheduler's interruptions.
    side = 8192 if device.type == "cuda" else 512 * round(torch.get_num_threads() ** (1 / 3))
    left, right, out = torch.randn(3, side, side, device=device, dtype=timed_dtype(dtype, device))
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds[1:]) < GEMM_SECONDS:  # the first loads the library
        started = clock(device)
        torch.mm(left, right, out=out)
        seconds.append(clock(device) - started)
    return 2 * side**3 / min(seconds)


def measure_network(world: World, nodes: Sequence[Node]) -> Network:
    within = _measure(world, [(node,) for node in nodes if len(node.ranks) > 1])
    across = _measure(world, [tuple(nodes)])[0] if len(nodes) > 1 else None
    return Network(within, across, [link for pairs in pairings(nodes) for link in _measure(world, pairs)])


def pairings(nodes: Sequence[Node]) -> list[list[tuple[Node, ...]]]:
    """Pairs each node with its two neighbours in a ring, in turns that have no node twice."""
    if len(nodes) < 3:
        return []
    ring: list[tuple[Node, ...]] = list(zip(nodes, [*nodes[1:], nodes[0]], strict=True))
    even = len(ring) // 2 * 2
    return [turn for turn in (ring[0:even:2], ring[1:even:2], ring[even:]) if turn]


def _measure(world: World, sets: Sequence[tuple[Node, ...]]) -> list[Link]:
    """Times the link of every set of nodes, all at the same time."""
    groups = {nodes: links.groups_across(nodes) or links.groups_within(nodes) for nodes in sets}
    every = [group for each in groups.values() for group in each]
    speeds = [links.bandwidths(world, every, collective) for collective in (links.all_gather, links.all_to_all)]
    return [Link(nodes, *(min(speed[group] for group in groups[nodes]) for speed in speeds)) for nodes in sets]
