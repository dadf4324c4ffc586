"""`moezoo export`: from a stored result or a checkpoint to a folder for `transformers` or PEFT.

A whole model passes through memory one parameter and one output file at a time.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from moezoo.checkpoints.checkpoint import MODEL_FOLDER, Checkpoint
from moezoo.checkpoints.tensors import Reader
from moezoo.console import warn
from moezoo.errors import ModelError
from moezoo.loading.base_weights import BaseWeights, fetch_weights
from moezoo.loading.blueprint import Blueprint, Vocabulary
from moezoo.methods import method_for
from moezoo.methods.method import Trained
from moezoo.nn.parts import add_patches
from moezoo.run_folder.final import with_card
from moezoo.weights.card import CARD, is_ours, with_licence
from moezoo.weights.carried import Carried
from moezoo.weights.dtypes import DTYPES
from moezoo.weights.export import ExportOptions, write_model
from moezoo.weights.folder import check_destination, result_folder, write_files, write_tensors
from moezoo.weights.merge import merged
from moezoo.weights.repository import ADAPTER_CONFIG, Repository, json_bytes
from moezoo.weights.serving import gpus_to_serve, how_to_serve
from moezoo.weights.source import (
    ADAPTER_FILES,
    BASE_DIGEST_FILE,
    Source,
    adapter_file,
    is_checkpoint,
    licence_files,
    needs_no_base,
    source_with_base,
)
from moezoo.weights.tensor_files import open_tensors
from moezoo.weights.tokenizer_files import portable_tokenizer
from moezoo.weights.tower import stored_tower

_META = torch.device("meta")


def export(name: str, options: ExportOptions, base: str | None) -> None:
    check_destination(options.output, options.overwrite)
    if is_checkpoint(path := Path(name).expanduser()):
        _export_checkpoint(Checkpoint.open(path), options, base)
    elif (source := source_with_base(name, None, base)).adapter and not options.merge:
        _copy_adapter(source, source.adapter, options, is_rebased=base is not None)
    else:
        _export_model(source, options)


def serving_command(folder: str) -> str:
    spec = gpus = None
    with suppress(ModelError):  # an adapter's base need not be at hand
        base = Blueprint(Source(folder).without_adapter(), _META)
        spec, gpus = base.model.spec, gpus_to_serve(base.parameter_count, base.config.num_attention_heads)
    return how_to_serve(folder, spec, gpus)


def _export_model(source: Source, options: ExportOptions) -> None:
    blueprint, card = Blueprint(source, torch.device("cpu")), _own_card(source, source.licence)
    weights = fetch_weights(blueprint)
    metadata = weights.metadata.in_dtype(DTYPES.get(options.dtype or "")).with_files(card)
    read = merged(blueprint.model, partial(weights.read, widened=metadata.dtype), metadata)
    seed = 0 if source.adapter or card else None  # a model that was not tuned here has no small updates to keep
    write_model(blueprint.model.spec, metadata, read, options, seed=seed)
    if source.adapter and source.base.folder.samefile(Path(options.output).expanduser()):
        warn(f"{options.output} was the adapter's base, and now holds the merged model. Use it without the adapter.")


def _copy_adapter(source: Source, adapter: Repository, options: ExportOptions, *, is_rebased: bool) -> None:
    options.check_fits_adapter()
    config, licence = adapter.json(ADAPTER_CONFIG), licence_files(adapter)
    if is_rebased:
        Blueprint(source, _META)  # checks that the adapter fits that base
        config |= {"base_model_name_or_path": source.base.name, "revision": source.base.commit}
    with suppress(ModelError):  # an adapter can be copied without its base
        licence = source.licence
    files = portable_tokenizer(source.files) | licence | _own_card(source, licence)
    files[ADAPTER_CONFIG] = json_bytes(config)
    files |= {BASE_DIGEST_FILE: adapter.read(BASE_DIGEST_FILE)} if adapter.has(BASE_DIGEST_FILE) else {}
    with open_tensors(adapter_file(adapter)) as file:
        tensors = {key: file.get_tensor(key).contiguous().clone() for key in file.keys()}  # noqa: SIM118
    with result_folder(options.output, options.overwrite) as staging:
        write_tensors(staging / ADAPTER_FILES[0], tensors)
        write_files(staging, files)


def _own_card(source: Source, licence: dict[str, bytes]) -> dict[str, bytes]:
    card = (source.adapter or source.base).folder / CARD
    return {CARD: with_licence(card.read_bytes(), licence.get(CARD))} if is_ours(card) else {}


def _export_checkpoint(checkpoint: Checkpoint, options: ExportOptions, base: str | None) -> None:
    manifest, began_from, reader = checkpoint.manifest, checkpoint.manifest.base, Reader(checkpoint.path)
    method = method_for(manifest.recipe)
    blueprint = Blueprint(Source(checkpoint.path / MODEL_FOLDER), torch.device("cpu"))
    if base is not None and not method.FREEZES_BASE and began_from.carried is None:
        raise needs_no_base(str(checkpoint.path))
    fetch = cache(partial(_fetch_base, checkpoint, base, blueprint.model.spec.vocab_size))
    metadata = blueprint.metadata({name: getattr(torch, dtype) for name, dtype in began_from.dtypes.items()})
    metadata = replace(metadata, name=began_from.name, revision=began_from.revision, digest=began_from.weights_digest)
    metadata = with_card(metadata, method, checkpoint.run, manifest.step)
    metadata = replace(metadata, tower=stored_tower(checkpoint.path / MODEL_FOLDER))
    if began_from.carried is not None:
        carried = Carried(began_from.name, began_from.revision, blueprint.config.is_carried, began_from.carried)
        metadata = replace(metadata, carried=carried)
    if base is not None:  # an adapter names its base's new place
        moved = fetch().metadata
        metadata = replace(metadata, name=moved.name, revision=moved.revision)
        metadata = replace(metadata, carried=moved.carried) if metadata.carried and moved.carried else metadata
    method.restore(blueprint.model, reader)
    add_patches(blueprint.model, manifest.patches)
    dtype = DTYPES.get(options.dtype or manifest.recipe.output.dtype)
    trained = Trained(blueprint.model, metadata, reader.weight, lambda: partial(fetch().read, widened=dtype))
    method.write(trained, options)


def _fetch_base(checkpoint: Checkpoint, name: str | None, vocab_size: int) -> BaseWeights:
    """Opens the base that a checkpoint was trained on, and checks that its weights have not changed."""
    began_from, hint = checkpoint.manifest.base, "Name its base with --set model.name=BASE."
    try:
        source = Source(name) if name else Source(began_from.name, revision=began_from.revision)
    except ModelError as error:
        raise ModelError(f"The base of {checkpoint.path} cannot be opened. {hint}\n{error}") from error
    weights = fetch_weights(Blueprint(source, _META, Vocabulary(size=vocab_size)))
    if weights.files.digest() != began_from.digest:
        raise ModelError(
            f"The weights or the config of {source.base.name} are not those that {checkpoint.path} was trained on. "
            + hint
        )
    return weights
