"""From a file's bytes to its text."""

import gzip
import io
import json
import re
from typing import IO, cast

import charset_normalizer

from moezoo.errors import DataError

_CODE_PAGES = [f"cp{number}" for number in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 1257, 932, 936, 949, 950)]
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
_BLOCK = 2**20


def unzipped(raw: IO[bytes]) -> IO[bytes]:
    return cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if head(raw, 2) == b"\x1f\x8b" else raw


def head(stream: IO[bytes], size: int) -> bytes:
    stream.seek(0)
    start = stream.read(size)
    stream.seek(0)
    return start


def as_text(stream: IO[bytes], setting: str) -> tuple[io.TextIOWrapper, str | None]:
    """Also returns the code page, if one had to be guessed. Line ends become "\\n", and bad bytes lone surrogates."""
    start = head(stream, 64)
    if kind := next((kind for magic, kind in _FOREIGN.items() if start.startswith(magic)), None):
        raise DataError(f"it is {kind}. Give JSON Lines, JSON, CSV, TSV, Parquet or text, gzipped or not.")
    guessed = None
    encoding: str = json.detect_encoding(start)  # by its byte-order mark, or by its zeros
    if encoding == "utf-8" and setting != "auto":
        encoding = setting
    elif encoding == "utf-8":
        encoding = (guessed := _code_page(stream)) or encoding
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape"), guessed


def _code_page(stream: IO[bytes]) -> str | None:
    """None for UTF-8, even with some damage: that is then the fault of single records."""
    stream.seek(0)
    while block := stream.read(_BLOCK) + stream.readline(_BLOCK):
        if not block.isascii():
            block += stream.read(_BLOCK)
            break
    stream.seek(0)
    text = block.decode(errors="surrogateescape")
    bad = len(re.findall("[\udc80-\udcff]", text))
    good = len(text) - bad - len(text.encode("ascii", errors="ignore"))
    if bad <= good:
        return None
    # Western text has its few accents among plain letters. On so little, a detector does worse than assuming it.
    has_runs = len(re.findall(rb"[\x80-\xff]{4}", block)) * 20 > bad
    has_symbols_in_words = re.search(rb"[a-z][\xa3\xb3\xb9\xbf][a-z]", block)
    if not (has_runs or has_symbols_in_words):
        return "cp1252"
    sample = b"\n".join(line for line in block.splitlines() if not line.isascii())
    best = charset_normalizer.from_bytes(sample, cp_isolation=_CODE_PAGES).best()
    if best is None:
        raise DataError("it is not UTF-8 text. Save it as UTF-8, or name its encoding with --set data.encoding=NAME.")
    return best.encoding
