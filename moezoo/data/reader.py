"""Streams a file's records, each with its line. The content decides the format where the extension misleads."""

import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from moezoo.data import json_files, parquet, tables
from moezoo.data.decoding import as_text, head, unzipped
from moezoo.data.files import File
from moezoo.data.records import Document, Shapes
from moezoo.data.values import fold
from moezoo.errors import DataError

MOST_TEXT = 2**28  # characters in a plain text file, which is one record
_OBJECT = re.compile(r"""\s*\{\s*["'}]""")
_ARRAY = re.compile(r"\s*\[\s*(\{|\[|\]\s*$|$)")

Raw = str | dict[str, Any] | Document | DataError  # a record's JSON, a row, a text file, or why there is none


class Reader:
    def __init__(self, file: File, shapes: Shapes, encoding: str) -> None:
        self._file, self._shapes, self._encoding = file, shapes, encoding
        self.format = ""  # this and the next are known from the first record on
        self.guessed_encoding: str | None = None
        self.bytes_read = 0

    def __iter__(self) -> Iterator[tuple[int, Raw]]:
        name = self._file.name
        try:
            with self._file.path.open("rb") as raw:
                for count, record in enumerate(self._records(unzipped(raw))):
                    self.bytes_read = self.bytes_read if count % 256 else raw.tell()
                    yield record
        except DataError as error:
            raise DataError(f"{name}{f', line {error.line}' if error.line else ''}: {error}") from None
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise DataError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error

    def _records(self, stream: IO[bytes]) -> Iterator[tuple[int, Raw]]:
        if head(stream, 4) == b"PAR1":
            self.format = "Parquet"
            yield from parquet.rows(stream)
            return
        text, self.guessed_encoding = as_text(stream, self._encoding)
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
            raise DataError("it is not text. Give JSON Lines, JSON, CSV, TSV, Parquet or text, gzipped or not.")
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
