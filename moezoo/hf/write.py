"""Writes a model in the Hugging Face format: its family's published layout, in its source's dtypes."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from operator import attrgetter

import torch
from safetensors.torch import save
from torch import Tensor, nn

from moezoo.console import progress, warn
from moezoo.distributed.memory import check_disk, free_memory
from moezoo.distributed.sync import gather, is_first, on_rank_zero, reshard
from moezoo.errors import DivergenceError, ModelError, ResourceError, UsageError
from moezoo.hf.folder import check_destination, result_folder, write_files, write_tensors
from moezoo.hf.hub import CONFIG, GENERATION_CONFIG, INDEX_FILE, SINGLE_FILE, TEMPLATE_FILE, json_bytes
from moezoo.hf.layout import Piece, pieces
from moezoo.hf.metadata import TOWER_FILE, CarriedTensors, ModelMetadata, without_draft_layers
from moezoo.hf.source import Name, generation_config, has_template, has_tower
from moezoo.hf.tensors import rounded
from moezoo.hf.tokenizer_files import portable_tokenizer
from moezoo.nn.decoder import Decoder, unwrap
from moezoo.nn.lora import adapted
from moezoo.nn.roles import slots
from moezoo.spec import ModelSpec

SHARD_BYTES = 4 * 10**9
_NO_TEMPLATE = (
    "The hub could not be asked for the base's chat template, so the result refuses chats. "
    f"Replace its {TEMPLATE_FILE} with the base's, or delete that file if the base has none."
)


@dataclass(frozen=True)
class ExportOptions:
    """Says where a result is written, and in what form."""

    output: Name
    merge: bool = False
    overwrite: bool = False
    dtype: str | None = None
    shard_bytes: int | None = None
    text_only: bool = False
    quantize: str | None = None
    max_memory: float = math.inf  # bytes

    def check_fits_adapter(self) -> None:
        if self.dtype or self.shard_bytes or self.text_only or self.quantize:
            raise UsageError(
                "--quantize, --dtype, --shard-size and --text-only are for a whole model. "
                "Add --merge, or leave them out."
            )


def save_pretrained(model: nn.Module, folder: Name, *, overwrite: bool = False, text_only: bool = False) -> None:
    """Writes the weights, the configs and the tokenizer. With several ranks, every rank calls this.

    A vision tower and layers for multi-token prediction are copied from the base, unless `text_only`.
    """
    decoder = unwrap(model)
    if adapted(decoder):
        raise UsageError("The model has LoRA. Call moezoo.save_adapter, or moezoo.merge_lora before save_pretrained.")
    check_saveable(decoder)
    check_not_packed(decoder)
    options = ExportOptions(folder, overwrite=overwrite, text_only=text_only)
    write_model(decoder.spec, decoder.metadata, partial(gather, decoder), options)


def write_model(
    spec: ModelSpec,
    metadata: ModelMetadata,
    read: Callable[..., Tensor],
    options: ExportOptions,
    *,
    seed: int | None = 0,
    by_rows: bool = False,
) -> None:
    """Writes the parameters that `read` gives by name, holding one of them and one file's tensors at a time.

    Those in float32 are rounded stochastically from `seed`, or to nearest if it is None. With `by_rows`, `read` also
    takes a slice of rows, and experts that are stored one by one are read so, as a stack may be larger than the memory.
    """
    metadata = to_export(metadata, options)
    with torch.device("meta"):
        table = pieces(Decoder(spec), metadata.layout)
    sizes = {piece.key: math.prod(piece.shape) * metadata.dtypes[piece.parameter].itemsize for piece in table}
    tensors = _tensors(table, metadata, read, seed, by_rows)
    carried = on_rank_zero(partial(open_carried, spec, metadata))  # before the others wait in a collective
    stream = chain(map(finite, list(sizes), tensors), carried.read() if carried else ())
    write_shards(metadata, sizes | (carried.sizes if carried else {}), stream, options, lockstep=tensors)


def to_export(metadata: ModelMetadata, options: ExportOptions) -> ModelMetadata:
    metadata = (replace(metadata, carried=None) if options.text_only else metadata).with_tower_merged()
    if metadata.may_lack_template and not has_template(metadata.files):  # with none, chats would pass as plain
        warn(_NO_TEMPLATE)
        metadata = metadata.with_files({TEMPLATE_FILE: f"{{{{ raise_exception({_NO_TEMPLATE!r}) }}}}".encode()})
    return metadata


def write_shards(
    metadata: ModelMetadata,
    sizes: dict[str, int],
    stream: Iterator[Tensor],
    options: ExportOptions,
    *,
    lockstep: Iterable[Tensor] = (),
) -> None:
    """Writes a model's folder, from a tensor for each key of `sizes`. The other ranks run through `lockstep`."""
    folder, overwrite = options.output, options.overwrite
    room = min(options.max_memory, free_memory(torch.device("cpu")))
    fitting = min(SHARD_BYTES, int(room / 4))  # as a file is held whole
    total, shards = sum(sizes.values()), _shards(sizes, options.shard_bytes or fitting)

    def write() -> None:
        with result_folder(folder, overwrite) as staging, progress("writing", total) as advance:
            for number, (file, keys) in enumerate(shards.items(), 1):
                held = {}
                for key in keys:
                    held[key] = next(stream)
                    advance(sizes[key])
                write_tensors(staging / file, held)
                advance(0, f"wrote file {number} of {len(shards)}" * (len(shards) > 1))
            files = model_files(metadata)
            if len(shards) > 1:
                places = {key: file for file, keys in shards.items() for key in keys}
                files[INDEX_FILE] = json_bytes({"metadata": {"total_size": total}, "weight_map": places})
            write_files(staging, files)

    on_rank_zero(lambda: check_disk(total, check_destination(folder, overwrite), "The model", "Free some space."))
    on_rank_zero(write, lockstep=lockstep)


def open_carried(spec: ModelSpec, metadata: ModelMetadata) -> CarriedTensors | None:
    if metadata.carried is None:
        if has_tower(metadata.config):
            warn("The config has a vision tower, for which the model has no weights. Only the text model is written.")
        return None
    try:
        return metadata.carried.open(spec, metadata.dtype)
    except (ModelError, ResourceError) as error:
        part = "vision tower" if has_tower(metadata.config) else "layers for multi-token prediction"
        raise ModelError(
            f"The result needs its base's {part}, so nothing was written: {error}\n"
            "Put the base back, or give moezoo export the run's checkpoint or adapter and --set model.name=BASE. "
            "To do without, add --text-only (text_only=True)."
        ) from error


def check_saveable(model: Decoder) -> None:
    if model.device.type == "meta":
        raise UsageError('A model on the "meta" device has no weights. Load it on a real device first.')
    reshard(model)


def check_not_packed(model: Decoder) -> None:
    if packed := next((slot for slot in slots(model) if slot.is_packed), None):
        raise UsageError(
            f"The model holds only {packed.storage.summary}. Call moezoo.save_adapter, and then merge that into the "
            "originals with: moezoo export ADAPTER --merge --output DIR"
        )


def model_files(metadata: ModelMetadata) -> dict[str, bytes]:
    """Returns the files that a model's folder holds beside its weights."""
    config = dict(metadata.config) if metadata.carried else without_draft_layers(metadata.config)
    tower = {TOWER_FILE: save(dict(metadata.tower))} if metadata.tower else {}
    return {**companion_files(metadata), **tower, CONFIG: json_bytes(config)}


def companion_files(metadata: ModelMetadata) -> dict[str, bytes]:
    generation = json_bytes(generation_config(metadata.files, metadata.config))
    return portable_tokenizer({GENERATION_CONFIG: generation, **metadata.files})


def finite(key: str, tensor: Tensor) -> Tensor:
    if not torch.stack(tensor.aminmax()).isfinite().all():
        raise DivergenceError(f"{key} is not finite in {tensor.dtype}, so nothing was written.")
    return tensor


def _shards(sizes: dict[str, int], shard_bytes: int) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    room = 0
    for key, size in sizes.items():
        if size > room:
            groups.append([])
            room = shard_bytes
        groups[-1].append(key)
        room -= size
    if len(groups) == 1:
        return {SINGLE_FILE: groups[0]}
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": keys for number, keys in enumerate(groups, 1)}


def _tensors(
    table: list[Piece], metadata: ModelMetadata, read: Callable[..., Tensor], seed: int | None, by_rows: bool
) -> Iterator[Tensor]:
    """Yields each piece's tensor, on the rank that writes. The others only help to gather it."""
    for name, group in groupby(table, attrgetter("parameter")):
        for expert, own in groupby(enumerate(group), lambda each: each[1].index[:1] if by_rows else ()):
            held = read(name, slice(expert[0], expert[0] + 1))[0] if expert else read(name)
            for number, piece in own if is_first() else ():
                stored, dtype = piece.codec.encode(held[piece.index[len(expert) :]]), metadata.dtypes[name]
                if seed is None:
                    yield stored.to("cpu", dtype, copy=True).contiguous()
                else:
                    yield rounded(stored, dtype, seed, name, number).cpu()
                del stored  # a view, which would keep the parameter
            del held  # before the next is read
