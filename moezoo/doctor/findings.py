"""Times the ranks and their links, and names the slow ones. docs/diagnosis.md derives the thresholds."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import median_high, median_low
from typing import NamedTuple

import torch

from moezoo.distributed import links
from moezoo.distributed.links import Node, clock
from moezoo.distributed.world import World
from moezoo.kernels.gemm import native_dtype

GEMM_SECONDS = 1.5
SLOW_RANK = {"cuda": 0.7, "cpu": 0.4}  # of the others' speed; two healthy CPU ranks may share one core's units
SLOW_LINK = 1 / 3  # of the speed of the others like it
# For each weight of a micro-batch of 4,096 tokens, FSDP2 sends 8 bytes, and the device does 6 FLOPs a token at about
# half of its GEMM speed. On a link with fewer bytes than this for each FLOP, sending takes longer than computing.
BYTES_A_FLOP = 8 / (6 * 4096 * 2)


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


def rate(value: float, unit: str) -> str:
    power = sum(value >= 1000**each for each in range(1, 5))
    return f"{value / 1000**power:,.1f} {('', 'k', 'M', 'G', 'T')[power]}{unit}/s"


def named(node: Node) -> str:
    """Names a node by its host and its ranks, as two launchers may share a host."""
    first, last = node.ranks[0], node.ranks[-1]
    return f"{node.host} (rank {first})" if first == last else f"{node.host} (ranks {first} to {last})"


def slow_ranks(flops: dict[int, float], nodes: Sequence[Node], device_type: str) -> Iterator[str]:
    hosts = {rank: node.host for node in nodes for rank in node.ranks}
    causes = {
        "cuda": "another process, throttling by heat or power (nvidia-smi -q -d PERFORMANCE), or another kind of GPU",
        "cpu": "another process on its cores, fewer threads, or another kind of CPU",
    }
    for rank, usual in _laggards(flops, SLOW_RANK[device_type], median_low).items():
        yield (
            f"Rank {rank} on {hosts[rank]} is slow: {rate(flops[rank], 'FLOP')}, against {rate(usual, 'FLOP')} for the "
            f"others. Every step waits for it. Look for {causes[device_type]}. Failing that, run without it."
        )


def slow_links(network: Network, flops: float) -> Iterator[str]:
    """Names the links that are too slow for ranks whose GEMMs run at `flops`."""
    needed = flops * BYTES_A_FLOP
    if slow := [link for link in network.within if link.all_gather < needed]:
        worst = min(slow, key=lambda link: link.all_gather)
        others = f" and {len(slow) - 1} more" * (len(slow) > 1)
        yield (
            f"The link within {named(worst.nodes[0])}{others} is slow: {rate(worst.all_gather, 'B')}, where these "
            f"devices need {rate(needed, 'B')}. Between GPUs, that usually means PCIe and no NVLink "
            "(nvidia-smi topo -m). If the weights fit, keep them gathered: --set parallel.reshard=false"
        )
    if across := network.across:
        # A ring over all ranks leaves a node once, so it has what that node's ranks shared in the measurement.
        local = min(len(node.ranks) for node in across.nodes)
        if across.all_gather * local < needed:
            yield (
                f"The link across nodes is slow: {rate(across.all_gather * local, 'B')} a node, where these devices "
                f"need {rate(needed, 'B')}. {_settings_across(across.nodes)}"
            )
    for link, comparison in _odd_ones(network.within):
        yield f"The link within {named(link.nodes[0])} is slower than in other nodes: {comparison}. Check that node."
    yield from _odd_pairs(network.pairs)


def _settings_across(nodes: Sequence[Node]) -> str:
    if len(sizes := {len(node.ranks) for node in nodes}) > 1:
        return "Start as many ranks on each node, so that each can be a replica, or use --set parallel.reshard=false"
    return (
        f"If the model fits one node, send only gradients across, once a step: --set parallel.replicas={len(nodes)}, "
        f"with parallel.expert_degree at auto or a divisor of {sizes.pop()}, which keeps the experts within a node. "
        "If it does not fit, try --set parallel.reshard=false"
    )


def _odd_pairs(pairs: Sequence[Link]) -> Iterator[str]:
    """Names slow links between nodes. A node that is slow with both of its neighbours is named as the cause."""
    odd = list(_odd_ones(pairs))
    counts = Counter(node for link, _ in odd for node in link.nodes)
    comparisons = {tuple(node for node in link.nodes if counts[node] > 1) or link.nodes: text for link, text in odd}
    for nodes, comparison in comparisons.items():
        place = f"of {named(nodes[0])}" if len(nodes) == 1 else f"between {named(nodes[0])} and {named(nodes[1])}"
        yield f"The network link {place} is slower than the others: {comparison}. Check its cards and cables."


def _odd_ones(links: Sequence[Link]) -> Iterator[tuple[Link, str]]:
    # The high median, as one node in three slows two pairs in three.
    gathers = _laggards({index: link.all_gather for index, link in enumerate(links)}, SLOW_LINK, median_high)
    exchanges = _laggards({index: link.all_to_all for index, link in enumerate(links)}, SLOW_LINK, median_high)
    for index, link in enumerate(links):
        if index in gathers:
            yield link, f"{rate(link.all_gather, 'B')} in an all-gather, against {rate(gathers[index], 'B')}"
        elif index in exchanges:
            yield link, f"{rate(link.all_to_all, 'B')} in an all-to-all, against {rate(exchanges[index], 'B')}"


def _laggards(speeds: dict[int, float], share: float, median: Callable[[list[float]], float]) -> dict[int, float]:
    """Maps each key whose speed is under `share` of the others' median to that median."""
    usual = {key: median([speeds[other] for other in speeds if other != key] or [0.0]) for key in speeds}
    return {key: usual[key] for key, speed in speeds.items() if speed < share * usual[key]}
