"""From what the user named to files on this machine."""

import glob
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub

from moezoo.errors import DataError

_ON_HUB = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/convert/parquet|[^/]+))?/(.+)")


class File(NamedTuple):
    name: str  # for messages
    path: Path


def locate(names: str | Sequence[str], scratch: Path) -> list[File]:
    """Each name is a file, a glob or a hub path. A glob's files come in the order of their names."""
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
    if found := _matching(str(path)):
        return [File(match, Path(match)) for match in found]
    raise DataError(f"Cannot read {name}: no file {'matches it' if glob.has_magic(name) else 'has that name'}.")


def _on_hub(name: str) -> list[File]:
    if not (parts := _ON_HUB.fullmatch(name)):
        raise DataError(f"{name} must name files, as in hf://datasets/openai/gsm8k/main/train-*.parquet.")
    repository, revision, pattern = parts.groups()
    try:
        if not glob.has_magic(pattern):
            return [File(name, Path(hub.hf_hub_download(repository, pattern, repo_type="dataset", revision=revision)))]
        wanted = pattern.replace("**/", "*")  # to the hub, a star also matches a slash
        folder = hub.snapshot_download(repository, repo_type="dataset", revision=revision, allow_patterns=wanted)
    except Exception as error:  # the client raises its HTTP library's errors too, and that library varies
        reason = str(error).strip().partition("\n")[0]
        raise DataError(
            f"Cannot fetch {name} ({reason}). Check the name and the connection; if it is private, set HF_TOKEN."
        ) from error
    if not (found := _matching(str(Path(glob.escape(folder), pattern)))):
        raise DataError(f"No file of the data set {repository} matches {pattern}.")
    stem = name.removesuffix(pattern)
    return [File(stem + Path(match).relative_to(folder).as_posix(), Path(match)) for match in found]


def _matching(pattern: str) -> list[str]:
    return sorted(match for match in glob.glob(pattern, recursive=True) if Path(match).is_file())  # noqa: PTH207
