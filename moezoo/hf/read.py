"""Checks a model's weight files against its config as early as possible, then streams them into the model."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from moezoo.console import progress
from moezoo.distributed.sync import local_rows
from moezoo.errors import ModelError, some
from moezoo.hf.files import STORED_DTYPES, WEIGHT_DTYPES, StreamedFile
from moezoo.hf.hub import CONFIG, Repository
from moezoo.hf.layout import ALL_ROWS, EMBEDDING, HEAD, PLAIN, Layout, Piece, pieces
from moezoo.hf.metadata import Carried
from moezoo.hf.stored import Opened, StoredTensors, digest, unsupported
from moezoo.nn.decoder import Decoder
from moezoo.nn.roles import Role
from moezoo.quant import DENSE, FORMATS, QuantFormat


class WeightFiles:
    """Downloads a model's weights and checks every name and shape. Tensors are read only when asked for."""

    def __init__(
        self,
        repository: Repository,
        model: Decoder,
        layouts: Sequence[Layout],
        size: int,
        is_carried: Callable[[str], bool],
    ) -> None:
        self._repository, self._name, self._is_carried = repository, repository.name, is_carried
        self._shapes = {name: parameter.shape for name, parameter in model.state_dict().items()}
        self._integers = {name for name, each in model.named_buffers() if not each.is_floating_point()}
        self.stored = StoredTensors(repository)
        # Quantizers take stacks apart, even in families that are published only with stacks.
        apart = [replace(layout, stacked=None) for layout in layouts if self.stored.quantization]
        self._tables = {layout: pieces(model, layout) for layout in dict.fromkeys([*layouts, *apart])}
        if self.stored.listed is not None:
            self._match(self.stored.listed)
        has_carried = any(map(is_carried, self.stored.fetch(self._is_read, size)))
        self._tensors = self.stored.tensors
        self.layout, zero_biases = self._match(self._tensors.keys())
        self._pieces = self._tables[self.layout]
        self.unused = [*filter(self.stored.is_for_engines, self._tensors), *zero_biases]
        self._embedding = next(piece.key for piece in self._pieces if piece.parameter == EMBEDDING)
        self.dtypes: dict[str, torch.dtype] = {}  # by parameter
        for piece in self._pieces:
            self._check(piece)
            dtype = self._dtype(piece.key)
            self.dtypes[piece.parameter] = torch.promote_types(dtype, self.dtypes.get(piece.parameter, dtype))
        if HEAD in self._tensors and HEAD not in self.dtypes:
            self._check_head_is_tied()
        if biases := [key for key, opened in self.stored.opened(zero_biases) if opened.whole().any()]:
            raise self._unfit(f"has the extra {some(biases)}")
        self.carried = Carried(self._name, repository.commit, is_carried).pinned() if has_carried else None

    @cached_property
    def packed(self) -> dict[str, str]:
        """Names the format of each parameter that can stay quantized as it is in the files."""
        formats = {name: set(map(self._format, own)) for name, own in self._by_parameter.items()}
        return {name: own.pop() for name, own in formats.items() if len(own) == 1 and DENSE not in own}

    def load(self, model: Decoder, skip: Collection[str] = ()) -> None:
        """Copies each tensor, or this rank's part of it, to its place."""
        wanted, slots = [piece for piece in self._pieces if piece.parameter not in skip], model.slots()
        with progress("loading", sum(self._tensors[piece.key].nbytes for piece in wanted)) as advance:
            for piece, opened in self._opened(wanted):
                slot = slots[piece.parameter]
                is_plain = opened.stored.shape == slot.shape and not opened.stored.scheme
                if slot.role is Role.TABLE and not slot.tensor.requires_grad and is_plain:
                    slot.tensor.data = opened.whole()  # it stays a mapping of its file, which all the ranks share
                    vars(slot.module)["check_file"] = self.stored.streamed(piece.key).files[0].check_mapping
                else:
                    _copy(piece, opened, slot.storage, *local_rows(slot.tensor))
                advance(opened.stored.nbytes)

    def read(self, parameter: str, rows: slice = ALL_ROWS, *, widened: torch.dtype | None = None) -> Tensor:
        """Reads one parameter, or some of its rows, in its stored dtype. A quantized one may be `widened` to any."""
        length, *rest = self._shapes[parameter]
        wanted = self._within(parameter, rows := slice(*rows.indices(length)[:2]))
        dtype = widened if any(self._tensors[piece.key].scheme for piece in wanted) else None
        tensor = torch.empty(rows.stop - rows.start, *rest, dtype=dtype or self.dtypes[parameter])
        if len(tensor) < length:  # mapping a file parses its header, which can take longer than reading an expert
            self.copy_rows(parameter, rows, FORMATS[DENSE], tensor)
        else:
            for piece, opened in self._opened(wanted):
                _copy(piece, opened, FORMATS[DENSE], tensor, rows)
        return tensor

    def copy_rows(self, parameter: str, rows: slice, storage: QuantFormat, target: Tensor) -> None:
        """Reads some rows of a parameter, without mapping its files, into a tensor of its format."""
        for piece in self._within(parameter, rows):
            _copy(piece, self.stored.streamed(piece.key), storage, target, rows)

    def digest(self) -> str:
        """Identifies the config and the weights together. Checkpoints hold it, so it must never change."""
        return digest({"": json.dumps(self._repository.json(CONFIG), sort_keys=True), **self._samples})

    def weights_digest(self) -> str:
        """Identifies the weights alone, for adapters, which still fit when a config's context length is edited."""
        return digest(self._samples)

    @cached_property
    def _by_parameter(self) -> dict[str, list[Piece]]:
        return {name: list(own) for name, own in groupby(self._pieces, lambda piece: piece.parameter)}

    @cached_property
    def _samples(self) -> dict[str, str]:
        return self.stored.samples(piece.key for piece in self._pieces)

    def _within(self, parameter: str, rows: slice) -> list[Piece]:
        own = self._by_parameter[parameter]
        return [piece for piece in own if not piece.index or rows.start <= piece.index[0] < rows.stop]

    def _opened(self, wanted: list[Piece]) -> Iterator[tuple[Piece, Opened]]:
        by_key = {key: list(same) for key, same in groupby(wanted, lambda piece: piece.key)}
        return ((piece, opened) for key, opened in self.stored.opened(by_key) for piece in by_key[key])

    def _is_read(self, key: str) -> bool:
        return not (key.endswith("rotary_emb.inv_freq") or self._is_carried(key))

    def _format(self, piece: Piece) -> str:
        """Names the format in which a piece can stay, which needs a codec that leaves each packed row whole."""
        scheme = self._tensors[piece.key].scheme
        return scheme.format.name if scheme and (piece.codec is PLAIN or scheme.IS_TRANSPOSED) else DENSE

    def _dtype(self, key: str) -> torch.dtype:
        """Returns a tensor's stored dtype, or the embedding's if the tensor is quantized."""
        stored = self._tensors[self._embedding if self._tensors[key].scheme else key]
        return torch.bfloat16 if stored.scheme else STORED_DTYPES[stored.entries[0].dtype]

    def _match(self, keys: Collection[str]) -> tuple[Layout, set[str]]:
        """Returns the layout that these keys are in, and refuses missing or extra keys.

        It also returns the biases that must prove to be zero: AutoGPTQ gives one to every layer that it packs.
        """
        present = {key for key in keys if self._is_read(key) and not self.stored.is_for_engines(key)}
        layout = min(self._tables, key=lambda layout: len(present ^ {piece.key for piece in self._tables[layout]}))
        expected = {piece.key for piece in self._tables[layout]}
        extra = present - expected - {HEAD}
        biases = {key for key in extra if self.stored.quantization and key.removesuffix("bias") + "weight" in expected}
        differences = ("is missing", expected - present), ("has the extra", extra - biases)
        if faults := [f"{verb} {some(names)}" for verb, names in differences if names]:
            raise self._unfit(" and ".join(faults))
        return layout, biases

    def _unfit(self, fault: str) -> ModelError:
        return ModelError(
            f"The weights of {self._name} do not fit its config.json: the checkpoint {fault}. "
            "Download it again, or check that both come from the same model."
        )

    def _check(self, piece: Piece) -> None:
        shape, entries, scheme = self._tensors[piece.key]
        if not scheme and entries[0].dtype not in (
            ("I32", "I64") if piece.parameter in self._integers else WEIGHT_DTYPES
        ):
            raise unsupported(self._name, entries[0])
        if shape != piece.shape:
            raise ModelError(
                f"{self._name}: {piece.key} has shape {list(shape)}, but config.json calls for "
                f"{list(piece.shape)}. The weights and the config must come from the same model."
            )

    def _check_head_is_tied(self) -> None:
        if not torch.equal(*(opened.whole() for _, opened in self.stored.opened([HEAD, self._embedding]))):
            raise ModelError(
                f"{self._name}: config.json ties {HEAD} to the embedding, but the checkpoint holds a different "
                "one. Set tie_word_embeddings to false to use it."
            )


def _copy(piece: Piece, opened: Opened, storage: QuantFormat, local: Tensor, rows: slice) -> None:
    """Copies the part of a stored tensor that falls in these rows of its parameter into `local`."""
    if piece.index:
        expert, within = piece.index
        if not rows.start <= expert < rows.stop:
            return
        local, rows = local[expert - rows.start, within], slice(0, piece.shape[0])
    scheme, rows = opened.stored.scheme, slice(piece.start + rows.start, piece.start + rows.stop)
    for chunk in opened.stored.chunks(rows):
        place = local[chunk.start - rows.start : chunk.stop - rows.start]
        if scheme and storage == scheme.format:
            packed = opened.packed(chunk)
            place.copy_(piece.codec.decode(packed.mT if scheme.IS_TRANSPOSED else packed))
        elif (
            isinstance(file := opened.files[0], StreamedFile)
            and piece.codec is PLAIN
            and not (scheme or storage.is_packed)
        ):
            file.read_into(piece.key, chunk, place)
        else:
            storage.quantize_into(place, piece.codec.decode(opened.values(chunk, local.device)))
