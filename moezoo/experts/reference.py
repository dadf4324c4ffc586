"""The slow, obvious form of routed experts, left to autograd. The strategies are checked against it.

T tokens, D hidden size, K experts per token, I inputs, O outputs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.experts.rows import Projection, Stack
from moezoo.ops.activations import activate


def routed_experts(x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, stack: Stack) -> Tensor:
    out_TD = torch.zeros_like(x_TD)
    for expert in range(len(stack.down.weight_EOI)):
        act, _ = activate(stack.activation, _project(x_TD, stack.gate_up, expert))
        weight_T1 = (weights_TK * (experts_TK == expert)).sum(dim=-1, keepdim=True)
        out_TD = out_TD + weight_T1 * _project(act, stack.down, expert)
    return out_TD


def _project(x_TI: Tensor, projection: Projection, expert: int) -> Tensor:
    weight_OI, a, b, bias_O1 = (None if x is None else x[expert] for x in projection)
    assert weight_OI is not None
    if a is not None and b is not None:
        weight_OI = weight_OI + b @ a
    return F.linear(x_TI, weight_OI, None if bias_O1 is None else bias_O1[:, 0])
