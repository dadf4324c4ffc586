"""Checks a model's weight files against its config as early as possible, then streams them into the model."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moezoo.console import progress
from moezoo.errors import ModelError, some
from moezoo.nn.decoder import Decoder
from moezoo.storage import Storage, dense
from moezoo.weights.capacity import check_disk
from moezoo.weights.pieces import Layout, Piece, pieces
from moezoo.weights.repository import CONFIG, SINGLE_FILE, Repository
from moezoo.weights.shards import local_rows
from moezoo.weights.source import WEIGHT_FILES
from moezoo.weights.tensor_files import describe, open_tensors

_HEAD = "lm_head.weight"
_MAPPED_BYTES = 2**28  # pages that were read count as the process's memory until their file is closed
_WHOLLY_DIGESTED = 2**16  # values in a tensor


class Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype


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
        self._is_carried = is_carried
        self._repository, self._name = repository, repository.name
        self._shapes = {name: parameter.shape for name, parameter in model.state_dict().items()}
        self._tables = [pieces(model, layout) for layout in layouts]
        self._stored: dict[str, Stored] = {}
        for path in _download(repository, self._files(repository), size):
            self._read_header(path)
        self._pieces = self._match(self._stored.keys())
        self.dtypes: dict[str, torch.dtype] = {}  # by parameter
        for piece in self._pieces:
            stored = self._stored[piece.key]
            if stored.shape != piece.shape:
                raise ModelError(
                    f"{self._name}: {piece.key} has shape {list(stored.shape)}, but config.json calls for "
                    f"{list(piece.shape)}. The weights and the config must come from the same model."
                )
            self.dtypes[piece.parameter] = torch.promote_types(
                stored.dtype, self.dtypes.get(piece.parameter, stored.dtype)
            )
        if _HEAD in self._stored and _HEAD not in self.dtypes:
            self._check_head_is_tied()

    def load(self, model: Decoder, skip: Collection[str] = ()) -> None:
        """Copies each tensor, or this rank's part of it, to its place."""
        wanted, slots = [piece for piece in self._pieces if piece.parameter not in skip], model.slots()
        with progress("loading", sum(map(self._bytes, wanted))) as advance:
            for piece, file in self._opened(wanted):
                slot = slots[piece.parameter]
                _copy(piece, file, slot.storage, *local_rows(slot.tensor))
                advance(self._bytes(piece))

    def read(self, parameter: str, rows: slice | None = None) -> Tensor:
        """Reads one parameter, or some of its rows, in its stored dtype."""
        length, *rest = self._shapes[parameter]
        rows = rows or slice(0, length)
        tensor = torch.empty(rows.stop - rows.start, *rest, dtype=self.dtypes[parameter])
        for piece, file in self._opened([piece for piece in self._pieces if piece.parameter == parameter]):
            _copy(piece, file, dense, tensor, rows)
        return tensor

    def digest(self) -> str:
        """Identifies the config and the weights together. Checkpoints hold it, so it must never change."""
        return _digest({"": json.dumps(self._repository.json(CONFIG), sort_keys=True), **self._samples})

    def weights_digest(self) -> str:
        """Identifies the weights alone, for adapters, which still fit when a config's context length is edited."""
        return _digest(self._samples)

    @cached_property
    def _samples(self) -> dict[str, str]:
        """Hashes each tensor. Three rows of a large one tell models apart, and take only seconds to read."""
        parts = {}
        for piece, file in self._opened(self._pieces):
            stored, length = file.get_slice(piece.key), piece.shape[0]
            sample = [slice(row, row + 1) for row in (0, length // 2, length - 1)]
            if torch.Size(piece.shape).numel() <= _WHOLLY_DIGESTED:
                sample = [slice(0, length)]
            content = torch.cat([stored[rows] for rows in sample]).view(torch.uint8)
            parts[piece.key] = hashlib.sha256(content.numpy().tobytes()).hexdigest()
        return parts

    def _bytes(self, piece: Piece) -> int:
        return torch.Size(piece.shape).numel() * self._stored[piece.key].dtype.itemsize

    def _opened(self, wanted: list[Piece]) -> Iterator[tuple[Piece, Any]]:
        """Yields each piece with its open file, and reopens a file once much of it has been read."""
        runs: dict[tuple[Path, int], list[Piece]] = defaultdict(list)
        read: dict[Path, int] = defaultdict(int)
        for piece in sorted(wanted, key=lambda piece: (self._stored[piece.key].path, piece.key)):
            path = self._stored[piece.key].path
            runs[path, read[path] // _MAPPED_BYTES].append(piece)
            read[path] += self._bytes(piece)
        for (path, _), run in runs.items():
            with open_tensors(path) as file:
                yield from ((piece, file) for piece in run)

    def _files(self, repository: Repository) -> list[str]:
        present = (pair for pair in WEIGHT_FILES.items() if any(map(repository.has, pair)))
        single, index = next(present, (SINGLE_FILE, ""))
        if repository.has(single) or not index:
            return [single]  # if it is absent, fetching it says why
        places = repository.json(index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
            raise ModelError(f"{index} of {self._name} has no valid weight_map. Download it again.")
        self._match(places.keys())
        return sorted({file for key, file in places.items() if self._is_read(key)})

    def _read_header(self, path: Path) -> None:
        with open_tensors(path) as file:
            for key in filter(self._is_read, file.keys()):
                shape, dtype = describe(file, key)
                if key in self._stored:
                    raise ModelError(f"{self._name}: {key} is in both {self._stored[key].path.name} and {path.name}.")
                if isinstance(dtype, str):
                    raise ModelError(
                        f"{self._name}: {key} is stored as {dtype}, which is not supported. "
                        "Use the model's unquantized weights."
                    )
                self._stored[key] = Stored(path, shape, dtype)

    def _is_read(self, key: str) -> bool:
        return not (key.endswith("rotary_emb.inv_freq") or self._is_carried(key))

    def _match(self, keys: Collection[str]) -> list[Piece]:
        """Returns the pieces of the layout that these keys are in, and refuses missing or extra keys."""
        present = set(filter(self._is_read, keys))
        table = min(self._tables, key=lambda table: len(present ^ {piece.key for piece in table}))
        expected = {piece.key for piece in table}
        faults = [
            f"{verb} {some(names)}"
            for verb, names in (("is missing", expected - present), ("has the extra", present - expected - {_HEAD}))
            if names
        ]
        if faults:
            raise ModelError(
                f"The weights of {self._name} do not fit its config.json: the checkpoint {' and '.join(faults)}. "
                "Download it again, or check that both come from the same model."
            )
        return table

    def _check_head_is_tied(self) -> None:
        embedding = next(piece.key for piece in self._pieces if piece.parameter == "embed_tokens.weight")
        with open_tensors(self._stored[_HEAD].path) as one, open_tensors(self._stored[embedding].path) as other:
            if not torch.equal(one.get_tensor(_HEAD), other.get_tensor(embedding)):
                raise ModelError(
                    f"{self._name}: config.json ties {_HEAD} to the embedding, but the checkpoint holds a different "
                    "one. Set tie_word_embeddings to false to use it."
                )


def _digest(parts: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _copy(piece: Piece, file: Any, storage: Storage, local: Tensor, rows: slice) -> None:
    """Reads what the piece has of these rows of its parameter, and no more."""
    if not piece.index:
        if len(local):
            storage.store(local, piece.codec.decode(file.get_slice(piece.key)[rows]))
    elif rows.start <= piece.index[0] < rows.stop:
        storage.store(local[piece.index[0] - rows.start, piece.index[1]], file.get_tensor(piece.key))


def _download(repository: Repository, files: list[str], size: int) -> list[Path]:
    absent = list(filter(repository.must_download, files))
    if absent:
        needed = size * len(absent) // len(files)
        check_disk(needed, repository.folder, f"Downloading {repository.name}", "Point HF_HOME at a larger disk.")
    # A file that cannot be had is reported before any other is downloaded.
    return [repository.fetch(file) for file in sorted(files, key=absent.__contains__)]
