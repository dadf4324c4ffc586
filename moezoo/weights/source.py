"""What a name stands for: a model, an adapter that names its base, or a run's folder that holds either."""

import os
from copy import copy
from functools import cached_property
from pathlib import Path

from moezoo.errors import ModelError, UsageError
from moezoo.weights.repository import ADAPTER_CONFIG, CONFIG, Repository, open_repository

Name = str | os.PathLike[str]

CHECKPOINT_MANIFEST = "checkpoint.json"
TEMPLATE_FILE = "chat_template.jinja"
# What travels with the weights. A checkpoint's Python is not among it.
COMPANION_FILES = (
    "added_tokens.json",
    TEMPLATE_FILE,
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


class Source:
    def __init__(
        self, name: Name, *, adapter: Name | None = None, revision: str | None = None, token: str | bool | None = None
    ) -> None:
        self._token = token
        self._named = _open(name, revision, token)
        self._named_is_adapter = self._named.has(ADAPTER_CONFIG) and not self._named.has(CONFIG)
        self.adapter = self._named if self._named_is_adapter else None
        if adapter is not None:
            if self._named_is_adapter:
                raise UsageError(f"{name} is an adapter already, and only one can be loaded. Give its base instead.")
            self.adapter = _open(adapter, None, token)

    @cached_property
    def base(self) -> Repository:
        if not self._named_is_adapter:
            return self._named
        config = self._named.json(ADAPTER_CONFIG)
        name, hint = (
            config.get("base_model_name_or_path"),
            "Name the base with --set model.name=BASE, or load it with adapter=...",
        )
        if not name or not isinstance(name, str):
            raise ModelError(f"The adapter {self._named.name} does not name its base model. {hint}")
        try:
            return open_repository(name, config.get("revision"), self._token)
        except ModelError as error:
            raise ModelError(f"The base of the adapter {self._named.name} cannot be opened. {hint}\n{error}") from error

    def without_adapter(self) -> "Source":
        bare = copy(self)
        bare.adapter = None
        vars(bare).pop("files", None)  # if they were read, they are the adapter's
        return bare

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The tokenizer and generation files, with the adapter's in place of the base's."""
        own = _companions(self.adapter) if self.adapter else {}
        if {"tokenizer.json", "tokenizer_config.json", "generation_config.json"} <= own.keys():
            return own
        inherited = _companions(self.base)
        if b'"chat_template"' in own.get("tokenizer_config.json", b""):
            inherited.pop(TEMPLATE_FILE, None)
        return inherited | own


def rebased(name: str, adapter: str | None, base: str | None) -> Source:
    """A source whose base, if `name` is an adapter, may be given in place of the one that it names."""
    source = Source(name, adapter=adapter)
    if base is None:
        return source
    if adapter or source.adapter is None:
        raise needs_no_base(name)
    return Source(base, adapter=name)


def needs_no_base(name: str) -> UsageError:
    return UsageError(f"model.name names the base of an adapter, and {name} is a whole model. Leave it out.")


def is_checkpoint(folder: Path) -> bool:
    """Whether it is a run's checkpoint, whole or not."""
    return not (folder / CONFIG).exists() and ((folder / CHECKPOINT_MANIFEST).exists() or any(folder.glob("*.distcp")))


def _companions(repository: Repository) -> dict[str, bytes]:
    return {file: repository.read(file) for file in COMPANION_FILES if repository.has(file)}


def _open(name: Name, revision: str | None, token: str | bool | None) -> Repository:
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"A model is named by a hub id or a folder, not by a {type(name).__name__}.")
    folder = Path(name).expanduser()
    if not ((folder / CONFIG).exists() or (folder / ADAPTER_CONFIG).exists()):
        if (folder / "final").is_dir():
            name = folder / "final"
        elif is_checkpoint(folder):
            raise ModelError(f"{name} is a run's checkpoint. Convert it with: moezoo export {name} --output DIR")
        elif (folder / "recipe.toml").exists():
            raise ModelError(
                f"The run in {name} has no final/ folder: it is still training, or it stopped early. Finish it with "
                f"moezoo train --resume, or give moezoo export one of the folders in {folder / 'checkpoints'}."
            )
    return open_repository(os.fspath(name), revision, token)
