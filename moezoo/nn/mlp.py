"""A dense feed-forward layer, which also serves as a shared expert.  T tokens, D hidden size, F its width."""

from torch import Tensor

from moezoo.nn.linear import Linear, project_all
from moezoo.nn.sublayer import Conditions, Memory, Sublayer
from moezoo.ops.activations import ACTIVATIONS
from moezoo.ops.compiled import not_kept
from moezoo.spec import MlpSpec, ModelSpec


class Mlp(Sublayer):
    GROUP, IS_RECOMPUTED = "mlp", True

    def __init__(self, model: ModelSpec, spec: MlpSpec) -> None:
        super().__init__()
        self.spec = spec
        hidden, inputs = model.hidden_size, ACTIVATIONS[spec.activation].inputs
        names = ("gate_up_proj",) if spec.joined else ("gate_proj", "up_proj")[-inputs:]
        for name in names:
            self.add_module(name, Linear(hidden, inputs * spec.width // len(names), spec.bias))
        self.down_proj = Linear(spec.width, hidden, spec.bias)
        self._first_names = names

    @property
    def _first(self) -> list[Linear]:
        """The projections before the activation."""
        return [getattr(self, name) for name in self._first_names]

    def forward(self, x_TD: Tensor) -> Tensor:
        inputs = project_all(x_TD, *self._first)
        return self.down_proj(not_kept(_activate, self.spec.activation, *inputs))

    def memory(self, conditions: Conditions) -> Memory:
        """Counts the activation's inputs, and if uncompiled, what it makes on the way and its result."""
        size, width, hidden = conditions.itemsize, self.spec.width, self._first[0].inputs
        inputs = ACTIVATIONS[self.spec.activation].inputs
        dropout = sum(each.dropout_bytes(size) for each in (*self._first, self.down_proj))
        saved = size * width * inputs * (1 if conditions.compiled else 2)
        return Memory(saved + dropout, size * ((inputs + 1) * width + 2 * hidden))


def _activate(name: str, *projected: Tensor) -> Tensor:
    function, inputs = ACTIVATIONS[name]
    return function(*(projected if len(projected) == inputs else projected[0].chunk(inputs, dim=-1)))[0]
