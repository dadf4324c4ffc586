"""Tokenizes data once, into a folder whose name is a hash of all that the tokens depend on.  N examples."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from moezoo.atomic import staged
from moezoo.console import progress, warn
from moezoo.data.encoder import ENTRY, Chunk, Encoder, Report, place
from moezoo.data.examples import Examples
from moezoo.data.files import File, locate
from moezoo.data.reader import Raw, Reader
from moezoo.data.records import Document
from moezoo.data.workers import encode_all
from moezoo.errors import DataError, ResourceError, some
from moezoo.recipe import DataFile, data_files
from moezoo.tokenizer.tokenizer import chosen_template

CHUNK_CHARACTERS = 2**19
KEPT_DAYS = 30  # since it was last used
_PACKAGE = Path(__file__).parents[1]
_CODE = ("data", "tokenizer", "hf")  # the folders whose code decides the tokens


class _Summary(BaseModel):
    report: Report
    digest: str
    counts: list[int]  # of each source's examples


@dataclass(frozen=True)
class Data:
    names: list[str]  # of its files
    examples: Examples
    entries: NDArray[np.void]  # an ENTRY for each example
    report: Report
    digest: str  # equal only for the same examples in the same order. Checkpoints hold it, so it must never change
    sources: list[DataFile]  # as the recipe lists them. A glob is one
    sources_N: NDArray[np.int64]  # the number of each example's source

    def sources_of(self, examples: Examples) -> NDArray[np.int64]:
        """Returns the number of each example's source. The examples must be taken from this data."""
        return self.sources_N[self.examples.starts_N.searchsorted(examples.starts_N)]

    def longest_record(self, examples: Examples, shares: bool = False) -> str:
        """Names the file and the line of the longest example. The examples must be taken from this data."""
        start = examples.starts_N[(examples.trunks()[1] if shares else examples.lengths_N).argmax()]
        entry = self.entries[self.examples.starts_N.searchsorted(start)]
        return place(self.names[entry["file"]], self.report.formats[entry["file"]], int(entry["line"]))

    @property
    def template_options(self) -> dict[str, bool]:
        """Returns the option for thinking if every record needed it, so that the result has it as its default."""
        note, records = self.report.notes.get("thinking"), np.count_nonzero(self.entries["piece"] == 0)
        return {note.detail: True} if note and note.count >= records else {}

    @property
    def hashes_N(self) -> NDArray[np.int64]:
        """Returns a hash of each example's ids."""
        return self.entries["hash"]

    @property
    def duplicates(self) -> int:
        return len(self.hashes_N) - len(np.unique(self.hashes_N))


class _Source(NamedTuple):
    files: list[File]
    limit: int | None


def load_data(names: str | Sequence[str | DataFile], encoder: Encoder) -> Data:
    """Returns the examples of some files in order, and warns of what was cut or left out."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        listed = data_files(names)
        sources = [_Source(locate(each.path, scratch), each.limit) for each in listed]
        folder = (_home() or scratch) / _key(sources, encoder)
        if not (summary := _intact(folder)):
            stack.enter_context(filelock.FileLock(folder.with_suffix(".lock")))
            summary = _intact(folder) or _build(sources, encoder, folder)
        shown, report, limit = [file.name for file in _files(sources)], summary.report, encoder.limit
        if "long" in report.notes:
            raise DataError(f"{report.describe('long', shown, limit)}\n{encoder.advice_on_long()}")
        entries = np.fromfile(folder / "index", ENTRY)
        if not len(entries):
            reasons = [report.describe(fate, shown, limit) for fate in report.notes] or ["it is empty."]
            raise DataError(f"{some(shown)} has nothing to learn from: {' '.join(reasons)}")
        report.warn(shown, limit)
        if empty := [each.path for each, count in zip(listed, summary.counts, strict=True) if not count]:
            warn(f"No example comes from {some(empty)}.")
        store = np.asarray(np.memmap(folder / "tokens", np.int32, "r"))
        examples = encoder.EXAMPLES.in_order(store, entries["length"], entries["labelled"])
        sources_N = np.repeat(np.arange(len(listed)), summary.counts)
        return Data(shown, examples, entries, report, summary.digest, listed, sources_N)


def keep_records(lines: Iterable[str], name: str) -> Path:
    """Writes lines to a file in the cache, whose path depends only on them."""
    home, digest = _home() or Path(tempfile.gettempdir()), hashlib.sha256()
    try:
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            with (written := Path(scratch, name)).open("w", encoding="utf-8") as file:
                for line in lines:
                    print(line, file=file)
                    digest.update(line.encode())
            (folder := home / digest.hexdigest()[:32]).mkdir(exist_ok=True)
            return written.replace(folder / name)
    except OSError as error:
        raise ResourceError(
            f"Cannot keep the records in {home}: {error.strerror}. Point MOEZOO_CACHE at a larger disk."
        ) from error


def _files(sources: list[_Source]) -> list[File]:
    return [file for source in sources for file in source.files]


def _home() -> Path | None:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "moezoo")
    home = Path(os.environ.get("MOEZOO_CACHE") or usual).expanduser() / "data"
    with suppress(OSError):
        home.mkdir(parents=True, exist_ok=True)
    if os.access(home, os.W_OK):
        return home
    warn(f"Cannot write to {home}, so the tokens are not kept for the next start. Point MOEZOO_CACHE elsewhere.")
    return None


def _key(sources: list[_Source], encoder: Encoder) -> str:
    settings = encoder.settings
    template = b"" if settings.template == "auto" else chosen_template(settings.template).encode()
    # Only what a template prints of the date counts, so that a start later on the same day finds the cache.
    asked = re.findall(rb"""strftime_now\((?:\s*\\?["']([^"'\\]*))?""", b"".join([template, *encoder.files.values()]))
    dates = [encoder.now.strftime(form.decode(errors="replace")) if form else str(encoder.now) for form in asked]
    options = settings.model_dump_json(exclude={"train", "eval", "eval_fraction", "template"})
    parts = [
        repr((encoder.identity, options, dates, encoder.vocab_size, encoder.limit, sorted(encoder.files))).encode(),
        (version("tokenizers") + encoder.template_fault).encode(),
        template,
        repr([(len(source.files), source.limit) for source in sources]).encode(),
    ]
    parts += [content for _, content in sorted(encoder.files.items())]
    parts += [module.read_bytes() for folder in _CODE for module in sorted((_PACKAGE / folder).glob("*.py"))]
    for file in _files(sources):
        try:
            with file.path.open("rb") as opened:
                parts.append(hashlib.file_digest(opened, "sha256").digest() + "".join(file.path.suffixes).encode())
        except OSError as error:
            raise DataError(f"Cannot read {file.name}: {error.strerror}.") from error
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:32]


def _intact(folder: Path) -> _Summary | None:
    """Returns the summary of an entry, unless it is absent or any byte of it has changed."""
    with suppress(OSError):
        if (folder / "checksum").read_bytes() == _checksum(folder):
            os.utime(folder)
            return _Summary.model_validate_json((folder / "summary.json").read_bytes())
    return None


def _checksum(folder: Path) -> bytes:
    checksum = 0
    for name in ("summary.json", "index", "tokens"):
        with (folder / name).open("rb") as file:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return b"%08x" % checksum


def _build(sources: list[_Source], encoder: Encoder, folder: Path) -> _Summary:
    """Writes the entry in a hidden folder, which gets its name only when it is complete."""
    if folder.exists():
        warn(f"The cached tokens in {folder} are damaged, so the data is tokenized again.", any_rank=True)
    _prune(folder)
    try:
        with staged(folder) as staging:
            staging.mkdir()
            return _write(sources, encoder, staging)
    except OSError as error:
        raise ResourceError(
            f"Cannot keep the tokens in {folder.parent}: {error.strerror}. Point MOEZOO_CACHE at a larger disk."
        ) from error


def _write(sources: list[_Source], encoder: Encoder, folder: Path) -> _Summary:
    files, counts = _files(sources), [0] * len(sources)
    readers = [Reader(file, encoder.shapes, encoder.settings.encoding) for file in files]
    report, digest, total, done = Report(), hashlib.sha256(), sum(file.path.stat().st_size for file in files), 0
    owners: list[int] = []  # the source of each chunk

    def chunks() -> Iterator[Chunk]:
        numbers = iter(range(len(files)))
        for owner, source in enumerate(sources):
            left = source.limit
            for number in islice(numbers, len(source.files)):
                for chunk in _chunks(number, files[number], readers[number], left):
                    owners.append(owner)
                    left = left and left - len(chunk.records)
                    yield chunk

    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "index").open("wb") as index,
        progress("tokenizing", total) as advance,
    ):
        for number, encoded in enumerate(encode_all(encoder, chunks()), 1):
            counts[owners[number - 1]] += len(encoded.entries) // ENTRY.itemsize
            tokens.write(encoded.tokens)
            index.write(encoded.entries)
            digest.update(encoded.tokens)
            report.add(encoded.report)
            read = sum(reader.bytes_read for reader in readers)
            advance(read - done, "" if number % 200 else f"tokenized {report.records:,} records")
            done = read
    report.formats = [reader.format for reader in readers]
    summary = _Summary(report=report, digest=digest.hexdigest(), counts=counts)
    (folder / "summary.json").write_text(json.dumps(summary.model_dump(), default=sorted))
    (folder / "checksum").write_bytes(_checksum(folder))
    return summary


def _chunks(number: int, file: File, reader: Reader, limit: int | None) -> Iterator[Chunk]:
    records: list[tuple[int, Raw]] = []
    size = 0
    for line, raw in islice(reader, limit):
        records.append((line, raw))
        size += len(raw.text if isinstance(raw, Document) else str(raw))
        if size >= CHUNK_CHARACTERS or isinstance(raw, DataError):
            yield Chunk(number, file.name, reader.format, records)
            records, size = [], 0
    if records:
        yield Chunk(number, file.name, reader.format, records)


def _prune(folder: Path) -> None:
    """Deletes what is left of this entry, and the entries that have long been unused."""
    for entry in folder.parent.iterdir():
        with suppress(OSError):
            is_old = time.time() - entry.stat().st_mtime > KEPT_DAYS * 86400
            is_ours = re.fullmatch(r"\.?[0-9a-f]{32}(\..*)?", entry.name)
            if is_ours and entry.is_dir() and (is_old or folder.name in entry.name):
                shutil.rmtree(entry)
