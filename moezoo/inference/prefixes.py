"""Finds the tokens that several prompts start with."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

from torch import Tensor

LEAST_SHARED = 16  # tokens. Each level of sharing is one more pass over the weights, which fewer would not pay for
_MOST_SPREAD = 4  # prompts from the first that has a part to the last, for each that has it


@dataclass(eq=False)
class Part:
    """A run of tokens that some prompts have in common, as they have everything before it."""

    start: int
    ids: Sequence[int]
    waiting: int  # the prompts that have it and are not yet in a row
    kept: list[Tensor] | None = None  # for those, a copy of a row as it was after this part


def split_shared(prompts: Sequence[list[int]]) -> list[list[Part]]:
    """Cuts each prompt into parts, which are the same objects wherever prompts share them."""
    paths: list[list[Part]] = [[] for _ in prompts]
    pending = [(0, list(range(len(prompts))))]
    while pending:
        start, members = pending.pop()
        groups = defaultdict(list)
        for member in members:
            if ahead := tuple(prompts[member][start : start + LEAST_SHARED]):
                groups[ahead].append(member)
        for group in groups.values():
            part = Part(start, commonprefix([prompts[member][start:] for member in group]), len(group))  # noqa: RUF071
            for member in group:
                paths[member].append(part)
            pending.append((start + len(part.ids), group))
    return paths


def split_in_order(prompts: Sequence[list[int]]) -> list[list[Part]]:
    """Shares only the parts of prompts that are near each other, as a part takes a row's memory while any waits."""
    paths, spans = split_shared(prompts), dict[Part, range]()
    for number, path in enumerate(paths):
        for part in path:
            spans[part] = range(spans[part].start if part in spans else number, number + 1)
    for prompt, path in zip(prompts, paths, strict=True):
        for level, part in enumerate(path):
            if len(spans[part]) > _MOST_SPREAD * part.waiting:
                path[level:] = [Part(part.start, prompt[part.start :], 1)]
    return paths
