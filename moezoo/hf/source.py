"""Opens what a name stands for: a model, an adapter that names its base, or a run's folder that holds either."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from moezoo.console import warn
from moezoo.errors import ModelError, UsageError
from moezoo.hf.card import CARD, licence_card
from moezoo.hf.hub import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    INDEX_FILE,
    SINGLE_FILE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    TOOL_TEMPLATE_FILE,
    Repository,
    open_repository,
    parse_object,
)

Name = str | os.PathLike[str]

RECIPE_FILE = "recipe.toml"
CHECKPOINT_MANIFEST = "checkpoint.json"
NAMED_TEMPLATES = "additional_chat_templates"  # a folder of NAME.jinja
# A model's weights, in one file or in shards with an index. Here and in the next, the first is preferred.
WEIGHT_FILES = {SINGLE_FILE: INDEX_FILE, "pytorch_model.bin": "pytorch_model.bin.index.json"}
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
BASE_DIGEST_FILE = "adapter_base.json"  # apart from adapter_config.json, where PEFT warns of keys that it does not know
PACKED_BASE_FILE = "packed_base.json"  # names the quantized checkpoint that a widened model comes from
# What travels with the weights. A checkpoint's Python is not among it.
COMPANION_FILES = (
    "added_tokens.json",
    TEMPLATE_FILE,
    "chat_template.json",
    GENERATION_CONFIG,
    "merges.txt",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    TOKENIZER_CONFIG,
    "vocab.json",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_LICENCE_FILES = r"(?i)(?!.*\.py$)(model[-_])?(licen[cs]e|notice|copying|use_policy)([-_.][\w.-]*)?"


class Source:
    def __init__(
        self, name: Name, *, adapter: Name | None = None, revision: str | None = None, token: str | bool | None = None
    ) -> None:
        self._token = token
        self._named = _open(name, revision, token)
        self.named_is_adapter = self._named.has(ADAPTER_CONFIG) and not _holds_model(self._named)
        self.adapter = self._named if self.named_is_adapter else None
        if adapter is not None:
            if self.named_is_adapter:
                raise UsageError(f"{name} is an adapter already, and only one can be loaded. Give its base instead.")
            self.adapter = _open(adapter, None, token)

    @cached_property
    def base(self) -> Repository:
        if not self.named_is_adapter:
            return self._named
        config = self._named.json(ADAPTER_CONFIG)
        name = config.get("base_model_name_or_path")
        hint = "Name the base with --set model.name=BASE, or load it with adapter=..."
        if not name or not isinstance(name, str):
            raise ModelError(f"The adapter {self._named.name} does not name its base model. {hint}")
        try:
            return open_repository(name, config.get("revision"), self._token)
        except ModelError as error:
            raise ModelError(f"The base of the adapter {self._named.name} cannot be opened. {hint}\n{error}") from error

    def without_adapter(self) -> "Source":
        bare = copy(self)
        bare.adapter = None
        for cached in ("files", "licence"):  # if they were read, they are the adapter's
            vars(bare).pop(cached, None)
        return bare

    def with_files_of(self, other: "Source") -> "Source":
        changed = copy(self)
        changed.files = other.files
        return changed

    @cached_property
    def files(self) -> dict[str, bytes]:
        """Returns the tokenizer and generation files, with the adapter's in place of the base's."""
        own = _companions(self.adapter) if self.adapter else {}
        if {"tokenizer.json", TOKENIZER_CONFIG, GENERATION_CONFIG} <= own.keys():
            return own
        inherited = _companions(self.base)
        if b'"chat_template"' in own.get(TOKENIZER_CONFIG, b""):
            inherited = {name: content for name, content in inherited.items() if not name.endswith(".jinja")}
        return inherited | own

    @cached_property
    def licence(self) -> dict[str, bytes]:
        """Returns the base's licence files and a card with its licence fields, or an adapter's own in their place."""
        return licence_files(self.base) | (licence_files(self.adapter) if self.adapter else {})

    @property
    def processor(self) -> dict[str, bytes]:
        """Returns the files that say how images are prepared for the base's vision tower."""
        names = PROCESSOR_FILES if has_tower(self.base.json(CONFIG)) else ()
        return {file: self.base.read(file) for file in filter(self.base.has, names)}


def source_with_base(name: str, adapter: str | None, base: str | None, revision: str | None = None) -> Source:
    """Opens a source. If `name` is an adapter, `base` takes the place of the base that it names.

    `revision` is of `base` if there is one, and else of `name`.
    """
    source = Source(name, adapter=adapter, revision=None if base else revision)
    if base is None:
        return source
    if adapter or source.adapter is None:
        raise needs_no_base(name)
    return Source(base, adapter=name, revision=revision)


def needs_no_base(name: str) -> UsageError:
    return UsageError(f"model.name names the base of an adapter, and {name} is a whole model. Leave it out.")


def _open(name: Name, revision: str | None, token: str | bool | None) -> Repository:
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"A model is named by a hub id or a folder, not by a {type(name).__name__}.")
    folder = Path(name).expanduser()
    if revision and folder.is_dir():
        warn(f"The revision {revision} does not apply, as {name} is a folder and not a hub id.")
    if not ((folder / CONFIG).exists() or (folder / ADAPTER_CONFIG).exists()):
        if (folder / "final").is_dir():
            name = folder = folder / "final"
        elif is_checkpoint(folder):
            command = shlex.join(["moezoo", "export", str(folder), "--output", "DIR"])
            raise ModelError(f"{name} is a run's checkpoint. Convert it with: {command}")
        elif (folder / RECIPE_FILE).exists():
            raise ModelError(
                f"The run in {name} has no final/ folder: it is still training, or it stopped early. Give moezoo eval "
                f"or moezoo export a folder in {folder / 'checkpoints'}, or finish it with: {resume_command(folder)}"
            )
    is_final = folder.name == "final" and folder.is_dir() and (folder.parent / RECIPE_FILE).exists()
    if is_final and (fault := fault_in_result(folder)):
        raise ModelError(
            f"{folder} is damaged: {fault}. Copy it again, give moezoo export a folder in "
            f"{folder.parent / 'checkpoints'}, or write it anew with: {resume_command(folder.parent)}"
        )
    return open_repository(os.fspath(name), revision, token)


def resume_command(run: Path) -> str:
    return shlex.join(["moezoo", "train", str(run / RECIPE_FILE), "--output", str(run), "--resume"])


def fault_in_result(folder: Path) -> str | None:
    """Names a file of a result that is cut short or cannot be parsed."""
    names = (CONFIG, ADAPTER_CONFIG, INDEX_FILE, BASE_DIGEST_FILE, PACKED_BASE_FILE, *COMPANION_FILES)
    for file in sorted(folder.iterdir()):
        try:
            if file.suffix == ".safetensors":
                safe_open(file, framework="numpy")  # checks the header against the file's length
            elif file.suffix == ".json" and file.name in names:
                json.loads(file.read_bytes())
        except (SafetensorError, ValueError, RecursionError):
            return f"{file.name} is truncated or not valid"
    return None


def is_checkpoint(folder: Path) -> bool:
    """Returns whether a folder is a run's checkpoint, whole or not."""
    return not (folder / CONFIG).exists() and ((folder / CHECKPOINT_MANIFEST).exists() or any(folder.glob("*.distcp")))


def _holds_model(repository: Repository) -> bool:
    """Tells whether it has a config and weights. Some trainers leave their base's config.json beside an adapter."""
    return repository.has(CONFIG) and any(map(repository.has, (*WEIGHT_FILES, *WEIGHT_FILES.values())))


def adapter_file(adapter: Repository) -> Path:
    return adapter.fetch(next(filter(adapter.has, ADAPTER_FILES), ADAPTER_FILES[0]))


def licence_files(repository: Repository) -> dict[str, bytes]:
    files = {file: repository.read(file) for file in _matching(repository, _LICENCE_FILES, "LICENSE")}
    card = licence_card(repository.fetch(CARD)) if repository.has(CARD) else None
    return files | ({CARD: card} if card else {})


def has_template(files: Mapping[str, bytes]) -> bool:
    return TEMPLATE_FILE in files or b'"chat_template"' in files.get(TOKENIZER_CONFIG, b"")


def _companions(repository: Repository) -> dict[str, bytes]:
    templates = _matching(repository, rf"{NAMED_TEMPLATES}/[^/]+\.jinja", TOOL_TEMPLATE_FILE)
    return {file: repository.read(file) for file in (*filter(repository.has, COMPANION_FILES), *templates)}


def _matching(repository: Repository, pattern: str, usual: str) -> list[str]:
    """Returns the files that match. A mirror may not list its files, so the `usual` one is asked for by name."""
    folder = repository.folder
    paths = (path for path in (*folder.glob("*"), *folder.glob(f"{NAMED_TEMPLATES}/*")) if path.is_file())
    names = {*repository.remote, *(path.relative_to(folder).as_posix() for path in paths)}
    matches = sorted(name for name in names if re.fullmatch(pattern, name))
    return matches or list(filter(repository.has, [usual]))


# The settings in config.json and generation_config.json.


TEXT = "text_config"
_OUTER = ("dtype", "torch_dtype", "tie_word_embeddings", "bos_token_id", "eos_token_id")


def text_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the text model's settings, with those that the whole model overrides."""
    if not isinstance(config.get(TEXT), dict):
        return dict(config)
    outer = {key: config[key] for key in _OUTER if config.get(key) is not None}
    inner = {key: value for key, value in config[TEXT].items() if key != "dtype" or "torch_dtype" not in outer}
    return inner | outer


def edited_config(config: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    """Returns a config with these settings of the text model changed. A dtype is also the whole model's."""
    is_nested = isinstance(config.get(TEXT), dict)
    own = {key: value for key, value in changes.items() if not is_nested or key in config or key == "torch_dtype"}
    if "dtype" in config and "torch_dtype" in own:
        own["dtype"] = own["torch_dtype"]
    return {**config, **own} | ({TEXT: edited_config(config[TEXT], **changes)} if is_nested else {})


def has_tower(config: Mapping[str, Any]) -> bool:
    return bool(config.get("vision_config") or config.get("audio_config"))


def generation_config(files: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a model's generation settings, or the token ids of its config.json if it has no file of them."""
    if GENERATION_CONFIG in files:
        return parse_object(files[GENERATION_CONFIG], GENERATION_CONFIG)
    settings = text_settings(config)
    return {key: settings[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in settings}


def stop_tokens(settings: Mapping[str, Any]) -> list[int]:
    stops = settings.get("eos_token_id")
    listed = [] if stops is None else stops if isinstance(stops, list) else [stops]
    if not all(isinstance(token, int) for token in listed):
        raise ModelError(f"The model's eos_token_id must be a token id or a list of them, not {stops!r}. Correct it.")
    return listed
