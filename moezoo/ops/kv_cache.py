"""The keys and values that decoding keeps.  T tokens, H query heads, G key-value heads, S head size, V value size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moezoo.ops.attention import Attend, sdpa


class KeyValueCache:
    """Holds one layer's keys and values for each document that is being decoded."""

    def __init__(self, window: int | None, *, keys_are_values: bool = False) -> None:
        self.window, self.keys_are_values = window, keys_are_values
        self.past: dict[int, tuple[Tensor, Tensor]] = {}

    def extend(self, documents: Sequence[int], lengths: Sequence[int]) -> Attend:
        """Returns attention for a row that holds this many new tokens of each of these documents."""

        def attend(q_THS: Tensor, k_TGS: Tensor, v_TGV: Tensor, scale: float, sinks_H: Tensor | None = None) -> Tensor:
            outputs = []
            parts = (x.split(list(lengths)) for x in (q_THS, k_TGS, v_TGV))
            for document, q, k, v in zip(documents, *parts, strict=True):
                if document in self.past:
                    k = torch.cat([self.past[document][0], k])
                    v = k if self.keys_are_values else torch.cat([self.past[document][1], v])
                self.past[document] = k, v
                outputs.append(sdpa(q, k, v, scale, self.window, sinks_H))
            return torch.cat(outputs)

        return attend
