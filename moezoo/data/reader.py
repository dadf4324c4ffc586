"""Reads JSON and JSON Lines, and keeps each record's line number. The content decides which of the two a file is."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moezoo.errors import DataError

_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


def read_values(file: str) -> Iterator[tuple[int, Any]]:
    text = _text(file)
    start = _skip(text, 0)
    line, counted = 1, 0
    try:
        if text.startswith("[", start):
            for position, value in _array(text, start):
                line, counted = line + text.count("\n", counted, position), position
                yield line, value
        elif re.compile(r"\{\s*\n").match(text, start):  # one object, spread over lines
            yield text.count("\n", 0, start) + 1, json.loads(text)
        else:
            yield from _lines(file, text)
    except json.JSONDecodeError as error:
        raise _not_json(file, error.lineno, error) from None
    except (RecursionError, ValueError):
        raise _too_large(file, line) from None


def _lines(file: str, text: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text.split("\n"), 1):  # splitlines would also split at U+2028 inside a string
        try:
            if line.strip():
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise _not_json(file, number, error) from None
        except (RecursionError, ValueError):
            raise _too_large(file, number) from None


def _array(text: str, start: int) -> Iterator[tuple[int, Any]]:
    position = _skip(text, start + 1)
    while not text.startswith("]", position):
        value, end = _DECODER.raw_decode(text, position)
        yield position, value
        position = _skip(text, end)
        if text.startswith(",", position):
            position = _skip(text, position + 1)
        elif not text.startswith("]", position):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
    if (end := _skip(text, position + 1)) < len(text):
        raise json.JSONDecodeError("Extra data", text, end)


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _text(file: str) -> str:
    try:
        content = Path(file).expanduser().read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}. Give a JSON or JSON Lines file.") from error
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(f"{file}, line {line}: this is not UTF-8 text. Save it as JSON Lines in UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text)


def _not_json(file: str, line: int, error: json.JSONDecodeError) -> DataError:
    return DataError(
        f"{file}, line {line}: not valid JSON ({error.msg}, column {error.colno}). "
        "The file must hold one JSON object on each line, or one array of them."
    )


def _too_large(file: str, line: int) -> DataError:
    return DataError(f"{file}, line {line}: the record is nested too deeply, or holds a huge number. Remove it.")
