"""Reads the rows of CSV and TSV files as records."""

import csv
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

from moezoo.data.json_files import MOST_CHARACTERS, TOO_LARGE, bounded_lines
from moezoo.data.messages import are_messages
from moezoo.data.records import Shapes
from moezoo.data.values import fold, structured
from moezoo.errors import DataError

DELIMITERS = ",\t;|"
_MOST_TITLE_LINES = 30

Row = tuple[int, dict[str, Any] | DataError]


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    spaced: bool  # a space follows each delimiter
    sides: frozenset[str]  # the columns of a pair, each of which may hold messages


def find_header(start: str, shapes: Shapes, likeliest_delimiter: str) -> Header | None:
    """Finds the first line that names the columns of a known shape. Lines above it are a title."""
    found: list[Header] = []
    widest: dict[str, int] = defaultdict(int)  # of the lines so far, by delimiter
    for number, line in enumerate(start.split("\n")[:_MOST_TITLE_LINES], 1):
        for delimiter in dict.fromkeys(likeliest_delimiter + DELIMITERS):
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


def delimited(text: IO[str], header: Header) -> Iterator[Row]:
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
                values = {name: _side(cell) if fold(name) in header.sides else cell for name, cell in row}
                yield line, dict.fromkeys(header.names) | values


def _side(cell: str) -> Any:
    return value if "role" in cell and are_messages(value := structured(cell)) else cell


def _rows(text: IO[str], header: Header, quoted: bool) -> Iterator[tuple[int, list[str] | DataError]]:
    def body() -> Iterator[str]:
        for number, line in enumerate(bounded_lines(text), 1):
            if line is None:
                raise DataError(TOO_LARGE, line=number)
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
    limit = csv.field_size_limit(MOST_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(limit)
