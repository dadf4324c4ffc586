"""The activations of MLPs and experts, each with its derivative for the experts' hand-written backward pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# From the gradient of the output to the gradients of the inputs.
Derivative = Callable[[Tensor], list[Tensor]]


class Activation(NamedTuple):
    function: Callable[..., tuple[Tensor, Derivative]]
    inputs: int  # 2 if it takes the gate and up projections, 1 if it has no gate


def swiglu(gate: Tensor, up: Tensor) -> tuple[Tensor, Derivative]:
    silu = F.silu(gate)
    return silu * up, lambda grad: [torch.ops.aten.silu_backward(grad * up, gate), grad * silu]


ACTIVATIONS = {"swiglu": Activation(swiglu, inputs=2)}
