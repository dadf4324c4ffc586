"""Writes a result's model card, and recognises one that the user has not edited."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub as hub

from moezoo.console import warn
from moezoo.recipe import DataFile, Recipe, to_toml

if TYPE_CHECKING:  # `moezoo data` imports this, and must start without torch
    from moezoo.weights.metadata import ModelMetadata

CARD = "README.md"
_MARK = b"<!-- Written by moezoo "
_LICENCE_FIELDS = ("license", "license_name", "license_link")


def is_ours(file: Path) -> bool:
    return file.name == CARD and file.is_file() and _MARK in file.read_bytes()


def is_unedited(file: Path) -> bool:
    return is_ours(file) and _marked(file.read_bytes().rpartition(_MARK)[0]) == file.read_bytes()


def _marked(body: bytes) -> bytes:
    return b"%s%s%08x -->\n" % (body, _MARK, zlib.crc32(body))


def licence_card(file: Path) -> bytes | None:
    """Returns a card that holds only the licence fields of another, or None if that has none."""
    try:
        metadata = hub.metadata_load(file) or {}
    except Exception as error:  # the YAML library's own errors, among others
        warn(f"The metadata of {file} cannot be read, so a result's card will not name its licence: {error}")
        return None
    fields = {key: metadata[key] for key in _LICENCE_FIELDS if _is_text(metadata.get(key))}
    lines = "".join(f"{key}: {json.dumps(value)}\n" for key, value in fields.items())
    return _marked(f"---\n{lines}---\n\n".encode()) if fields else None


def with_licence(card: bytes, licence: bytes | None) -> bytes:
    """Adds the fields of a `licence_card` to one of our cards that names no licence and has not been edited."""
    body = card.rpartition(_MARK)[0]
    if not licence or _marked(body) != card or b"\nlicense" in body.partition(b"\n---\n")[0]:
        return card
    return _marked(licence.partition(b"\n---\n")[0] + body.removeprefix(b"---"))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(each, str) for each in value))


def model_card(
    recipe: Recipe, title: str, metadata: "ModelMetadata", step: int, metrics: list[dict[str, Any]]
) -> bytes:
    """Describes the weights after `step`. A card is meant to be published, so local paths lose their folders."""
    hub_id = metadata.revision and metadata.name
    base = hub_id or Path(metadata.name or "").name
    name = base if recipe.model.name == metadata.name else Path(recipe.model.name or "").name  # an adapter or a folder
    data = {key: _without_folders(getattr(recipe.data, key)) for key in ("train", "eval", "template")}
    public = {
        "model": recipe.model.model_copy(update={"name": name}),
        "data": recipe.data.model_copy(update=data),
        "output": recipe.output.model_copy(update={"dir": None}),
    }
    lines = [
        *["---", *[f"base_model: {json.dumps(base)}"] * bool(hub_id), "pipeline_tag: text-generation"],
        *["tags: [moezoo]", "---", "", f"# {title} of `{base}`", ""],
        *_figures(step, [line for line in metrics if line["step"] <= step]),
        *["", "## Recipe", "", "```toml", to_toml(recipe.model_copy(update=public), {}).strip(), "```", ""],
    ]
    return with_licence(_marked("\n".join([*lines, ""]).encode()), metadata.files.get(CARD))


def _figures(step: int, metrics: list[dict[str, Any]]) -> Iterator[str]:
    yield f"| | |\n| --- | --- |\n| steps | {step:,} |"
    if trained := [line for line in metrics if "loss" in line]:
        yield f"| tokens | {sum(line['tokens'] for line in trained):,} |"
        yield f"| training loss | {trained[0]['loss']:.4f} at the first step, {trained[-1]['loss']:.4f} at the last |"
    if evaluated := [line for line in metrics if "eval_loss" in line]:
        yield f"| evaluation loss | {evaluated[-1]['eval_loss']:.4f} at step {evaluated[-1]['step']:,} |"


def _without_folders(names: Any) -> Any:
    if isinstance(names, tuple):
        return tuple(map(_without_folders, names))
    if isinstance(names, DataFile):
        return names.model_copy(update={"path": _without_folders(names.path)})
    return names if names is None or names.startswith("hf://") else Path(names).name
