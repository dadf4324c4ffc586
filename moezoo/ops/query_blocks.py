"""Cuts a row into blocks of queries, and lists the keys that each block needs.  Q queries, U keys.

Those are the ancestors of its first token, and its own tokens. So a window, or a prefix that many short branches share,
costs no more than the keys that are seen.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moezoo.ops.tree import Tree

_MULTIPLE = 32  # of the number of keys, as oneDNN generates a kernel for each shape
_GPU_SIZE = 512


class QueryBlock(NamedTuple):
    rows: slice
    keys_U: Tensor  # places in the row. Some are repeated as padding
    stops_U: Tensor  # the place of the first query that is not below a key
    depths_U: Tensor
    window: int | None

    def visible(self) -> Tensor:
        """Returns which keys each query sees, [Q, U]."""
        queries_Q1 = torch.arange(self.rows.start, self.rows.stop, device=self.keys_U.device)[:, None]
        visible_QU = (self.keys_U <= queries_Q1) & (queries_Q1 < self.stops_U)
        if self.window is not None:
            visible_QU &= self.depths_U[-len(queries_Q1) :, None] - self.window < self.depths_U
        return visible_QU


def query_blocks(tree: Tree, window: int | None, device: torch.device) -> Iterator[QueryBlock]:
    depths_T, ends_T = tree.positions(), tree.ends()
    size = _size(depths_T.clip(max=window or len(ends_T)).mean()) if device.type == "cpu" else _GPU_SIZE
    for start in range(0, len(ends_T), size):
        stop = min(start + size, len(ends_T))
        keys_U = np.flatnonzero(ends_T[:stop] > start)
        if window is not None:
            # Of the queries below a key, the shallowest is the last to lose sight of it.
            shallowest_Q = np.minimum.accumulate(depths_T[start:stop])
            keys_U = keys_U[shallowest_Q[ends_T[keys_U].clip(max=stop) - start - 1] - depths_T[keys_U] < window]
        listed_3U = np.pad([keys_U, ends_T[keys_U], depths_T[keys_U]], ((0, 0), (-len(keys_U) % _MULTIPLE, 0)))
        keys, stops, depths = torch.from_numpy(listed_3U).to(device, non_blocking=True)
        yield QueryBlock(slice(start, stop), keys, stops, depths, window)


def _size(keys_seen: float) -> int:
    """Half of a block's own keys are hidden from a query, so larger blocks pay only where many more are seen."""
    return 96 if keys_seen < 256 else 128 if keys_seen < 512 else 256
