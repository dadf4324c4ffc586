"""Maps each checkpoint tensor to a slice of a parameter. Loading and export both use this table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

if TYPE_CHECKING:  # the families import this, and `moezoo data` must start without torch
    from torch import Tensor

    from moezoo.nn.decoder import Decoder
    from moezoo.nn.experts import Experts


class Codec(NamedTuple):
    """Converts between a stored tensor and its slice of a parameter. It leaves the sharded first dimension alone."""

    decode: Callable[["Tensor"], "Tensor"]
    encode: Callable[["Tensor"], "Tensor"]


PLAIN = Codec(lambda stored: stored, lambda weight: weight)


@dataclass(frozen=True)
class Layout:
    """Gives a checkpoint's names for the parts of an MoE layer. All else is named as in the decoder, under `model.`."""

    moe: str = "mlp"
    router: str = "gate.weight"
    shared: str = "shared_experts"
    shared_gate: str = "shared_expert_gate"
    each_expert: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacked: tuple[str, str] | None = None  # the keys of gate/up and down, if the experts are not stored one by one
    router_bias: str = "gate.e_score_correction_bias"
    stack_codecs: tuple[Codec, Codec] = (PLAIN, PLAIN)  # of the two tensors in `stacked`

    def key(self, parameter: str) -> str:
        """Returns the checkpoint's key for any parameter but a stack of experts."""
        if parameter.startswith("lm_head."):
            return parameter
        names = {"router.weight": self.router, "router.bias": self.router_bias, "shared.": self.shared + "."}
        for ours, theirs in names.items():
            parameter = parameter.replace(f".mlp.{ours}", f".{self.moe}.{theirs}")
        return "model." + parameter.replace(".mlp.shared_gate.", f".{self.moe}.{self.shared_gate}.")

    def moe_prefix(self, parameter: str) -> str:
        return f"model.layers.{parameter.split('.')[1]}.{self.moe}"


TRANSFORMERS_5_STACKS = ("experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True)
class Piece:
    key: str
    parameter: str
    shape: tuple[int, ...]  # as stored
    index: tuple[int, slice] | tuple[()] = ()  # an expert and its rows, or the whole parameter
    codec: Codec = PLAIN


def pieces(model: "Decoder", layout: Layout) -> list[Piece]:
    """Returns pieces that tile each parameter and buffer of a base model exactly once."""
    table, slots = [], model.slots()
    for name in model.state_dict():
        slot, shape = slots[name], slots[name].shape
        if not slot.role.is_by_expert:
            table.append(Piece(layout.key(name), name, shape))
            continue
        prefix, stacks = layout.moe_prefix(name), cast("Experts", slot.module).STACKS.values()
        if layout.stacked:
            place = list(dict.fromkeys(stacks)).index(slot.attribute)
            key, codec = f"{prefix}.{layout.stacked[place]}", layout.stack_codecs[place]
            table.append(Piece(key, name, tuple(codec.encode(slot.tensor.to("meta")).shape), codec=codec))
            continue
        parts = [part for part, stack in zip(layout.each_expert, stacks, strict=True) if stack == slot.attribute]
        rows = shape[1] // len(parts)
        table += [
            Piece(f"{prefix}.experts.{e}.{part}.weight", name, (rows, shape[2]), (e, slice(i * rows, (i + 1) * rows)))
            for e in range(shape[0])
            for i, part in enumerate(parts)
        ]
    return table
