"""Resolves file names, globs and hub paths to local files, and parses the JSON of one record."""

import glob
import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import huggingface_hub as hub

from moezoo.console import warn
from moezoo.errors import DataError, counted
from moezoo.hf.hub import Listing, fetch_listing, hub_fault, last_listing

_ON_HUB = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/(.+)")
MAX_DEPTH = 100
TOO_DEEP = f"the record is nested over {MAX_DEPTH} deep, or holds a huge number."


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


def is_pipe(name: str) -> bool:
    """Tells whether a file can be read only once."""
    return (path := Path(name).expanduser()).exists() and not (path.is_file() or path.is_dir())


def _local(name: str, scratch: Path) -> list[File]:
    path = Path(name).expanduser()
    if path.is_dir():
        raise DataError(f"{name} is a folder. Name its files, or give a glob in quotes, as in '{path / '*.jsonl'}'.")
    if is_pipe(name):
        copy = Path(tempfile.mkdtemp(dir=scratch), path.name)  # two pipes may have the same name
        with path.open("rb") as pipe, copy.open("wb") as kept:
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


class Number(float):
    """Keeps a float's spelling for where text is expected, as 1.50 is not 1.5 there."""

    def __init__(self, text: str) -> None:
        self.text = text


# Control characters such as a raw tab are let through. pandas writes NaN for a missing value.
JSON_DECODER = json.JSONDecoder(
    parse_float=Number, parse_constant=lambda name: None if name == "NaN" else float(name), strict=False
)


def parse_json(text: str) -> Any:
    try:
        value = JSON_DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise DataError(not_json(error)) from None
    except (RecursionError, ValueError):
        raise DataError(TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_depth(value)
    return value


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [item for items in inner for item in items]):
            return
    raise DataError(TOO_DEEP)


def not_json(error: json.JSONDecodeError) -> str:
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    return f"not valid JSON ({error.msg.removesuffix(' at')}, near {near!r})."
