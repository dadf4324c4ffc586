"""A dense feed-forward layer, which also serves as a shared expert.  T tokens, D hidden size, F its width."""

from torch import Tensor

from moezoo.nn.linear import Linear
from moezoo.nn.sublayer import Conditions, Memory, Sublayer
from moezoo.ops.activations import ACTIVATIONS
from moezoo.ops.compiled import not_kept
from moezoo.spec import MlpSpec, ModelSpec


class Mlp(Sublayer):
    GROUP, IS_RECOMPUTED = "mlp", True

    def __init__(self, model: ModelSpec, spec: MlpSpec) -> None:
        super().__init__()
        self.spec = spec
        self.gate_proj = Linear(model.hidden_size, spec.width, spec.bias)
        self.up_proj = Linear(model.hidden_size, spec.width, spec.bias)
        self.down_proj = Linear(spec.width, model.hidden_size, spec.bias)

    def forward(self, x_TD: Tensor) -> Tensor:
        return self.down_proj(not_kept(_activate, self.gate_proj(x_TD), self.up_proj(x_TD), self.spec.activation))

    def memory(self, conditions: Conditions) -> Memory:
        """Counts the gate and up outputs, and if uncompiled, the activation and the product too."""
        size, width, hidden = conditions.itemsize, self.spec.width, self.gate_proj.inputs
        dropout = sum(each.dropout_bytes(size) for each in (self.gate_proj, self.up_proj, self.down_proj))
        return Memory(size * width * (2 if conditions.compiled else 4) + dropout, size * (3 * width + 2 * hidden))


def _activate(gate_TF: Tensor, up_TF: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation].function(gate_TF, up_TF)[0]
