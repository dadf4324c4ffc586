"""Resolves file names, globs and hub paths to files on this machine."""

import glob
import json
import math
import re
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import huggingface_hub as hub

from moezoo.console import warn
from moezoo.errors import DataError, counted
from moezoo.hf.hub import Listing, fetch_listing, hub_fault, last_listing

_ON_HUB = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/(.+)")


class File(NamedTuple):
    name: str  # for messages
    path: Path


def locate(names: str | Sequence[str], scratch: Path) -> list[File]:
    """Finds the files of each path, glob or hub path. A glob's files come in the order of their names."""
    files = []
    for name in [names] if isinstance(names, str) else names:
        try:
            files += _on_hub(name) if name.startswith("hf://") else _local(name, scratch)
        except OSError as error:
            raise DataError(f"Cannot read {name}: {error.strerror}.") from error
    return files


def _local(name: str, scratch: Path) -> list[File]:
    path = Path(name).expanduser()
    if path.is_dir():
        raise DataError(f"{name} is a folder. Name its files, or give a glob in quotes, as in '{path / '*.jsonl'}'.")
    if path.exists() and not path.is_file():  # a pipe can be read only once
        with path.open("rb") as pipe, (copy := scratch / path.name).open("wb") as kept:
            shutil.copyfileobj(pipe, kept)
        return [File(name, copy)]
    if path.exists():
        return [File(name, path)]
    if found := sorted(match for match in glob.glob(str(path), recursive=True) if Path(match).is_file()):  # noqa: PTH207
        return [File(match, Path(match)) for match in found]
    raise DataError(f"Cannot read {name}: no file {'matches it' if glob.has_magic(name) else 'has that name'}.")


def _on_hub(name: str) -> list[File]:
    if not (parts := _ON_HUB.fullmatch(name)):
        raise DataError(f"{name} must name files, as in hf://datasets/openai/gsm8k/main/train-*.parquet.")
    repository, revision, pattern = parts.groups()
    revision = "refs/convert/parquet" if revision == "~parquet" else unquote(revision or "main")

    def download(file: str, at: str) -> File:
        path = hub.hf_hub_download(repository, file, repo_type="dataset", revision=at)
        return File(name.removesuffix(pattern) + file, Path(path))

    try:
        if not glob.has_magic(pattern):
            return [download(pattern, revision)]
        commit, listed = _listing(repository, revision, pattern)
        if not (found := sorted(file for file in listed if _matches(file.split("/"), pattern.split("/")))):
            raise DataError(f"No file of the data set {repository} matches {pattern}.")
        with suppress(hub.errors.LocalEntryNotFoundError):
            download(found[0], revision)  # records the revision's commit in the cache, for use offline
        with ThreadPoolExecutor(8) as threads:
            return list(threads.map(download, found, [commit] * len(found)))
    except DataError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors too, and that library varies
        raise DataError(f"Cannot fetch {name}: {hub_fault(error)}") from error


def _listing(repository: str, revision: str, pattern: str) -> Listing:
    """Returns the data set's files. The cache may hold only some, so it stands in for the list only in offline mode."""
    try:
        return fetch_listing(repository, "dataset", revision)
    except hub.errors.RevisionNotFoundError:
        raise DataError(f"The data set {repository} has no revision {revision}. Write a slash in one as %2F.") from None
    except Exception:
        if listing := last_listing(repository, "dataset", revision):
            return listing
        if not hub.constants.HF_HUB_OFFLINE:
            raise
    wanted = pattern.replace("**/", "*")  # to the client, a star also matches a slash
    folder = Path(hub.snapshot_download(repository, repo_type="dataset", revision=revision, allow_patterns=wanted))
    files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    warn(
        f"Offline mode is on, so the glob is matched against the {counted(len(files), 'file')} of {repository} in the "
        "hub cache, which may not be all. Go online once to check."
    )
    return Listing(folder.name, files)


def _matches(path: list[str], pattern: list[str]) -> bool:
    """Matches a path's parts as `glob` does: `**` is any number of folders, and a wildcard skips hidden names."""
    if not path or not pattern:
        return path == pattern
    if path[0].startswith(".") and not pattern[0].startswith("."):
        return False
    if pattern[0] == "**":
        return _matches(path, pattern[1:] or ["*"]) or _matches(path[1:], pattern)
    return fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


# Cuts JSON Lines, or JSON, into the text of each record, without holding the file. `parse` reads one.
# `json.load` needs six times the file's size in memory, and ijson gives no line numbers and refuses pandas's NaN.


MAX_CHARACTERS = 2**24  # in one record
MAX_DEPTH = 100
TOO_LARGE = f"the record has over {MAX_CHARACTERS:,} characters. Split it, or check the line ends and the quotes."
_TOO_DEEP = f"the record is nested over {MAX_DEPTH} deep, or holds a huge number."
_SPACE = re.compile(r"[\s\ufeff]*")


class Number(float):
    """Keeps a float's spelling for where text is expected, as 1.50 is not 1.5 there."""

    def __init__(self, text: str) -> None:
        self.text = text


# Control characters such as a raw tab are let through. pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(
    parse_float=Number, parse_constant=lambda name: None if name == "NaN" else float(name), strict=False
)


def parse_json(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise DataError(_not_json(error)) from None
    except (RecursionError, ValueError):
        raise DataError(_TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_depth(value)
    return value


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [item for items in inner for item in items]):
            return
    raise DataError(_TOO_DEEP)


def bounded_lines(text: IO[str]) -> Iterator[str | None]:
    """Yields each line, or None for one that is too long, which is never held in memory."""
    while line := text.readline(MAX_CHARACTERS + 1):
        is_whole = line.endswith("\n") or len(line) <= MAX_CHARACTERS
        yield line if is_whole else None
        while not is_whole and line and not line.endswith("\n"):
            line = text.readline(MAX_CHARACTERS)


def json_lines(text: IO[str]) -> Iterator[tuple[int, str | DataError]]:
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


def json_values(text: IO[str], split_arrays: bool) -> Iterator[tuple[int, str]]:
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
            if min(end, len(self._held)) - self._at > MAX_CHARACTERS:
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
