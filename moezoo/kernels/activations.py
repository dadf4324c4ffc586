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


def geglu(gate: Tensor, up: Tensor) -> tuple[Tensor, Derivative]:
    gelu = F.gelu(gate, approximate="tanh")
    return gelu * up, lambda grad: [torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh"), grad * gelu]


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float = 7.0, alpha: float = 1.702) -> tuple[Tensor, Derivative]:
    """gpt-oss's activation: `(up + 1) * gate * sigmoid(alpha * gate)`, after both inputs are clamped."""
    low_gate, shifted_up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    steep_gate = alpha * low_gate
    swish = low_gate * steep_gate.sigmoid()

    def derivative(grad: Tensor) -> list[Tensor]:
        d_gate = torch.ops.aten.silu_backward(grad * shifted_up, steep_gate)
        return [d_gate * (gate <= limit), grad * swish * (up.abs() <= limit)]

    return swish * shifted_up, derivative


def limited_swiglu(gate: Tensor, up: Tensor, limit: float = 10.0) -> tuple[Tensor, Derivative]:
    """Clamps both inputs as gpt-oss does, and then takes the plain product."""
    product, unclamped = swiglu(gate.clamp(max=limit), up.clamp(-limit, limit))

    def derivative(grad: Tensor) -> list[Tensor]:
        d_gate, d_up = unclamped(grad)
        return [d_gate * (gate <= limit), d_up * (up.abs() <= limit)]

    return product, derivative


def relu2(up: Tensor) -> tuple[Tensor, Derivative]:
    relu = up.relu()
    return relu.square(), lambda grad: [2 * grad * relu]


ACTIVATIONS = {
    "swiglu": Activation(swiglu, inputs=2),
    "geglu": Activation(geglu, inputs=2),
    "clamped_swiglu": Activation(clamped_swiglu, inputs=2),
    "limited_swiglu": Activation(limited_swiglu, inputs=2),
    "relu2": Activation(relu2, inputs=1),
}


def inputs_of(activation: str) -> int:
    return ACTIVATIONS[activation.partition(" ")[0]].inputs


def activate(activation: str, h: Tensor) -> tuple[Tensor, Derivative]:
    """Activates the joined projections. Any constants follow the name, so that an operator takes all as one string."""
    name, *constants = activation.split()
    function, inputs = ACTIVATIONS[name]
    return function(*h.chunk(inputs, dim=-1), *map(float, constants))
