"""Exports a stored result or a checkpoint to a folder for `transformers` or PEFT, and says how to serve it.

A whole model passes through memory one parameter and one output file at a time.
"""

import json
import re
import shlex
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path

import torch

from moezoo.checkpoint import MODEL_FOLDER, Checkpoint, TensorReader
from moezoo.console import warn
from moezoo.errors import ModelError, UsageError
from moezoo.hf.card import CARD, is_ours, with_licence
from moezoo.hf.files import open_tensors
from moezoo.hf.folder import check_destination, result_folder, write_files, write_tensors
from moezoo.hf.hub import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Repository, json_bytes, open_repository
from moezoo.hf.metadata import Carried, ModelMetadata, stored_tower
from moezoo.hf.packed import write_packed
from moezoo.hf.peft_write import ReadRows, merged
from moezoo.hf.read import WeightFiles
from moezoo.hf.source import (
    ADAPTER_FILES,
    BASE_DIGEST_FILE,
    PACKED_BASE_FILE,
    RECIPE_FILE,
    Source,
    adapter_file,
    is_checkpoint,
    licence_files,
    needs_no_base,
    source_with_base,
)
from moezoo.hf.tensors import DTYPES
from moezoo.hf.tokenizer_files import portable_tokenizer
from moezoo.hf.write import ExportOptions, write_model
from moezoo.load.from_checkpoint import fetch_base, open_base
from moezoo.load.meta_model import BaseWeights, MetaModel, Vocabulary, fetch_weights
from moezoo.methods import method_for
from moezoo.methods.method import Trained
from moezoo.nn.lora import adapted, add_patches
from moezoo.recipe import Recipe
from moezoo.run.result import with_card
from moezoo.spec import MambaSpec, ModelSpec

_META = torch.device("meta")
_GPU_BYTES = 60 * 10**9  # of an 80 GB GPU, what the weights may take beside the KV cache
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM's --max-lora-rank takes


def export(name: str, options: ExportOptions, base: str | None) -> None:
    check_destination(options.output, options.overwrite)
    if is_checkpoint(path := Path(name).expanduser()):
        _export_checkpoint(Checkpoint.open(path), options, base)
    elif options.quantize and (source := Source(name)).adapter is None:
        _pack_whole_model(source, options, base)
    elif (source := source_with_base(name, None, base)).adapter and not options.merge:
        _copy_adapter(source, source.adapter, options, is_rebased=base is not None)
    else:
        _export_model(source, options)


def _open_model(source: Source, options: ExportOptions) -> tuple[BaseWeights, ModelMetadata]:
    weights = fetch_weights(MetaModel(source, torch.device("cpu")))
    card = _own_card(source, source.licence)
    return weights, weights.metadata.in_dtype(DTYPES.get(options.dtype or "")).with_files(card)


def _export_model(source: Source, options: ExportOptions) -> None:
    weights, metadata = _open_model(source, options)
    model = weights.meta_model.model
    if options.quantize:
        read = merged(model, _exact(weights), metadata.in_dtype(torch.float32))
        write_packed(model.spec, metadata, read, *_before_tuning(weights), options)
    else:
        # A model that was not tuned here has no small updates to keep.
        seed = 0 if source.adapter or is_ours(source.base.folder / CARD) else None
        read = merged(model, partial(weights.read, widened=metadata.dtype), metadata)
        write_model(model.spec, metadata, read, options, seed=seed, by_rows=True)
    if source.adapter and source.base.folder.samefile(Path(options.output).expanduser()):
        warn(f"{options.output} was the adapter's base, and now holds the merged model. Use it without the adapter.")


def _exact(weights: BaseWeights) -> ReadRows:
    return partial(weights.read, widened=torch.float32)


def _pack_whole_model(source: Source, options: ExportOptions, base_name: str | None) -> None:
    """Packs a model that holds its own weights. Its update is its difference from the quantized model it comes from."""
    weights, metadata = _open_model(source, options)
    named = Source(base_name) if base_name else None
    if named is None and PACKED_BASE_FILE not in metadata.files:
        named = _base_of_run(source.base.folder)
    before = _before_tuning(weights, fetch_weights(MetaModel(named, _META)) if named else None)
    write_packed(weights.meta_model.model.spec, metadata, _exact(weights), *before, options)


def _before_tuning(weights: BaseWeights, base: BaseWeights | None = None) -> tuple[ReadRows, WeightFiles]:
    """Returns the weights that an update is measured from: those of `base`, or of a widened model's packed base.

    A widened model still lies next to the levels of that one, however many runs have tuned it since.
    """
    repository = weights.meta_model.source.base
    if base is None and not weights.files.packed and repository.has(PACKED_BASE_FILE):
        base = _packed_base(repository)
    if base is None:
        return _exact(weights), weights.files
    if _projections(base) != _projections(weights):
        raise UsageError(f"{base.metadata.name} is not the base of {repository.name}: their weights differ in shape.")
    # The weights that did not train were rounded to the model's dtype when it was written.
    return partial(base.read, widened=torch.float32 if weights.files.packed else weights.metadata.dtype), base.files


def _packed_base(widened: Repository) -> BaseWeights:
    record = widened.json(PACKED_BASE_FILE)
    try:
        base = fetch_weights(MetaModel(Source(str(record.get("name")), revision=record.get("revision")), _META))
        if base.metadata.digest != record.get("weights_digest"):
            raise ModelError("Its weights have changed.")
    except ModelError as error:
        raise ModelError(
            f"{widened.name} was widened from {record.get('name')}, and packing it without that model would undo its "
            f"tuning. Put it back, or write its new place in {widened.folder / PACKED_BASE_FILE}.\n{error}"
        ) from error
    return base


def _base_of_run(final: Path) -> Source | None:
    """Finds the base of a stored run whose result does not name it."""
    if final.name == "final" and (recipe := final.parent / RECIPE_FILE).exists():
        with suppress(ModelError):
            settings = Recipe.load(recipe).model
            return Source(settings.name or "", revision=settings.revision)
    return None


def _projections(weights: BaseWeights) -> dict[str, tuple[int, ...]]:
    return {slot.name: slot.shape for slot in weights.meta_model.model.quantizable()}


def _copy_adapter(source: Source, adapter: Repository, options: ExportOptions, *, is_rebased: bool) -> None:
    options.check_fits_adapter()
    config, licence = adapter.json(ADAPTER_CONFIG), licence_files(adapter)
    if is_rebased:
        MetaModel(source, _META)  # checks that the adapter fits that base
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
    manifest, began_from, reader = checkpoint.manifest, checkpoint.manifest.base, TensorReader(checkpoint.path)
    method = method_for(manifest.recipe)
    meta_model = MetaModel(Source(checkpoint.path / MODEL_FOLDER), torch.device("cpu"))
    needs_base = method.FREEZES_BASE or meta_model.model.fixed or options.quantize
    if base is not None and not needs_base and began_from.carried is None:
        raise needs_no_base(str(checkpoint.path))
    fetch = cache(partial(_fetch_base, checkpoint, base, meta_model.model.spec.vocab_size))
    metadata = meta_model.metadata({name: getattr(torch, dtype) for name, dtype in began_from.dtypes.items()})
    metadata = replace(metadata, name=began_from.name, revision=began_from.revision, digest=began_from.weights_digest)
    metadata = with_card(metadata, method, checkpoint.run, manifest.step)
    metadata = replace(metadata, tower=stored_tower(checkpoint.path / MODEL_FOLDER))
    if began_from.carried is not None:
        carried = Carried(began_from.name, began_from.revision, meta_model.config.is_carried, began_from.carried)
        metadata = replace(metadata, carried=carried)
    if base is not None:  # an adapter names its base's new place
        moved = fetch().metadata
        metadata = replace(metadata, name=moved.name, revision=moved.revision)
        metadata = replace(metadata, carried=moved.carried) if metadata.carried and moved.carried else metadata
    method.restore(meta_model.model, reader)
    add_patches(meta_model.model, manifest.patches)
    dtype = torch.float32 if options.quantize else DTYPES.get(options.dtype or manifest.recipe.output.dtype)
    read = lru_cache(1)(reader.weight) if options.quantize else reader.weight  # it asks for one expert at a time
    trained = Trained(meta_model.model, metadata, read, lambda: partial(fetch().read, widened=dtype))
    if options.quantize and (options.merge or not adapted(trained.model)):
        tuned = method.whole_model(trained, metadata.in_dtype(dtype))
        metadata = method.output_metadata(trained, options)
        write_packed(trained.model.spec, metadata, tuned, *_before_tuning(fetch()), options)
    else:
        method.write(trained, options)


def _fetch_base(checkpoint: Checkpoint, name: str | None, vocab_size: int) -> BaseWeights:
    return fetch_base(checkpoint, MetaModel(open_base(checkpoint, name), _META, Vocabulary(size=vocab_size)))


# The command that serves an export with vLLM, from a reading of the loader in vLLM 0.35.


def serving_command(folder: str) -> str:
    spec = gpus = None
    with suppress(ModelError):  # an adapter's base need not be at hand
        base = MetaModel(Source(folder).without_adapter(), _META)
        size = base.bytes_in(torch.bfloat16, base.packed)
        spec, gpus = base.model.spec, gpus_to_serve(size, base.config.num_attention_heads)
    return how_to_serve(folder, spec, gpus)


def gpus_to_serve(size: int, heads: int) -> int:
    """Returns the fewest 80 GB GPUs that hold weights of this size. vLLM needs their number to divide the heads."""
    counts = [2**power for power in range(heads.bit_length()) if heads % 2**power == 0]
    return next((count for count in counts if size <= count * _GPU_BYTES), counts[-1])


def how_to_serve(folder: str, spec: ModelSpec | None, gpus: int | None) -> str:
    """Returns a shell command. Without the model's `spec` and `gpus`, it has a placeholder for their number."""
    result = open_repository(folder)
    folder = result.name if folder.startswith(("~", "-")) else folder  # quoted, those would not be read as paths
    options = ["--tensor-parallel-size", str(gpus or "GPUS")]
    if result.has(GENERATION_CONFIG):  # it has the token on which the trained answers end
        options += ["--generation-config", f"./{folder}" if folder in ("auto", "vllm") else folder]
    if result.has(CONFIG):
        return shlex.join(["vllm", "serve", folder, *options])
    config = result.json(ADAPTER_CONFIG)
    ranks = [config.get("r"), *dict(config.get("rank_pattern") or {}).values()]
    room = next((most for most in _RANKS if all(isinstance(rank, int) and rank <= most for rank in ranks)), None)
    if found := _obstacles(result, spec, gpus) + [f"a rank over {_RANKS[-1]}"] * (room is None):
        merge = shlex.join(["moezoo", "export", folder, "--merge", "--output", "DIR"])
        return f"only when merged, as vLLM refuses or misreads an adapter with {' or '.join(found)}: {merge}"
    command = ["vllm", "serve", str(config.get("base_model_name_or_path") or "BASE")]
    command += ["--revision", str(config["revision"])] if config.get("revision") else []
    command += ["--tokenizer", folder] if result.has("tokenizer_config.json") else []  # it has the trained template
    command += ["--enable-lora", "--max-lora-rank", str(room), *options]
    module = {"name": Path(result.name).name, "path": folder}
    if any("experts" in target for target in config.get("target_parameters") or ()):
        stacked = json.dumps(module | {"is_3d_lora_weight": True})
        return shlex.join([*command, "--enable-mixed-moe-lora-format", "--lora-modules", stacked])
    is_plain = not set(folder) & set(",=")
    return shlex.join([*command, "--lora-modules", "=".join(module.values()) if is_plain else json.dumps(module)])


def _obstacles(adapter: Repository, spec: ModelSpec | None, gpus: int | None) -> list[str]:
    """Names what vLLM refuses in an adapter, leaves out, or puts in the wrong place."""
    config = adapter.json(ADAPTER_CONFIG)
    with open_tensors(adapter_file(adapter)) as file:
        modules = {key.partition(".lora_")[0] for key in file.keys()}  # noqa: SIM118

    def adapts(pattern: str) -> bool:
        return any(re.search(rf"\.({pattern})$", module) for module in modules)

    stacks = {target.rpartition(".")[2] for target in config.get("target_parameters") or ()}
    # vLLM gives each GPU one stretch of B. Where the GPUs cannot share out Mamba's groups, a GPU's rows are others.
    divides_groups = spec and gpus and all(mamba.groups % gpus == 0 for mamba in spec.bodies(MambaSpec))
    obstacles = {
        "whole modules": config.get("modules_to_save"),
        "trained tokens": config.get("trainable_token_indices"),
        "DoRA": config.get("use_dora"),
        "biases": config.get("lora_bias") or config.get("bias", "none") != "none",
        "LoRA on routers": adapts(r"gate|router|router\.(layer|proj)"),
        "LoRA on a vision tower": adapts(r"(visual|vision_tower|embed_vision|audio_tower|embed_audio)\..*"),
        "stacked experts that lack a gate's or a down projection's factors": adapts("experts")
        and not {"gate_up_proj", "down_proj"} <= stacks,
        "LoRA on joined input projections, on several GPUs": (gpus != 1 and adapts("in_proj_qkvz|in_proj_ba"))
        or (not divides_groups and adapts("in_proj")),
    }
    return [obstacle for obstacle, is_there in obstacles.items() if is_there]
