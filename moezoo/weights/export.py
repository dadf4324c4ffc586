"""Writing a model in the Hugging Face format: its family's published layout, in its source's dtypes."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor, nn

from moezoo.errors import UsageError
from moezoo.nn.decoder import Decoder, unwrap
from moezoo.nn.lora import adapted
from moezoo.weights.capacity import check_disk
from moezoo.weights.checkpoint import INDEX_FILE, SINGLE_FILE
from moezoo.weights.folder import check_destination, staged, write_files, write_tensors
from moezoo.weights.origin import GENERATION_CONFIG, Origin, generation_config
from moezoo.weights.pieces import Piece, pieces
from moezoo.weights.repository import CONFIG, json_bytes, parse_object
from moezoo.weights.shards import on_first_rank, reshard, whole
from moezoo.weights.source import Name

SHARD_BYTES = 4 * 10**9


def save_pretrained(model: nn.Module, folder: Name, *, overwrite: bool = False) -> None:
    """Writes the weights, the configs and the tokenizer. With several ranks, every rank calls this."""
    decoder = unwrap(model)
    if adapted(decoder):
        raise UsageError("The model has LoRA. Call moezoo.save_adapter, or moezoo.merge_lora before save_pretrained.")
    check_saveable(decoder)
    origin: Origin = decoder.origin
    with torch.device("meta"):
        table = pieces(Decoder(decoder.spec), origin.layout)  # the live model's names may carry wrappers' prefixes
    sizes = [torch.Size(piece.shape).numel() * origin.dtypes[piece.parameter].itemsize for piece in table]
    shards = _shards(table, sizes)
    tensors = _tensors(decoder, table)

    def write() -> None:
        with staged(folder, overwrite) as staging:
            for file, keys in shards.items():
                write_tensors(staging / file, {key: next(tensors) for key in keys})
            files = {**companion_files(origin), CONFIG: json_bytes(dict(origin.config))}
            if len(shards) > 1:
                places = {key: file for file, keys in shards.items() for key in keys}
                files[INDEX_FILE] = json_bytes({"metadata": {"total_size": sum(sizes)}, "weight_map": places})
            write_files(staging, files)

    on_first_rank(lambda: check_disk(sum(sizes), check_destination(folder, overwrite), "The model", "Free some space."))
    on_first_rank(write, lockstep=tensors)


def check_saveable(model: Decoder) -> None:
    if model.device.type == "meta":
        raise UsageError('A model on the "meta" device has no weights. Load it on a real device first.')
    reshard(model)


def companion_files(origin: Origin) -> dict[str, bytes]:
    files = {GENERATION_CONFIG: json_bytes(generation_config(origin.files, origin.config)), **origin.files}
    if b'"auto_map"' in files.get("tokenizer_config.json", b""):  # it points at Python files, which are not exported
        config = parse_object(files["tokenizer_config.json"], "tokenizer_config.json")
        files["tokenizer_config.json"] = json_bytes({key: config[key] for key in config if key != "auto_map"})
    return files


def _shards(table: list[Piece], sizes: list[int]) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    room = 0
    for piece, size in zip(table, sizes, strict=True):
        if size > room:
            groups.append([])
            room = SHARD_BYTES
        groups[-1].append(piece.key)
        room -= size
    if len(groups) == 1:
        return {SINGLE_FILE: groups[0]}
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": keys for number, keys in enumerate(groups, 1)}


def _tensors(model: Decoder, table: list[Piece]) -> Iterator[Tensor]:
    """Each piece's tensor, with one parameter gathered at a time."""
    for name, group in groupby(table, attrgetter("parameter")):
        parameter = whole(attrgetter(name)(model))  # wrappers pass attributes through
        for piece in group:
            yield parameter[piece.index].to("cpu", model.origin.dtypes[name], copy=True).contiguous()
