"""What each parameter is for. A module declares that in its `roles`, beside the lines that make its parameters.

Weight decay, dtypes, LoRA's targets, quantization and sharding read the role, and never a name or a shape.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor, nn

from moezoo.quant import DENSE, FORMATS, QuantFormat


class Role(Enum):
    PROJECTION = auto()
    EXPERT = auto()  # one projection of all the routed experts of a layer, stacked
    AUXILIARY = auto()  # a matrix of an indexer, a compressor or a mixer of streams. No method adapts or packs it
    TABLE = auto()  # of n-grams. It stays on the host, and no run trains it
    ROUTER = auto()
    GATE = auto()  # of a shared expert
    EMBEDDING = auto()  # or the head
    CONVOLUTION = auto()
    NORM = auto()
    BIAS = auto()
    EXPERT_BIAS = auto()
    SCALAR = auto()  # one number for each head or expert, such as a decay rate or an attention sink
    STATE = auto()  # a buffer, which no gradient moves
    LORA = auto()
    EXPERT_LORA = auto()
    TUNED_TOKENS = auto()  # rows that train in place of some of a frozen embedding's
    TUNED_EXPERTS = auto()

    @property
    def decays(self) -> bool:
        return self not in (Role.NORM, Role.BIAS, Role.EXPERT_BIAS, Role.SCALAR, Role.STATE)

    @property
    def is_quantizable(self) -> bool:
        return self in (Role.PROJECTION, Role.EXPERT)

    @property
    def is_by_expert(self) -> bool:
        """Whether the first dimension counts the experts, so that expert parallelism divides it."""
        return self in (Role.EXPERT, Role.EXPERT_BIAS, Role.EXPERT_LORA)

    @property
    def is_added(self) -> bool:
        """Whether a method adds it to the base model."""
        return self in (Role.LORA, Role.EXPERT_LORA, Role.TUNED_TOKENS, Role.TUNED_EXPERTS)


@dataclass(frozen=True)
class ParamRef:
    """The place of a parameter or a buffer. The tensor in it changes as a model is quantized, sharded and loaded."""

    name: str
    module: nn.Module
    attribute: str
    role: Role

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.attribute)

    @property
    def initial(self) -> Tensor:
        """A norm, a bias, a scalar or a buffer as a new model has it: 0, unless its module's `initial` has more."""
        return torch.as_tensor(getattr(self.module, "initial", {}).get(self.attribute, 0.0), device="cpu")

    @property
    def is_packed(self) -> bool:
        return self.attribute in getattr(self.module, "unpacked_shapes", ())

    @property
    def storage(self) -> QuantFormat:
        return FORMATS[vars(self.module)["storage"] if self.is_packed else DENSE]

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's own shape, however it is held."""
        return vars(self.module)["unpacked_shapes"][self.attribute] if self.is_packed else tuple(self.tensor.shape)

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    def hold_as(self, storage: str) -> None:
        """Freezes a weight that has no values yet, and gives it the shape and dtype of a packed format."""
        shapes = getattr(self.module, "unpacked_shapes", {}) | {self.attribute: self.shape}
        held = FORMATS[storage].empty(self.shape, self.tensor.dtype)
        setattr(self.module, self.attribute, nn.Parameter(held, requires_grad=False))
        vars(self.module).update(storage=storage, unpacked_shapes=shapes)


def slots(model: nn.Module, prefix: str = "") -> list[ParamRef]:
    """Lists a module's parameters and buffers, its children's included."""
    return [
        ParamRef(f"{path}.{attribute}".lstrip("."), module, attribute, role)
        for path, module in model.named_modules(prefix=prefix)
        for attribute, role in getattr(module, "roles", {}).items()
        if getattr(module, attribute) is not None
    ]
