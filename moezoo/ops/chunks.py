"""Cuts a packed row into the chunks of a recurrent mixer, on the host.

A chunk starts from one state and leaves one. Documents follow each other inside it, but a branch starts a new chunk,
from the state that its parent left.

T tokens, N chunks, C tokens in a chunk, U those with the ones before them that a convolution sees.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moezoo.ops.tree import ROOT, Tree
from moezoo.spec import chunk_size


class Run(NamedTuple):
    """Consecutive chunks whose parents are consecutive too, so that one product carries all their states on."""

    start: int
    parent: int
    length: int


class Chunks(NamedTuple):
    tokens_NU: Tensor  # where there is no such token, any other
    positions_NC: Tensor  # padding continues the chunk's last document
    places_T: Tensor  # among the N * C
    parents: list[int]  # the chunk whose state each one starts from, or ROOT
    parents_N: Tensor
    runs: list[Run] | None  # None if the chunks are taken one at a time, in the order of their tokens


def takes_all_at_once(device: torch.device) -> bool:
    return device.type != "cpu"


def cut(tree: Tree, taps: int, device: torch.device) -> Chunks:
    at_once = takes_all_at_once(device)
    size, ends = chunk_size(at_once), np.cumsum(tree.spans)
    before_T, positions_T, cuts = np.arange(ends[-1]) - 1, tree.positions(), [0]
    for start, parent in zip(ends - tree.spans, tree.parents, strict=True):
        if parent != ROOT:
            before_T[start] = ends[parent] - 1
            cuts.append(start)
    starts_N = np.concatenate([np.arange(start, end, size) for start, end in pairwise([*cuts, ends[-1]])])
    counts_N = np.diff(starts_N, append=ends[-1])
    chunk_T = np.arange(len(starts_N)).repeat(counts_N)
    parents_N = np.where(positions_T[starts_N] > 0, chunk_T[before_T[starts_N]], ROOT)

    offsets_NC = np.minimum(np.arange(size), counts_N[:, None] - 1)
    tokens_NU = starts_N[:, None] + offsets_NC
    positions_NC = positions_T[tokens_NU] + np.arange(size) - offsets_NC
    for _ in range(taps - 1):
        tokens_NU = np.hstack([before_T[tokens_NU[:, :1]].clip(min=0), tokens_NU])

    order_N, runs = np.arange(len(starts_N)), None
    if at_once:  # the state that a chunk leaves owes nothing to its parent's if a document starts inside it
        order_N, runs = _in_runs(np.where(positions_NC[:, -1] >= size, parents_N, ROOT).tolist())
    rank_N = order_N.argsort()
    places_T = rank_N[chunk_T] * size + np.arange(ends[-1]) - starts_N[chunk_T]
    parents_N = np.where(parents_N == ROOT, ROOT, rank_N[parents_N])[order_N]

    def sent(x: np.ndarray) -> Tensor:
        return torch.from_numpy(x).to(device, non_blocking=True)

    tokens, positions = sent(tokens_NU[order_N]), sent(positions_NC[order_N])
    return Chunks(tokens, positions, sent(places_T), parents_N.tolist(), sent(parents_N), runs)


def _in_runs(parents: list[int]) -> tuple[np.ndarray, list[Run]]:
    """Orders chunks by depth, and then the longest documents first, so that each depth of them is a single run."""
    depths, heights = [0] * len(parents), [0] * len(parents)
    children = [(child, parent) for child, parent in enumerate(parents) if parent != ROOT]
    for child, parent in children:
        depths[child] = depths[parent] + 1
    for child, parent in reversed(children):
        heights[parent] = max(heights[parent], heights[child] + 1)
    order_N = np.lexsort((np.negative(heights), np.array(depths)))
    ranks = order_N.argsort().tolist()
    runs: list[Run] = []
    for start, parent in sorted((ranks[child], ranks[parent]) for child, parent in children):
        if runs and parent == runs[-1].parent + runs[-1].length and parent < runs[-1].start:
            runs[-1] = runs[-1]._replace(length=runs[-1].length + 1)
        else:
            runs.append(Run(start, parent, 1))
    return order_N, runs
