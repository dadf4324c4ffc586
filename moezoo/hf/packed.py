"""Writes a model with packed weights: as its base is stored, or in a format that the user names.

It holds one matrix or one expert in float32 at a time, and one file's tensors.  O outputs, I inputs.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from moezoo.console import say, warn
from moezoo.errors import UsageError
from moezoo.hf.files import STORED_DTYPES
from moezoo.hf.hub import CONFIG
from moezoo.hf.layout import ALL_ROWS, HEAD, Layout, Piece, pieces
from moezoo.hf.metadata import CarriedTensors, ModelMetadata
from moezoo.hf.peft_write import ReadRows
from moezoo.hf.quantization import CONFIG_KEY, QUANTIZATION_FILES, quantized_as
from moezoo.hf.read import WeightFiles
from moezoo.hf.source import PACKED_BASE_FILE
from moezoo.hf.stored import StoredTensors, oriented
from moezoo.hf.tensors import STORED, rounded
from moezoo.hf.write import ExportOptions, finite, open_carried, to_export, write_shards
from moezoo.nn.decoder import Decoder
from moezoo.nn.roles import Role, slots
from moezoo.quant import SCHEMES
from moezoo.quant.rounding import requantize
from moezoo.quant.scheme import Scheme, Shape, Target
from moezoo.spec import ModelSpec

_Matrices = Callable[[slice], tuple[Tensor, Tensor]]  # the tuned and the base's, for some of a tensor's first dimension


class _Output(NamedTuple):
    """Promises some tensors of the result."""

    sizes: Mapping[str, int]
    make: Callable[[], Sequence[Tensor]]


def write_packed(
    spec: ModelSpec,
    metadata: ModelMetadata,
    read: ReadRows,
    read_base: ReadRows,
    base: WeightFiles,
    options: ExportOptions,
) -> None:
    """Writes the parameters that `read` gives in float32. Where they differ from `read_base`, they were tuned."""
    with torch.device("meta"):
        model = Decoder(spec)
    metadata = to_export(metadata, options).without_file(PACKED_BASE_FILE)
    exporter = _Exporter(model, metadata, read, read_base)
    carried = open_carried(spec, metadata)
    metadata, outputs = (
        exporter.as_stored(base, carried)
        if _keeps_scheme(base.stored, options.quantize)
        else exporter.anew(str(options.quantize), carried)
    )
    sizes = {key: size for output in outputs for key, size in output.sizes.items()}
    write_shards(metadata, sizes, chain.from_iterable(output.make() for output in outputs), options)


def _keeps_scheme(base: StoredTensors, quantize: str | None) -> bool:
    """Keeps a base's own scheme if it has the levels that were asked for, as any other would round it a second time."""
    if base.quantization is None or not any(stored.scheme for stored in base.tensors.values()):
        if quantize == STORED:
            raise UsageError(
                f"--quantize {STORED} writes the format of a quantized base, and {base.repository.name} is not "
                "quantized. Choose fp8, mxfp4, nvfp4 or int4."
            )
        return False
    if is_same := quantize == base.quantization.schemes[0].KIND:
        say(f"format    as the base is stored, since that is {quantize} already")
    return is_same or quantize == STORED


class _Exporter:
    def __init__(self, model: Decoder, metadata: ModelMetadata, read: ReadRows, read_base: ReadRows) -> None:
        self._model, self._metadata, self._slots = model, metadata, model.slots()

        def reader(read: ReadRows) -> Callable[[str, int | None], Tensor]:
            return lru_cache(1)(lambda name, row: read(name, ALL_ROWS if row is None else slice(row, row + 1)))

        self._tuned, self._base = reader(read), reader(read_base)
        self._largest = cache(self._largest_of)

    def as_stored(self, base: WeightFiles, carried: CarriedTensors | None) -> tuple[ModelMetadata, list[_Output]]:
        files, outputs = base.stored, []
        for key, (piece, *joined) in groupby(pieces(self._model, base.layout), attrgetter("key")):
            if files.tensors[key].scheme is None:
                outputs.append(self._plain(piece, *joined))
            else:
                outputs.append(_like(files, key, piece.shape, partial(self._matrices, piece)))
        outputs += [_copied(files, key) for key in base.unused]
        if carried:
            outputs += _carried_like(carried, base.carried.fetch() if base.carried else carried.files)
        repository = files.repository
        beside = {file: repository.read(file) for file in filter(repository.has, QUANTIZATION_FILES)}
        config = quantized_as(self._metadata.config, repository.json(CONFIG))
        return replace(self._metadata.with_files(beside), config=config), outputs

    def anew(self, kind: str, carried: CarriedTensors | None) -> tuple[ModelMetadata, list[_Output]]:
        layout = self._metadata.layout
        targets = [each for each in SCHEMES.values() if issubclass(each, Target) and kind == each.KIND]
        target = next((each for each in targets if layout.transposed == each.IS_TRANSPOSED), targets[0])
        if not target.IS_TRANSPOSED:
            layout = replace(layout, stacked=None)
        table = pieces(self._model, layout)
        scheme, packed = self._chosen(target, table)
        if self._model.moes and layout not in self._metadata.layouts:
            warn(
                f"transformers cannot load this family's experts in {kind}, as it reads them only in stacks. "
                "They are written one by one, as other quantizers write them."
            )
        elif kind != "fp8" and any(
            ".conv1d.q." in name or slot.role is Role.TABLE for name, slot in self._slots.items()
        ):
            warn(f"transformers 5.27 cannot load this family in {kind}, as it fails to join tensors. It loads fp8.")
        elif self._model.moes and kind == "nvfp4":
            warn(
                "transformers 5.27 ignores the global scales of NVFP4 experts, and misreads them. Serve this with vLLM."
            )
        outputs = [self._new(piece, scheme) if piece.parameter in packed else self._plain(piece) for piece in table]
        spared = self._spared(packed)
        if carried:
            outputs += [_Output({key: size}, partial(_carried, carried, key)) for key, size in carried.sizes.items()]
            spared |= {key.removesuffix(".weight") for key in carried.sizes if len(carried.shape(key)) > 1}
        config = {**self._metadata.config, CONFIG_KEY: scheme.config(sorted(spared))}
        return replace(self._metadata, config=config), outputs

    def _chosen(self, target: type[Target], table: list[Piece]) -> tuple[Target, set[str]]:
        """Packs an MoE's routed experts: nearly all its weights, and little of the error. Makers do the same.

        In a dense model it packs the MLPs, and each mixer whose sizes allow. Engines need a whole sublayer alike.
        """
        shapes: dict[str, dict[str, Shape]] = {name: {} for name in self._model.sublayers}
        roles = _packed_roles(self._model)
        for piece in table:
            if (slot := self._slots[piece.parameter]).role in roles and _sublayer(slot.name) in shapes:
                shapes[_sublayer(slot.name)][slot.name] = piece.shape if piece.index else slot.shape
        mlps = [name for name, sublayer in self._model.sublayers.items() if sublayer.GROUP == "mlp"]
        needed = {parameter: shape for name in mlps for parameter, shape in shapes[name].items()}
        scheme = target.sized_for(list(needed.values()), self._metadata.dtype)
        if unfit := next((name for name, shape in needed.items() if not scheme.divides(shape)), None):
            inputs = needed[unfit][-1]
            raise UsageError(
                f"{scheme.KIND} has blocks of {scheme.format.block(inputs)} inputs, and {unfit} has {inputs}. "
                "Choose another format, such as fp8."
            )
        return scheme, {name for own in shapes.values() if all(map(scheme.divides, own.values())) for name in own}

    def _spared(self, packed: set[str]) -> set[str]:
        """Names the modules that stay as they are, in each spelling that a loader may have for them."""
        layouts: list[Layout] = list(self._metadata.layouts)
        layouts += [replace(each, prefix=each.causal_prefix) for each in layouts if each.causal_prefix]
        names = [name for name, slot in self._slots.items() if name.endswith(".weight") and len(slot.shape) > 1]
        names = [*(name for name in names if name not in packed), HEAD]
        return {layout.key(name).removesuffix(".weight") for layout in layouts for name in names}

    def _plain(self, piece: Piece, *joined: Piece) -> _Output:
        dtype = self._metadata.dtypes[piece.parameter]

        def make() -> list[Tensor]:
            parts = [rounded(_stored_form(self._tuned, each, ALL_ROWS), dtype, piece.key) for each in (piece, *joined)]
            return [finite(piece.key, torch.cat(parts) if joined else parts[0])]

        return _Output({piece.key: math.prod(piece.shape) * dtype.itemsize}, make)

    def _new(self, piece: Piece, scheme: Scheme) -> _Output:
        parts = scheme.parts(oriented(piece.shape, scheme)).values()
        forms = {key: (part.shape, part.dtypes[0]) for key, part in zip(scheme.keys(piece.key), parts, strict=True)}
        joined = (piece.parameter, piece.index[0]) if piece.index else (_sublayer(piece.parameter), None)
        matrices = partial(self._matrices, piece)
        return _packed(piece.key, piece.shape, scheme, forms, matrices, largest=partial(self._largest, *joined))

    def _matrices(self, piece: Piece, rows: slice) -> tuple[Tensor, Tensor]:
        return _stored_form(self._tuned, piece, rows), _stored_form(self._base, piece, rows)

    def _largest_of(self, name: str, expert: int | None) -> float:
        """Returns the largest magnitude in one expert of a stack, or in all the projections of a sublayer."""
        if expert is None:
            names = [slot.name for slot in slots(self._model.sublayers[name], name) if slot.role is Role.PROJECTION]
            return max(float(self._tuned(each, None).abs().max()) for each in names)
        return float(self._tuned(name, expert).abs().max())


def _packed_roles(model: Decoder) -> tuple[Role, ...]:
    return (Role.EXPERT,) if model.moes else (Role.PROJECTION,)


def _sublayer(parameter: str) -> str:
    return ".".join(parameter.split(".")[:3])


def _stored_form(read: Callable[[str, int | None], Tensor], piece: Piece, rows: slice) -> Tensor:
    """Returns a piece as a checkpoint has it: all of it, or one expert of a stack."""
    if piece.index:
        return read(piece.parameter, piece.index[0])[0, piece.index[1]]
    return piece.codec.encode(read(piece.parameter, rows.start))


def _like(base: StoredTensors, key: str, shape: Shape, matrices: _Matrices) -> _Output:
    """Packs a tensor with the keys, the dtypes and, where they still fit, the scales that the base has for it."""
    stored = base.tensors[key]
    if stored.scheme is None or stored.shape != shape:
        raise UsageError(
            f"{key} has another shape than it has packed in {base.repository.name}, so it cannot be written as it is "
            "stored. Choose another format."
        )
    forms = {entry.key: (entry.shape, STORED_DTYPES[entry.dtype]) for entry in stored.entries}
    return _packed(key, shape, stored.scheme, forms, matrices, kept=lambda rows: base.streamed(key).packed(rows))


def _packed(
    key: str,
    shape: Shape,
    scheme: Scheme,
    forms: Mapping[str, tuple[Shape, torch.dtype]],
    matrices: _Matrices,
    *,
    kept: Callable[[slice], Tensor] | None = None,
    largest: Callable[[], float] = lambda: math.nan,
) -> _Output:
    def matrix(expert: int | None) -> Tensor:
        rows = ALL_ROWS if expert is None else slice(expert, expert + 1)
        both = (finite(key, each.mT if scheme.IS_TRANSPOSED else each).flatten(0, -2) for each in matrices(rows))
        tuned_OI, base_OI = (each.float() for each in both)
        own = kept(slice(*rows.indices(shape[0])[:2])).flatten(0, -2) if kept else None
        try:
            return requantize(scheme, tuned_OI, base_OI, own, largest, zlib.crc32(f"{key} {expert}".encode()))
        except OverflowError:
            raise UsageError(
                f"{key} has grown far past the range of its base's scales. Export without --quantize, delete that "
                f"result's {PACKED_BASE_FILE}, and then export it with --quantize {scheme.KIND}."
            ) from None

    def make() -> list[Tensor]:
        packed = matrix(None) if len(shape) == 2 else torch.stack([matrix(expert) for expert in range(shape[0])])
        parts = zip(scheme.write(packed, oriented(shape, scheme)[-1]), forms.values(), strict=True)
        return [torch.empty(shape, dtype=dtype).copy_(part.reshape(shape)) for part, (shape, dtype) in parts]

    return _Output({key: math.prod(shape) * dtype.itemsize for key, (shape, dtype) in forms.items()}, make)


def _copied(files: StoredTensors, key: str) -> _Output:
    (entry,) = files.tensors[key].entries
    return _Output({key: entry.nbytes}, lambda: [files.streamed(key).whole()])


def _carried(carried: CarriedTensors, key: str) -> list[Tensor]:
    return [carried.tensor(key, carried.files.streamed(key))]


def _carried_like(carried: CarriedTensors, base: StoredTensors) -> Iterator[_Output]:
    """Packs those of the carried tensors that the base packs, as its config says that they are."""
    tuned = lru_cache(1)(lambda key: _carried(carried, key)[0])

    def matrices(key: str, rows: slice) -> tuple[Tensor, Tensor]:
        values = base.streamed(key).values(slice(*rows.indices(len(tuned(key)))[:2]), torch.device("cpu"))
        return tuned(key)[rows], values.to(tuned(key).dtype)

    for key, size in carried.sizes.items():
        if key in base.tensors and base.tensors[key].scheme:
            yield _like(base, key, carried.shape(key), partial(matrices, key))
        else:
            yield _Output({key: size}, partial(_carried, carried, key))
    yield from (_copied(base, key) for key in filter(base.is_for_engines, base.tensors))
