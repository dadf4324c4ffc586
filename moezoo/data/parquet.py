"""Reads the rows of a Parquet file as records, in bounded memory."""

from collections.abc import Iterator
from typing import IO, Any

from moezoo.data.json_files import MOST_CHARACTERS, TOO_LARGE
from moezoo.data.tables import Row
from moezoo.errors import DataError

_BATCH_BYTES, _MOST_COMPRESSION = 2**27, 500


def rows(stream: IO[bytes]) -> Iterator[Row]:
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
        if size > _BATCH_BYTES and (size > 4 * MOST_CHARACTERS * group.num_rows or size > _MOST_COMPRESSION * stored):
            raise DataError(
                f"rows {first:,} to {first + group.num_rows - 1:,} unpack from {stored:,} bytes to {size:,}. A row may "
                f"have {MOST_CHARACTERS:,} characters. Split the long ones, or write smaller row groups."
            )
        # Each row may repeat a cell as large as the whole group.
        yield from file.iter_batches(min(256, _BATCH_BYTES // (size + 1) + 1), [index], use_threads=False)
        first += group.num_rows


def _within_limit(batch: Any) -> Iterator[dict[str, Any] | DataError]:
    if batch.nbytes <= MOST_CHARACTERS:
        yield from ({name: _without_nulls(value) for name, value in row.items()} for row in batch.to_pylist())
    elif len(batch) > 1:
        yield from (row for index in range(len(batch)) for row in _within_limit(batch.slice(index, 1)))
    elif batch.nbytes <= 4 * MOST_CHARACTERS and _length(row := batch.to_pylist()[0]) <= MOST_CHARACTERS:
        yield {name: _without_nulls(value) for name, value in row.items()}
    else:
        yield DataError(TOO_LARGE)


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
