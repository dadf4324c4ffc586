"""Marks a model card as ours, recognises one that the user has not edited, and carries its licence over."""

import json
import zlib
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from moezoo.console import warn

CARD = "README.md"
_MARK = b"<!-- Written by moezoo "
_LICENCE_FIELDS = ("license", "license_name", "license_link")


def is_ours(file: Path) -> bool:
    return file.name == CARD and file.is_file() and _MARK in file.read_bytes()


def is_unedited(file: Path) -> bool:
    return is_ours(file) and marked_card(file.read_bytes().rpartition(_MARK)[0]) == file.read_bytes()


def marked_card(body: bytes) -> bytes:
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
    return marked_card(f"---\n{lines}---\n\n".encode()) if fields else None


def with_licence(card: bytes, licence: bytes | None) -> bytes:
    """Adds the fields of a `licence_card` to one of our cards that names no licence and has not been edited."""
    body = card.rpartition(_MARK)[0]
    if not licence or marked_card(body) != card or b"\nlicense" in body.partition(b"\n---\n")[0]:
        return card
    return marked_card(licence.partition(b"\n---\n")[0] + body.removeprefix(b"---"))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(each, str) for each in value))
