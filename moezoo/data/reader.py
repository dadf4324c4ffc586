"""Streams a file's records, each with its line. The content decides the format where the extension misleads."""

import csv
import gzip
import io
import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

from moezoo.data.files import JSON_DECODER, TOO_DEEP, File, not_json
from moezoo.data.messages import are_messages, fold, structured
from moezoo.data.records import Document, Shapes
from moezoo.errors import DataError

MAX_TEXT = 2**28  # characters in a plain text file, which is one record
MAX_CHARACTERS = 2**24  # in one record
_TOO_LARGE = f"the record has over {MAX_CHARACTERS:,} characters. Split it, or check the line ends and the quotes."
_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 30  # above a table's header
_BATCH_BYTES, _MAX_COMPRESSION = 2**27, 500  # of Parquet's row groups
_SPACE = re.compile(r"[\s\ufeff]*")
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
Row = tuple[int, dict[str, Any] | DataError]


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    spaced: bool  # a space follows each delimiter
    sides: frozenset[str]  # the columns of a pair, each of which may hold messages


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
            yield from _parquet_rows(stream)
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
            yield from _delimited_rows(text, header)
        elif self.format == "text":
            yield from _text_document(text)
        else:
            is_json = self.format == "JSON"
            yield from _json_values(text, not self._is_chat(start)) if is_json else _json_lines(text)

    def _is_chat(self, start: str) -> bool:
        """Tells whether a file starts with a bare list of turns, which is one record and not an array of them."""
        keys = _first_keys(start)
        return not {"role", "from"}.isdisjoint(map(fold, keys)) and not self._shapes.fit(keys)

    def _recognise(self, start: str) -> tuple[str, Header | None]:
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
        header = _find_header(start, self._shapes, "," if suffix == "csv" else "\t")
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


def _is_surely_header(header: Header, shapes: Shapes) -> bool:
    is_bare = header.line == 1 and len(header.names) > 1 and not header.spaced
    return is_bare or any(len(shape.keys) > 1 for shape in shapes.fit(tuple(header.names)))


def _text_document(text: IO[str]) -> Iterator[tuple[int, Raw]]:
    blocks: list[str] = []
    while block := text.read(2**20):
        blocks.append(block)
        if len(blocks) > MAX_TEXT // 2**20:
            raise DataError(f"a text file is one document, and this has over {MAX_TEXT:,} characters. Split it.")
    whole = "".join(blocks)
    end = whole.find("\n", len(whole.rstrip())) + 1  # blank lines after the last one do not count
    yield 1, Document(whole[: end or None])


# JSON and JSON Lines, cut into the text of each record without holding the file. `json.load` needs six times the
# file's size in memory, and ijson gives no line numbers and refuses pandas's NaN.


def _bounded_lines(text: IO[str]) -> Iterator[str | None]:
    """Yields each line, or None for one that is too long, which is never held in memory."""
    while line := text.readline(MAX_CHARACTERS + 1):
        is_whole = line.endswith("\n") or len(line) <= MAX_CHARACTERS
        yield line if is_whole else None
        while not is_whole and line and not line.endswith("\n"):
            line = text.readline(MAX_CHARACTERS)


def _json_lines(text: IO[str]) -> Iterator[tuple[int, str | DataError]]:
    for number, line in enumerate(_bounded_lines(text), 1):
        if line is None:
            yield number, DataError(_TOO_LARGE)
        elif record := line.lstrip("\ufeff").strip().removesuffix(","):  # files joined end to end keep their marks
            yield number, record


def _first_keys(start: str) -> tuple[str, ...]:
    """Returns the keys of the object that opens an array, or its first key if the text ends within it."""
    if not (opening := re.match(r'[\s\ufeff]*\[\s*(\{)\s*"(\w*)', start)):
        return ()
    try:
        return tuple(JSON_DECODER.raw_decode(start, opening.start(1))[0])
    except (ValueError, RecursionError):
        return (opening[2],)


def _json_values(text: IO[str], split_arrays: bool) -> Iterator[tuple[int, str]]:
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
                end = JSON_DECODER.raw_decode(self._held, self._at)[1]
            except json.JSONDecodeError as error:
                fault = DataError(not_json(error), line=self.line + self._held.count("\n", self._at, error.pos))
                if not error.msg.startswith("Unterminated") and error.pos < len(self._held) - 16:
                    raise fault from None
            except (RecursionError, ValueError):
                raise DataError(TOO_DEEP, line=self.line) from None
            if min(end, len(self._held)) - self._at > MAX_CHARACTERS:
                raise DataError(_TOO_LARGE, line=self.line)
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


# CSV and TSV.


def _find_header(start: str, shapes: Shapes, likeliest_delimiter: str) -> Header | None:
    """Finds the first line that names the columns of a known shape. Lines above it are a title."""
    found: list[Header] = []
    widest: dict[str, int] = defaultdict(int)  # of the lines so far, by delimiter
    for number, line in enumerate(start.split("\n")[:_MAX_TITLE_LINES], 1):
        for delimiter in dict.fromkeys(likeliest_delimiter + _DELIMITERS):
            with suppress(csv.Error):
                names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                width, fitting = sum(map(bool, names)), shapes.fit(tuple(names))
                # One cell that reads "text", under a line that is just as wide, is more likely data.
                if fitting and (any(len(shape.keys) > 1 for shape in fitting) or not 1 < width <= widest[delimiter]):
                    spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
                    sides = frozenset(key for shape in fitting if shape.kind == "pair" for key in shape.keys)
                    found.append(Header(number, delimiter, names, spaced, sides))
                widest[delimiter] = max(widest[delimiter], width)
    # A title may itself read "Messages".
    return min(found, key=lambda header: (sum(map(bool, header.names)) == 1, header.line), default=None)


def _delimited_rows(text: IO[str], header: Header) -> Iterator[Row]:
    names = [fold(name) for name in header.names]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise DataError(f"two columns are named {twice!r}. Rename or remove one.", line=header.line)
    with _long_fields():
        # In CSV a quote always opens a cell. Many programs write TSV with no quoting at all.
        quoted = header.delimiter != "\t" or _is_regular(text, header, True) or not _is_regular(text, header, False)
        for line, cells in _rows(text, header, quoted):
            if isinstance(cells, DataError):
                yield line, cells
            elif any(cell.strip() for cell in cells[len(names) :]):
                reason = f"the row has {len(cells)} cells and the header {len(names)}."
                yield line, DataError(f"{reason} Put quotes around a cell that holds {header.delimiter!r}.")
            elif cells != header.names:  # as it comes again where files were joined
                row = zip(header.names, cells, strict=False)
                values = {name: _parsed_cell(cell) if fold(name) in header.sides else cell for name, cell in row}
                yield line, dict.fromkeys(header.names) | values


def _parsed_cell(cell: str) -> Any:
    return value if "role" in cell and are_messages(value := structured(cell)) else cell


def _rows(text: IO[str], header: Header, quoted: bool) -> Iterator[tuple[int, list[str] | DataError]]:
    def body() -> Iterator[str]:
        for number, line in enumerate(_bounded_lines(text), 1):
            if line is None:
                raise DataError(_TOO_LARGE, line=number)
            if number > header.line:
                yield line

    text.seek(0)
    options: dict[str, Any] = {"delimiter": header.delimiter, "skipinitialspace": header.spaced, "strict": True}
    reader = csv.reader(body(), quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, **options)
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader)
            if any(cell.strip() for cell in cells):
                yield line, cells
        except StopIteration:
            return
        except csv.Error as error:
            fault = DataError(f'a quote is out of place or never closed ({error}). Inside quotes, write " as "".', line)
            if header.line + reader.line_num > line:  # it has swallowed other rows, which a skip would not count
                raise fault from None
            yield line, fault


def _is_regular(text: IO[str], header: Header, quoted: bool) -> bool:
    with suppress(DataError):
        rows = _rows(text, header, quoted)
        return all(isinstance(cells, list) and len(cells) == len(header.names) for _, cells in rows)
    return False


@contextmanager
def _long_fields() -> Iterator[None]:
    limit = csv.field_size_limit(MAX_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


# Parquet, read in bounded memory.


def _parquet_rows(stream: IO[bytes]) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError("Parquet needs pyarrow. Install it with: pip install 'moezoo[parquet]'") from None
    try:
        records = (
            row
            for batch in _batches(pyarrow.parquet.ParquetFile(stream, buffer_size=2**20))
            for row in _within_limit(batch)
        )
        yield from enumerate(records, 1)
    except (pyarrow.ArrowException, ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"it is not a valid Parquet file ({error}). Download or write it again.") from error


def _batches(file: Any) -> Iterator[Any]:
    """Yields batches of rows. It checks each row group's stated size first, as a few bytes can unpack to gigabytes."""
    first = 1
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        columns = [group.column(column) for column in range(group.num_columns)]
        size = sum(column.total_uncompressed_size + column.num_values for column in columns)
        stored = sum(column.total_compressed_size for column in columns)
        if size > _BATCH_BYTES and (size > 4 * MAX_CHARACTERS * group.num_rows or size > _MAX_COMPRESSION * stored):
            raise DataError(
                f"rows {first:,} to {first + group.num_rows - 1:,} unpack from {stored:,} bytes to {size:,}. A row may "
                f"have {MAX_CHARACTERS:,} characters. Split the long ones, or write smaller row groups."
            )
        # Each row may repeat a cell as large as the whole group.
        yield from file.iter_batches(min(256, _BATCH_BYTES // (size + 1) + 1), [index], use_threads=False)
        first += group.num_rows


def _within_limit(batch: Any) -> Iterator[dict[str, Any] | DataError]:
    if batch.nbytes <= MAX_CHARACTERS:
        yield from ({name: _without_nulls(value) for name, value in row.items()} for row in batch.to_pylist())
    elif len(batch) > 1:
        yield from (row for index in range(len(batch)) for row in _within_limit(batch.slice(index, 1)))
    elif batch.nbytes <= 4 * MAX_CHARACTERS and _length(row := batch.to_pylist()[0]) <= MAX_CHARACTERS:
        yield {name: _without_nulls(value) for name, value in row.items()}
    else:
        yield DataError(_TOO_LARGE)


def _length(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_length, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _without_nulls(value: Any) -> Any:
    """Removes null keys, as Parquet gives each object every key that any other in its column has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
