"""Reads a record's values, however its file spells them."""

import ast
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any

from moezoo.data import json_files
from moezoo.errors import DataError

_MEDIA_KEY = re.compile(r"(input_)?(image|audio|video)s?(_(url|path|file)s?)?|pixel_values(_videos)?")
_ONLY_TEXT = "and only text can be learned. Remove it, if the text makes sense without it."


@lru_cache(1024)
def fold(name: str) -> str:
    """Normalizes the spaces and letter case of a key, a header or a role."""
    return "_".join(name.replace("\ufeff", "").casefold().split())


def text_of(value: Any, place: str) -> str:
    """Returns the text of a string, of a number as it was spelled, or of a list of parts."""
    if isinstance(value, str):
        return value
    if isinstance(value, json_files.Number):
        return value.text
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal | date) and value == value:  # NaN stands for a missing value
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(_part(part, place) for part in value)
    raise DataError(f"{place} must be a string, not {shown(value)}.")


def _part(part: dict[str, Any], place: str) -> str:
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise DataError(f"{place} has a part of type {shown(part['type'])}, {_ONLY_TEXT}")
    refuse_media(part, f"a part of {place}")
    return text_of(part.get("value") if part.get("text") is None else part["text"], f'"text" in {place}')


def refuse_media(value: Mapping[Any, Any], place: str) -> None:
    """Refuses an object that holds an image, a sound or a video, as its text would be learned without them."""
    for key, item in value.items():
        if _MEDIA_KEY.fullmatch(fold(str(key))) and not isinstance(item, int | float) and structured(item):
            raise DataError(f'{place} has an image, a sound or a video in "{key}", {_ONLY_TEXT}')


def is_off(flag: Any) -> bool:
    """Tells whether a flag is false or 0, also as a table's cell spells those."""
    return fold(flag) in ("false", "0", "0.0") if isinstance(flag, str) else flag == 0


def structured(value: Any) -> Any:
    """Parses a list or an object that a table's cell holds as text, in JSON or as pandas writes it."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("[", "{")):
        with suppress(DataError):
            return json_files.parse(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            json_files.check_depth(literal := ast.literal_eval(value.strip()))
            return literal
    return value if value.strip() else None


def shown(value: Any) -> str:
    text = "null" if value is None else repr(value)  # repr escapes control codes
    return text if len(text) <= 80 else f"{text[:77]}..."


def check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"after {text[max(0, error.start - 20) : error.start]!r} comes a byte that the file's encoding does not "
            "have, or half of a \\u surrogate pair. Repair it, save the file as UTF-8, or name its encoding. "
            "That of Excel on Western Windows is --set data.encoding=cp1252."
        ) from None
    return text
