"""The values of a blueprint's base: read from its files, or drawn from a seed. Each rank fills only its own rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from moezoo.console import warn
from moezoo.errors import ModelError
from moezoo.loading.blueprint import Blueprint
from moezoo.nn.decoder import Decoder
from moezoo.nn.parts import patches
from moezoo.nn.patch import Patch
from moezoo.nn.roles import Role
from moezoo.weights.adapter import fits_base
from moezoo.weights.metadata import ModelMetadata
from moezoo.weights.shards import gather, local_rows
from moezoo.weights.source import BASE_DIGEST_FILE
from moezoo.weights.weight_files import WeightFiles


@dataclass(frozen=True)
class BaseWeights:
    blueprint: Blueprint
    files: WeightFiles
    metadata: ModelMetadata

    def read(self, name: str, widened: torch.dtype | None = None) -> Tensor:
        """Reads one of the base's tensors, as the adapter and the new tokens leave it. LoRA is not folded in.

        One that is stored quantized comes in the dtype `widened`, or else in the embedding's.
        """
        return self.blueprint.edit(name, self.files.read(name, widened=widened))

    def fill(self, model: Decoder) -> None:
        """Copies tensors from the files to their places in slices. One that is edited is read whole first."""
        self.files.load(model, skip=self.blueprint.edited)
        _fill_edited(model, self.blueprint, partial(self.files.read, widened=torch.float32))
        for name, patch in patches(model).items():
            if name not in self.blueprint.edited:
                self._fill_patch(name, patch)

    def _fill_patch(self, name: str, patch: Patch) -> None:
        """Reads only those of a patch's tokens or experts of which this rank holds a part."""
        local, rows = local_rows(patch.values)
        height = len(patch.values) // len(patch.ids)
        for slot in range(rows.start // height, -(-rows.stop // height)):
            row = slice(patch.ids[slot], patch.ids[slot] + 1)
            stored = self.files.read(name, row, widened=torch.float32).flatten(0, -2)
            start, stop = max(rows.start, slot * height), min(rows.stop, (slot + 1) * height)
            local[start - rows.start : stop - rows.start].copy_(stored[start - slot * height : stop - slot * height])


def fetch_weights(blueprint: Blueprint) -> BaseWeights:
    """Downloads the base's weights, and checks their names and shapes.

    It refuses weights that an adapter was not trained on, unless the user has named both.
    """
    base, adapter = blueprint.source.base, blueprint.source.adapter
    size = blueprint.stored_bytes
    files = WeightFiles(base, blueprint.base_model, blueprint.config.LAYOUTS, size, blueprint.config.is_carried)
    if adapter and not fits_base(adapter, files.weights_digest()):
        message = (
            f"The weights of {base.name} are not those that the adapter {adapter.name} was trained on: "
            "its base has changed. If the adapter has been merged into them, it would be applied twice."
        )
        if blueprint.source.named_is_adapter:
            raise ModelError(
                f"{message} Name the original, or this one to go on, with --set model.name=BASE or "
                f"from_pretrained(BASE, adapter=...). To train on regardless, delete the adapter's {BASE_DIGEST_FILE}."
            )
        warn(message)
    metadata = replace(blueprint.metadata(files.dtypes), name=base.name, revision=base.commit)
    metadata = replace(metadata, may_lack_template=base.may_hide_template)
    metadata = replace(metadata, digest=files.weights_digest(), packed=files.packed, carried=files.carried)
    return BaseWeights(blueprint, files, metadata)


@torch.no_grad()
def fill_randomly(model: Decoder, blueprint: Blueprint, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)

    def draw(shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape).normal_(std=model.spec.init_std, generator=generator)

    for slot in (slot for slot in model.slots().values() if not slot.role.is_added):
        local, rows = local_rows(slot.tensor)
        if not slot.role.decays:
            local.fill_(slot.initial)
        elif slot.role is Role.EXPERT:
            for expert in range(slot.shape[0]):
                matrix = draw(slot.shape[1:])  # every rank draws them all, to stay at one place in the stream
                if rows.start <= expert < rows.stop:
                    slot.storage.store(local[expert - rows.start], matrix)
        else:
            slot.storage.store(local, draw(slot.shape)[rows])
    _fill_edited(model, blueprint, lambda name: gather(model, name).cpu())


def _fill_edited(model: Decoder, blueprint: Blueprint, read_base: Callable[[str], Tensor]) -> None:
    tensors, patched = model.state_dict(keep_vars=True), patches(model)
    for name in blueprint.edited:
        tensor = blueprint.edit(name, read_base(name))
        local, rows = local_rows(tensors[name])
        local.copy_(tensor[rows])
        if patch := patched.get(name):
            local, rows = local_rows(patch.values)
            local.copy_(tensor[patch.ids[rows]])
