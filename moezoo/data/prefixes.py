"""Finds the tokens that examples start with in common, and groups the examples so that few are computed twice."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, pairwise

from moezoo.data.examples import Examples

Group = tuple[int, list[int]]  # the tokens to compute, and the examples


def tree_order(examples: Examples) -> list[int]:
    """Returns an order in which examples with a common start are neighbours."""
    return sorted(range(len(examples)), key=list(_rows(examples)).__getitem__)


def shared_lengths(examples: Examples) -> list[int]:
    """Counts, for each example, the tokens at its start that it has in common with the one before it."""
    shared, bits = [], 8 * examples.store.itemsize
    for one, other in pairwise(chain([b""], _rows(examples))):
        size = min(len(one), len(other))
        difference = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
        shared.append((8 * size - difference.bit_length()) // bits)
    return shared


def worth_sharing(shared: Sequence[int], padding: int) -> list[int]:
    """Gives up each fork whose branches could add more `padding` than it saves tokens. Its first branch saves none."""
    forks = (list(fork) for _, fork in groupby(shared))
    return [depth if len(fork) * depth > (len(fork) + 1) * padding else 0 for fork in forks for depth in fork]


def least_savings(shared: Sequence[int], padding: int) -> list[int]:
    """Returns what each example saves beyond its padding, if its fork has only one other branch in the micro-batch."""
    return [max(0, depth - 2 * padding) for depth in shared]


def grouped(lengths: Sequence[int], shared: Sequence[int], limit: int, ranks: int) -> list[list[int]]:
    """Divides examples in tree order into groups that compute at most `limit` tokens, as many for each rank."""
    groups = _filled(lengths, shared, limit)
    number = len(groups) + -len(groups) % ranks
    if ranks > 1:  # they wait for each other, so the largest group should be as small as can be
        least = max(*lengths, (sum(lengths) - sum(shared)) // number)
        limits = [*range(least, limit, 1 + least // 50), limit]
        fits = bisect_left(limits, True, key=lambda each: len(_filled(lengths, shared, each)) <= number)
        groups = _filled(lengths, shared, limits[fits])
    return [sorted(members) for _, members in sorted(groups, reverse=True)] + [[]] * (number - len(groups))


def _rows(examples: Examples) -> Iterator[bytes]:
    for start, length in zip(examples.starts_N.tolist(), examples.lengths_N.tolist(), strict=True):
        yield examples.store[start : start + length].tobytes()


def _filled(lengths: Sequence[int], shared: Sequence[int], limit: int) -> list[Group]:
    """Merges groups from the leaves to the root, so that the examples which share most come together first."""
    forks: list[tuple[int, list[Group]]] = []  # above the current example: each one's depth, and the groups below it
    for index, (length, depth) in enumerate(zip(lengths, [*shared[1:], -1], strict=True)):
        groups = [(length, [index])]
        while forks and forks[-1][0] > depth:
            deeper, earlier = forks.pop()
            groups = _merged(earlier + groups, deeper, limit)
        if forks and forks[-1][0] == depth:
            forks[-1][1].extend(groups)
        else:
            forks.append((depth, groups))
    return forks[0][1]


def _merged(groups: list[Group], common: int, limit: int) -> list[Group]:
    """Joins groups that start with `common` tokens: the largest first, each to the fullest that has room for it."""
    merged: list[Group] = []
    for tokens, members in sorted(groups, reverse=True):
        if fitting := bisect_left(merged, (limit - tokens + common + 1, [])):
            more, others = merged.pop(fitting - 1)
            others += members
            insort(merged, (tokens + more - common, others))
        else:
            insort(merged, (tokens, members))
    return merged
