"""How fast the ranks can send to each other, within a node and across nodes."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moezoo.distributed.sync import barrier, exchange
from moezoo.distributed.world import World, own_process_group

Ranks = tuple[int, ...]
Collective = Callable[[Tensor, Tensor, dist.ProcessGroup], None]  # (received, sent, group), of one size

MIN_ROUNDS, MAX_ROUNDS = 3, 10  # NCCL connects anew for some sizes, so one slow call proves nothing
MIN_BYTES, MAX_BYTES = 2**18, {"cpu": 2**22, "cuda": 2**28}  # of the buffer, which grows from round to round
GROWTH = 4
CALL_SECONDS = 0.02  # a buffer stops growing once a call takes this long
TOTAL_SECONDS = 1.0  # after calls that add up to this, only `MIN_ROUNDS` are made


class Links(NamedTuple):
    """The bytes a second that one rank sends in an all-gather, as a ring counts them. None if there is no such link."""

    within: float | None
    across: float | None  # while the other ranks of its node do the same


class Node(NamedTuple):
    host: str
    ranks: Ranks


def measure_links(world: World) -> Links:
    """Measures the slowest links within a node and across nodes. Every rank calls, and all get the same figures."""
    if world.size == 1:
        return Links(None, None)
    nodes = find_nodes()
    within, across = (bandwidths(world, groups, all_gather) for groups in (groups_within(nodes), groups_across(nodes)))
    return Links(min(within.values(), default=None), min(across.values(), default=None))


def find_nodes() -> list[Node]:
    places = exchange((socket.gethostname(), os.environ.get("GROUP_RANK")))
    return [
        Node(place[0], tuple(rank for rank, other in enumerate(places) if other == place))
        for place in dict.fromkeys(places)
    ]


def groups_within(nodes: Sequence[Node]) -> list[Ranks]:
    return [node.ranks for node in nodes if len(node.ranks) > 1]


def groups_across(nodes: Sequence[Node]) -> list[Ranks]:
    """Groups the first rank of each node, then the second of each, and so on."""
    rows = zip_longest(*(node.ranks for node in nodes))
    groups = (tuple(rank for rank in row if rank is not None) for row in rows)
    return [group for group in groups if len(group) > 1]


def all_gather(received: Tensor, sent: Tensor, group: dist.ProcessGroup) -> None:
    # The name that torch 2.13 gives it is not in 2.11.
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    gather(received, sent[: len(sent) // group.size()], group=group)


def all_to_all(received: Tensor, sent: Tensor, group: dist.ProcessGroup) -> None:
    dist.all_to_all_single(received, sent, group=group)


def bandwidths(world: World, groups: Sequence[Ranks], collective: Collective) -> dict[Ranks, float]:
    """Measures the bytes a second that a rank of each group sends. Every rank calls, and is in one group at most.

    The groups run at once, as they do in training, where they share a node's network cards.
    """
    if not groups:
        return {}
    sizes, best, spent = dict.fromkeys(groups, MIN_BYTES), dict.fromkeys(groups, 0.0), 0.0
    mine = next((ranks for ranks in groups if world.rank in ranks), ())
    barrier()
    with _temporary_group(groups) as group:
        for number in range(1, MAX_ROUNDS + 1):
            own = _seconds(collective, group, sizes[mine] // len(mine), world.device) if group else 0.0
            # Every rank learns every time, so all choose the same sizes and stop together.
            times = torch.tensor([own * (ranks == mine) for ranks in groups], device=world.device)
            dist.all_reduce(times, dist.ReduceOp.MAX)
            for ranks, seconds in zip(groups, times.tolist(), strict=True):
                best[ranks] = max(best[ranks], sizes[ranks] // len(ranks) * (len(ranks) - 1) / seconds)
                if seconds < CALL_SECONDS:
                    sizes[ranks] = min(sizes[ranks] * GROWTH, MAX_BYTES[world.device.type])
            spent += times.max().item()
            if spent > TOTAL_SECONDS and number >= MIN_ROUNDS:
                break
    if world.device.type == "cuda":
        torch.cuda.empty_cache()
    return best


def clock(device: torch.device) -> float:
    """Waits for the device to finish its work, and returns the time."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _seconds(collective: Collective, group: dist.ProcessGroup, share: int, device: torch.device) -> float:
    """Times one call of the collective, with `share` bytes for each rank."""
    words = share // 512 * 128  # NCCL is slower on parts that are not aligned
    received, sent = torch.zeros(2, words * group.size(), dtype=torch.float32, device=device)
    collective(received[: group.size()], sent[: group.size()], group)  # connects the ranks, and lines them up
    started = clock(device)
    collective(received, sent, group)
    return clock(device) - started


@contextmanager
def _temporary_group(groups: Sequence[Ranks]) -> Iterator[dist.ProcessGroup | None]:
    yield (group := own_process_group(groups))
    if group not in (None, dist.group.WORLD):  # not after an error, when it would wait for ranks still in a collective
        dist.destroy_process_group(group)
