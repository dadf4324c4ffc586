"""Maps each checkpoint tensor to a slice of a parameter. Loading and export both use this table."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, NamedTuple, cast

if TYPE_CHECKING:  # the families import this, and `moezoo data` must start without torch
    from torch import Tensor

    from moezoo.nn.decoder import Decoder
    from moezoo.nn.experts import Experts
    from moezoo.nn.roles import ParamRef


class Codec(NamedTuple):
    """Converts between a stored tensor and its slice of a parameter. It leaves the sharded first dimension alone."""

    decode: Callable[["Tensor"], "Tensor"]
    encode: Callable[["Tensor"], "Tensor"]


PLAIN = Codec(lambda stored: stored, lambda weight: weight)
# In the second dimension, gate and up alternate as stored, and are two halves in the model.
INTERLEAVED = Codec(
    lambda stored: stored.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2),
    lambda weight: weight.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
)
TRANSFORMERS_5_STACKS = ("experts.gate_up_proj", "experts.down_proj")
BESIDE_TOWER = "model.language_model."
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
ALL_ROWS = slice(None)
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Layout:
    """Gives a checkpoint's names for the decoder's parameters, where they are not the decoder's own."""

    moe: str = "mlp"  # the next five names are within it
    router: str = "gate.weight"
    shared: str = "shared_experts"
    shared_gate: str = "shared_expert_gate"
    router_bias: str = "gate.e_score_correction_bias"
    stacked: tuple[str, str] | None = None  # the keys of gate/up and down, if the experts are not stored one by one
    each_expert: tuple[str, str, str] = _PROJECTIONS
    transposed: bool = False  # a stack is [experts, inputs, outputs]
    interleaved: bool = False  # the outputs of a stack alternate between gate and up
    prefix: str = "model."  # of all but the head
    renamed: tuple[tuple[str, str], ...] = ()  # how a name starts, after any "layers.N.": ours, and the checkpoint's
    replaced: tuple[tuple[str, str], ...] = ()  # after that, patterns in a whole key and what replaces each, in turn
    # What PEFT needs of an adapter:
    has_per_expert_adapters: bool = True
    whole_targets: bool = False  # a module's last name would match a vision tower's too
    causal_prefix: str | None = None  # of the modules under AutoModelForCausalLM, if that drops the tower

    def key(self, parameter: str) -> str:
        """Returns the checkpoint's key for any parameter but a stack of experts."""
        return self._respelled(parameter if parameter.startswith("lm_head.") else self._key(parameter))

    def in_moe(self, parameter: str, name: str) -> str:
        """Returns the whole key of `name`, in the MoE of this parameter's layer."""
        return self._respelled(self._in_moe(parameter, name))

    def _respelled(self, key: str) -> str:
        return reduce(lambda key, pair: re.sub(pair[0], pair[1], key), self.replaced, key)

    def _key(self, parameter: str) -> str:
        name = re.sub(r"^layers\.[0-9]+\.", "", parameter)
        for ours, theirs in self.renamed:
            if name.startswith(ours):
                return self.prefix + parameter.removesuffix(name) + theirs + name.removeprefix(ours)
        in_moe = {"mlp.router.weight": self.router, "mlp.router.bias": self.router_bias}
        in_moe |= {"mlp.router.tid2eid": "gate.tid2eid"}
        in_moe |= {"mlp.shared.": f"{self.shared}.", "mlp.shared_gate.": f"{self.shared_gate}."}
        for ours, theirs in in_moe.items():
            if name.startswith(ours):
                return self._in_moe(parameter, theirs + name.removeprefix(ours))
        return self.prefix + parameter

    def _in_moe(self, parameter: str, name: str) -> str:
        return self.prefix + ".".join(filter(None, (*parameter.split(".")[:2], self.moe, name)))

    def projection(self, ours: str) -> str:
        """Returns the name of one expert's projection."""
        return self.each_expert[_PROJECTIONS.index(ours)]

    def stack(self, ours: str) -> str:
        """Returns the name of a stack within the MoE."""
        return (self.stacked or TRANSFORMERS_5_STACKS)[ours == "down"]

    def outputs(self, attribute: str) -> Codec:
        """Returns the order of the outputs in one of the experts' parameters, which is also that of LoRA's B."""
        return INTERLEAVED if self.interleaved and attribute.startswith("gate_up") else PLAIN

    def codec(self, stack: str) -> Codec:
        decode, encode = outputs = self.outputs(stack)
        if not self.transposed:
            return outputs
        return Codec(lambda stored: decode(stored.mT), lambda weight: encode(weight).mT)


def under(prefixes: Sequence[str], layouts: Sequence[Layout]) -> tuple[Layout, ...]:
    return tuple(replace(layout, prefix=prefix) for prefix in prefixes for layout in layouts)


def transformers_layout(layouts: Sequence[Layout]) -> Layout:
    """Returns the layout with the names that transformers 5 gives its modules."""
    return next((each for each in layouts if each.stacked and each.stacked[1] == TRANSFORMERS_5_STACKS[1]), layouts[0])


@dataclass(frozen=True)
class Piece:
    key: str
    parameter: str
    shape: tuple[int, ...]  # as stored
    index: tuple[int, slice] | tuple[()] = ()  # an expert and its rows, or the whole parameter
    codec: Codec = PLAIN
    start: int = 0  # its first row in a stored tensor that joins several parameters, which no published layout has


def pieces(model: "Decoder", layout: Layout) -> list[Piece]:
    """Returns pieces that tile each parameter and buffer of a base model exactly once."""
    slots = model.slots()
    found = (piece for name in model.state_dict() for piece in _pieces_of(slots[name], layout))
    return [piece for _, same in groupby(found, lambda piece: piece.key) for piece in _joined(list(same))]


def _joined(parts: list[Piece]) -> list[Piece]:
    """Makes the parameters that have one key the consecutive rows of its tensor."""
    if len(parts) == 1:
        return parts
    *starts, rows = accumulate((each.shape[0] for each in parts), initial=0)
    return [replace(each, shape=(rows, *each.shape[1:]), start=n) for each, n in zip(parts, starts, strict=True)]


def _pieces_of(slot: "ParamRef", layout: Layout) -> list[Piece]:
    name, shape = slot.name, slot.shape
    if not (slot.role.is_by_expert and slot.role.is_quantizable):
        return [Piece(layout.key(name), name, shape, codec=layout.outputs(slot.attribute))]
    if layout.stacked:
        stored = (shape[0], shape[2], shape[1]) if layout.transposed else shape
        key = layout.in_moe(name, layout.stack(slot.attribute))
        return [Piece(key, name, stored, codec=layout.codec(slot.attribute))]
    stacks = cast("Experts", slot.module).STACKS
    parts = [layout.projection(part) for part, stack in stacks.items() if stack == slot.attribute]
    experts, rows = layout.in_moe(name, "experts"), shape[1] // len(parts)
    return [
        Piece(f"{experts}.{e}.{part}.weight", name, (rows, shape[2]), (e, slice(i * rows, (i + 1) * rows)))
        for e in range(shape[0])
        for i, part in enumerate(parts)
    ]
