"""Cuts JSON Lines, or JSON, into the text of each record, without holding the file. `parse` reads one.

`json.load` needs six times the file's size in memory, and ijson gives no line numbers and refuses pandas's NaN.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import IO, Any

from moezoo.errors import DataError

MOST_CHARACTERS = 2**24  # in one record
MOST_DEPTH = 100
TOO_LARGE = f"the record has over {MOST_CHARACTERS:,} characters. Split it, or check the line ends and the quotes."
_TOO_DEEP = f"the record is nested over {MOST_DEPTH} deep, or holds a huge number."
_SPACE = re.compile(r"[\s\ufeff]*")


class Number(float):
    """Keeps a float's spelling for where text is expected, as 1.50 is not 1.5 there."""

    def __init__(self, text: str) -> None:
        self.text = text


# Control characters such as a raw tab are let through. pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(
    parse_float=Number, parse_constant=lambda name: None if name == "NaN" else float(name), strict=False
)


def parse(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise DataError(_not_json(error)) from None
    except (RecursionError, ValueError):
        raise DataError(_TOO_DEEP) from None
    if text.count("[") + text.count("{") > MOST_DEPTH:
        check_depth(value)
    return value


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [item for items in inner for item in items]):
            return
    raise DataError(_TOO_DEEP)


def bounded_lines(text: IO[str]) -> Iterator[str | None]:
    """Yields each line, or None for one that is too long, which is never held in memory."""
    while line := text.readline(MOST_CHARACTERS + 1):
        is_whole = line.endswith("\n") or len(line) <= MOST_CHARACTERS
        yield line if is_whole else None
        while not is_whole and line and not line.endswith("\n"):
            line = text.readline(MOST_CHARACTERS)


def lines(text: IO[str]) -> Iterator[tuple[int, str | DataError]]:
    for number, line in enumerate(bounded_lines(text), 1):
        if line is None:
            yield number, DataError(TOO_LARGE)
        elif record := line.lstrip("\ufeff").strip().removesuffix(","):  # files joined end to end keep their marks
            yield number, record


def first_keys(start: str) -> tuple[str, ...]:
    """Returns the keys of the object that opens an array, or its first key if the text ends within it."""
    if not (opening := re.match(r'[\s\ufeff]*\[\s*(\{)\s*"(\w*)', start)):
        return ()
    try:
        return tuple(_DECODER.raw_decode(start, opening.start(1))[0])
    except (ValueError, RecursionError):
        return (opening[2],)


def values(text: IO[str], split_arrays: bool) -> Iterator[tuple[int, str]]:
    """Yields each JSON value with its line. A syntax error ends the file, as the next value cannot be found."""
    window = _Window(text)
    while first := window.peek():
        if first != "[" or not split_arrays:
            yield window.take_value()
            continue
        window.advance(1)
        while window.peek() != "]":
            yield window.take_value()
            if window.peek() == ",":
                window.advance(1)
            elif window.peek() != "]":
                raise DataError("not valid JSON (expecting ',' or ']').", line=window.line)
        window.advance(1)


class _Window:
    def __init__(self, text: IO[str]) -> None:
        self._text, self._held, self._at, self.line = text, "", 0, 1

    def peek(self) -> str:
        """Goes to the next character that is not a space, and returns it."""
        while True:
            space = _SPACE.match(self._held, self._at)
            self.advance(len(space[0]) if space else 0)
            if self._at < len(self._held) or not self._read_on():
                return self._held[self._at : self._at + 1]

    def advance(self, length: int) -> None:
        self.line += self._held.count("\n", self._at, self._at + length)
        self._at += length

    def take_value(self) -> tuple[int, str]:
        while True:
            fault, end = None, math.inf
            try:
                end = _DECODER.raw_decode(self._held, self._at)[1]
            except json.JSONDecodeError as error:
                fault = DataError(_not_json(error), line=self.line + self._held.count("\n", self._at, error.pos))
                if not error.msg.startswith("Unterminated") and error.pos < len(self._held) - 16:
                    raise fault from None
            except (RecursionError, ValueError):
                raise DataError(_TOO_DEEP, line=self.line) from None
            if min(end, len(self._held)) - self._at > MOST_CHARACTERS:
                raise DataError(TOO_LARGE, line=self.line)
            if end < len(self._held) or not self._read_on():  # what ends with the window may go on beyond it
                break
        if fault:
            raise fault
        taken = self.line, self._held[self._at : int(end)]
        self.advance(len(taken[1]))
        return taken

    def _read_on(self) -> bool:
        if more := self._text.read(max(2**16, len(self._held) - self._at)):
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)


def _not_json(error: json.JSONDecodeError) -> str:
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    return f"not valid JSON ({error.msg.removesuffix(' at')}, near {near!r})."
