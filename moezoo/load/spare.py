"""Passes a base's weights from a model that is done with to the next, so that its files are read once."""

from collections.abc import Collection, Iterable

from torch import Tensor, nn

from moezoo.distributed.sync import local, reshard
from moezoo.nn.decoder import Decoder
from moezoo.nn.roles import ParamRef, Role


class SpareWeights:
    """Holds this rank's part of some weights. Each is freed as it moves, so the base is never held twice.

    Both models must have the same base, dtype, formats and layout.
    """

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self.moved: set[str] = set()

    def take(self, model: Decoder, but: Collection[str]) -> None:
        """Keeps a model's weights, `but` for those that differ from the base's in either model."""
        reshard(model)
        for name, slot in model.slots().items():
            is_loaded = isinstance(slot.tensor, nn.Parameter) and not slot.tensor.is_meta
            if is_loaded and not (name in but or slot.role.is_added or slot.role is Role.TABLE):
                self._tensors[name] = local(slot.tensor)

    def move_into(self, slots: Iterable[ParamRef]) -> None:
        for slot in slots:
            if slot.name in self._tensors:
                local(slot.tensor).copy_(self._tensors.pop(slot.name))
                self.moved.add(slot.name)
