"""Makes this process the first of several ranks. The others do not exist, so a collective only counts its bytes."""

from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

# For each collective: which argument is the whole tensor, and how often a ring sends all but a rank's own part of it.
_COLLECTIVES = {"all_gather_single": (0, 1), "reduce_scatter_single": (1, 1), "all_to_all_single": (1, 1)}
_COLLECTIVES |= {"all_reduce": (0, 2)}


class Links:
    def __init__(self, ranks: int) -> None:
        self.collectives, self.sent_bytes = 0, 0.0
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        patch("moezoo.distributed.sync._alone", lambda: True).start()
        for name, (whole, times) in _COLLECTIVES.items():
            patch.object(dist, name, partial(self._count, whole, times)).start()

    def _count(self, whole: int, times: int, *arguments: Any, **keywords: Any) -> Any:
        given = [*arguments, *keywords.values()]
        size = dist.get_world_size(next((each for each in given if isinstance(each, dist.ProcessGroup)), None))
        self.collectives += 1
        self.sent_bytes += times * [each for each in given if isinstance(each, Tensor)][whole].nbytes * (1 - 1 / size)
        return SimpleNamespace(wait=lambda: None) if any(each is True for each in given) else None  # for async_op
