"""What the recurrent mixers share: a causal convolution, and a state in each head that decays.

T tokens, H value heads, V value size, W channels.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.nn.roles import Role
from moezoo.nn.sublayer import Call, Conditions, Context, Memory, Sublayer
from moezoo.ops import recurrence
from moezoo.ops.marks import ATTENTION


class Convolution(nn.Module):
    def __init__(self, channels: int, taps: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.roles = {"weight": Role.CONVOLUTION, "bias": Role.BIAS}


class Recurrent(Sublayer):
    GROUP, PROFILE_LABEL = "attention", ATTENTION

    def __init__(self, state_shape: tuple[int, int, int], convolution: Convolution) -> None:
        super().__init__()
        self.state_shape, self.conv1d = state_shape, convolution
        self.A_log = nn.Parameter(torch.empty(state_shape[0]))
        self.dt_bias = nn.Parameter(torch.empty(state_shape[0]))
        self.roles = dict.fromkeys(("A_log", "dt_bias"), Role.SCALAR)
        # A new model's state loses about 4% at each token.
        self.initial = {"A_log": math.log(4), "dt_bias": math.log(0.01)}

    def prepare(self, context: Context) -> Call:
        return Call(middle=partial(self._middle, context))

    def new_cache(self) -> Any:
        return {}

    def memory(self, conditions: Conditions) -> Memory:
        heads, _, value_size = self.state_shape
        return Memory(conditions.itemsize * (len(self.conv1d.weight) + 3 * heads * value_size))

    def _mix(self, x_TW: Tensor, gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _middle(self, context: Context, x_TW: Tensor, gates: Tensor, z: Tensor) -> tuple[tuple[Tensor, ...], None]:
        spans, decoding, weight_WP = list(context.batch.spans), context.decoding, self.conv1d.weight[:, 0]
        past, documents = (decoding.caches[self], decoding.documents) if decoding else ({}, range(len(spans)))
        fresh = x_TW.new_zeros(weight_WP.shape[1] - 1, len(weight_WP)), gates.new_zeros(self.state_shape)
        outputs = []
        for document, x, gate in zip(documents, x_TW.split(spans), gates.split(spans), strict=True):
            before, state = past.get(document, fresh)
            mixed = recurrence.convolve(x, weight_WP, before)
            y, state = self._mix(F.silu(mixed if self.conv1d.bias is None else mixed + self.conv1d.bias), gate, state)
            past[document] = torch.cat([before, x])[len(x) :], state
            outputs.append(y)
        return (torch.cat(outputs).to(z.dtype), z), None
