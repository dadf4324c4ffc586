"""Streams a file's records, each with its line. The content decides the format where the extension misleads."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from moezoo.data import json_files, parquet, tables
from moezoo.data.files import File
from moezoo.data.records import Document, Shapes
from moezoo.data.values import fold
from moezoo.errors import DataError

MOST_TEXT = 2**28  # characters in a plain text file, which is one record
_OBJECT = re.compile(r"""\s*\{\s*["'}]""")
_ARRAY = re.compile(r"\s*\[\s*(\{|\[|\]\s*$|$)")
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"%PDF": "a PDF",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer, and not the data",
}
_FORMATS = "Give JSON Lines, JSON, CSV, TSV, Parquet or text, gzipped or not."

Raw = str | dict[str, Any] | Document | DataError  # a record's JSON, a row, a text file, or why there is none


class Reader:
    def __init__(self, file: File, shapes: Shapes, encoding: str) -> None:
        self._file, self._shapes, self._encoding = file, shapes, encoding
        self.format = ""  # known from the first record on
        self.bytes_read = 0

    def __iter__(self) -> Iterator[tuple[int, Raw]]:
        name = self._file.name
        try:
            with self._file.path.open("rb") as raw:
                stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
                for count, record in enumerate(self._records(stream)):
                    self.bytes_read = self.bytes_read if count % 256 else raw.tell()
                    yield record
        except DataError as error:
            raise DataError(f"{name}{f', line {error.line}' if error.line else ''}: {error}") from None
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise DataError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error

    def _records(self, stream: IO[bytes]) -> Iterator[tuple[int, Raw]]:
        head = stream.read(64)
        stream.seek(0)
        if head.startswith(b"PAR1"):
            self.format = "Parquet"
            yield from parquet.rows(stream)
            return
        if kind := next((kind for magic, kind in _FOREIGN.items() if head.startswith(magic)), None):
            raise DataError(f"it is {kind}. {_FORMATS}")
        encoding: str = json.detect_encoding(head)  # UTF-8, unless a byte-order mark or zeros say otherwise
        if encoding == "utf-8" and self._encoding != "auto":
            encoding = self._encoding
        # A byte that the encoding lacks is kept as a surrogate, for which its record is refused.
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        start = text.read(2**16)
        text.seek(0)
        self.format, header = self._recognise(start.lstrip("\ufeff"))
        if header:
            yield from tables.delimited(text, header)
        elif self.format == "text":
            yield from _whole(text)
        else:
            is_json = self.format == "JSON"
            yield from json_files.values(text, not self._is_chat(start)) if is_json else json_files.lines(text)

    def _is_chat(self, start: str) -> bool:
        """Tells whether a file starts with a bare list of turns, which is one record and not an array of them."""
        keys = json_files.first_keys(start)
        return not {"role", "from"}.isdisjoint(map(fold, keys)) and not self._shapes.fit(keys)

    def _recognise(self, start: str) -> tuple[str, tables.Header | None]:
        suffix = self._file.path.name.lower().removesuffix(".gz").rpartition(".")[2]
        lines = [line for line in start.split("\n")[:40] if line.strip()]
        if start.count("\0") > max(2, len(start) // 100):
            raise DataError(f"it is not text. {_FORMATS}")
        if self._is_chat(start):
            is_line = lines[0].rstrip().endswith("]") or len(lines) == 1
            return "JSON Lines" if is_line else "JSON", None
        if _ARRAY.match(start) and start.strip() and (suffix != "txt" or re.match(r'\s*\[\s*\{\s*"', start)):
            return "JSON", None
        if _OBJECT.match(start):
            spreads = len(lines) > 1 and not any(line.rstrip().endswith("}") for line in lines[:1])
            is_broken_line = spreads and lines[1].startswith("{") and lines[1].rstrip().endswith("}")
            return "JSON" if spreads and not is_broken_line else "JSON Lines", None
        header = tables.find_header(start, self._shapes, "," if suffix == "csv" else "\t")
        claims_table = suffix in ("csv", "tsv", "tab")
        # In prose, a line that reads "text", or "Text, images, sound", is no header.
        if header and (claims_table or suffix in ("json", "jsonl") or _is_surely_header(header, self._shapes)):
            return "TSV" if header.delimiter == "\t" else "CSV", header
        objects = sum(bool(_OBJECT.match(line)) and line.rstrip().endswith("}") for line in lines)
        if suffix in ("json", "jsonl", "ndjson") or 2 * objects >= len(lines):
            return "JSON Lines", None
        if claims_table:
            raise DataError(f"no header was found: the first line is {lines[0][:80]!r}. {self._shapes.advice}")
        if suffix == "parquet":
            raise DataError("it is not a Parquet file. Download or write it again.")
        return "text", None


def _is_surely_header(header: tables.Header, shapes: Shapes) -> bool:
    is_bare = header.line == 1 and len(header.names) > 1 and not header.spaced
    return is_bare or any(len(shape.keys) > 1 for shape in shapes.fit(tuple(header.names)))


def _whole(text: IO[str]) -> Iterator[tuple[int, Raw]]:
    blocks: list[str] = []
    while block := text.read(2**20):
        blocks.append(block)
        if len(blocks) > MOST_TEXT // 2**20:
            raise DataError(f"a text file is one document, and this has over {MOST_TEXT:,} characters. Split it.")
    whole = "".join(blocks)
    end = whole.find("\n", len(whole.rstrip())) + 1  # blank lines after the last one do not count
    yield 1, Document(whole[: end or None])
