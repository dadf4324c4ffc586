"""Copies a checkpoint without some of its routed experts. All else keeps its keys, its dtypes and its bits.

V vocab, K experts per token, N kept experts.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moezoo.errors import ModelError
from moezoo.hf.files import STORED_DTYPES, StreamedFile
from moezoo.hf.hub import CONFIG, KEPT_EXPERTS_FILE, Repository, json_bytes
from moezoo.hf.layout import pieces
from moezoo.hf.metadata import ModelMetadata
from moezoo.hf.quantization import CONFIG_KEY, QUANTIZATION_FILES, quantized_as
from moezoo.hf.source import PACKED_BASE_FILE, edited_config, text_settings
from moezoo.hf.stored import Entry, StoredTensors
from moezoo.hf.write import ExportOptions, to_export, write_shards
from moezoo.nn.decoder import Decoder

Kept = Mapping[int, Sequence[int]]  # by layer, the experts that stay, in their old order

_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_ROUTERS_ROWS = ("weight", "bias", "logit_bias", "per_expert_scale")
_LAYER = re.compile(r"\b(?:layers|blocks)\.([0-9]+)\.")
_EXPERT = re.compile(r"(?<=\.experts\.)[0-9]+\b")


class _Copy(NamedTuple):
    nbytes: int
    read: Callable[[], Tensor]


class Pruner:
    """Downloads all of a checkpoint, and knows which of its tensors have a part for each expert.

    It goes by their keys, as a layer for multi-token prediction has no place in the model.
    """

    def __init__(
        self,
        repository: Repository,
        model: Decoder,
        metadata: ModelMetadata,
        is_carried: Callable[[str], bool],
        family_keys: Collection[str],
    ) -> None:
        """`family_keys` are those that the family reads from a config, which may leave some to their defaults."""
        self._repository, self._metadata, self._is_carried = repository, metadata, is_carried
        self._experts, self._files = model.spec.moes[0].router.experts, StoredTensors(repository)
        self._files.fetch(lambda key: True)
        given = text_settings(metadata.config)
        self._count_keys = [key for key in _COUNT_KEYS if key in family_keys or given.get(key) == self._experts]
        names = {slot.name for slot in model.slots().values() if slot.role.is_by_expert}
        names |= {name for name in model.slots() if name.partition(".mlp.router.")[2] in _ROUTERS_ROWS}
        found = (piece for layout in metadata.layouts for piece in pieces(model, layout) if piece.parameter in names)
        stems = {_LAYER.split(piece.key)[-1].removesuffix(".weight") for piece in found if not piece.index}
        self._by_expert = re.compile(rf"\.({'|'.join(map(re.escape, stems))})(\.|$)")

    @property
    def has_draft_experts(self) -> bool:
        return any(self._is_carried(key) and self._by_expert.search(key) for key in self._files.tensors)

    def check(self, kept: Kept) -> int:
        """Refuses a checkpoint that cannot be cut to so many experts, and returns the bytes that it would have."""
        self._with_experts(kept)
        return sum(copy.nbytes for _, copy in self._copies(kept))

    def write(self, kept: Kept, options: ExportOptions) -> None:
        copies, metadata = dict(self._copies(kept)), to_export(self._with_experts(kept), options)
        sizes = {key: copy.nbytes for key, copy in copies.items()}
        write_shards(metadata, sizes, (copy.read() for copy in copies.values()), options)

    def _copies(self, kept: Kept) -> Iterator[tuple[str, _Copy]]:
        for key in self._files.in_order(self._files.tensors):
            stored, is_cut = self._files.tensors[key], self._by_expert.search(key)
            if is_cut and stored.scheme and len(stored.shape) == 2:
                raise ModelError(
                    f"{self._repository.name}: the router {key} is packed, and its rows cannot be taken apart. "
                    "Widen the model with moezoo export MODEL --output DIR, and prune that."
                )
            for entry, file in zip(stored.entries, self._files.streamed(key).files, strict=True):
                if key.endswith(".tid2eid"):
                    yield entry.key, _Copy(entry.nbytes, partial(_table, file, entry, self._kept_in(key, kept)))
                elif is_cut and math.prod(entry.shape) > 1:
                    yield entry.key, self._cut(file, entry, self._kept_in(key, kept))
                elif new_key := self._renumbered(entry.key, kept):
                    yield new_key, _Copy(entry.nbytes, partial(_whole, file, entry))

    def _cut(self, file: StreamedFile, entry: Entry, rows: Sequence[int]) -> _Copy:
        if entry.shape[0] != self._experts:
            raise ModelError(
                f"{self._repository.name}: {entry.key} has shape {list(entry.shape)}, and so no row for each of "
                f"{self._experts} experts. If it is for multi-token prediction, prune a copy from moezoo export "
                "MODEL --text-only."
            )
        return _Copy(entry.nbytes // self._experts * len(rows), partial(_rows, file, entry, rows))

    def _kept_in(self, name: str, kept: Kept) -> Sequence[int]:
        """A layer for multi-token prediction never runs here, so it has no scores, and follows the last MoE layer."""
        if self._is_carried(name):
            return kept[max(kept)]
        if (layer := _LAYER.search(name)) is None or int(layer[1]) not in kept:
            raise ModelError(
                f"{self._repository.name}: its {CONFIG_KEY} has {name}, which names no one layer's expert, and so "
                "cannot be renumbered. List those modules by their whole names."
            )
        return kept[int(layer[1])]

    def _renumbered(self, name: str, kept: Kept) -> str | None:
        """Returns the new name of a tensor or a module, or None if it belongs to an expert that goes."""
        if (expert := _EXPERT.search(name.replace("\\", ""))) is None:
            return name
        own = self._kept_in(name, kept)
        return _EXPERT.sub(str(own.index(int(expert[0]))), name) if int(expert[0]) in own else None

    def _renumbered_in(self, settings: Any, kept: Kept) -> Any:
        """Renumbers the experts that the settings of a quantization name."""
        if isinstance(settings, dict):
            pairs = ((self._renumbered(key, kept), each) for key, each in settings.items())
            return {key: self._renumbered_in(each, kept) for key, each in pairs if key is not None}
        if isinstance(settings, list):
            return [new for each in settings if (new := self._renumbered_in(each, kept)) is not None or each is None]
        return self._renumbered(settings, kept) if isinstance(settings, str) else settings

    def _with_experts(self, kept: Kept) -> ModelMetadata:
        repository = self._repository
        config = quantized_as(self._metadata.config, self._renumbered_in(repository.json(CONFIG), kept))
        config = edited_config(config, **dict.fromkeys(self._count_keys, len(kept[max(kept)])))
        beside = {file: repository.json(file) for file in filter(repository.has, QUANTIZATION_FILES)}
        files = {file: json_bytes(self._renumbered_in(settings, kept)) for file, settings in beside.items()}
        files[KEPT_EXPERTS_FILE] = json_bytes({str(layer): list(experts) for layer, experts in kept.items()})
        return replace(self._metadata.without_file(PACKED_BASE_FILE).with_files(files), config=config)


def _whole(file: StreamedFile, entry: Entry) -> Tensor:
    return file.get_tensor(entry.key).reshape(entry.shape).contiguous()


def _rows(file: StreamedFile, entry: Entry, rows: Sequence[int]) -> Tensor:
    tensor = torch.empty(len(rows), *entry.shape[1:], dtype=STORED_DTYPES[entry.dtype])
    for place, row in enumerate(rows):
        file.read_into(entry.key, slice(row, row + 1), tensor[place : place + 1])
    return tensor


def _table(file: StreamedFile, entry: Entry, kept: Sequence[int]) -> Tensor:
    return rerouted(_whole(file, entry), kept).to(STORED_DTYPES[entry.dtype])


def rerouted(table_VK: Tensor, kept: Sequence[int]) -> Tensor:
    """Renumbers a table of each token's experts, and gives a token a kept expert for each that it loses.

    That is the first which it does not have yet, counting on from its id, so that the load stays even.
    """
    new_E = torch.full((max(int(table_VK.max()), *kept) + 1,), -1)
    new_E[list(kept)] = torch.arange(len(kept))
    table_VK = new_E[table_VK.long()]
    spare_VK = (torch.arange(len(table_VK))[:, None] + torch.arange(table_VK.shape[1])) % len(kept)
    is_taken_VK = (spare_VK[:, :, None] == table_VK[:, None]).any(dim=-1)
    spare_VK = spare_VK.gather(1, is_taken_VK.argsort(stable=True))
    is_lost_VK = table_VK < 0
    return table_VK.where(~is_lost_VK, spare_VK.gather(1, (is_lost_VK.cumsum(dim=1) - 1).clamp(min=0)))
