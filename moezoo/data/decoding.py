"""Decodes a file's bytes as text."""

import codecs
import gzip
import io
import json
import re
from typing import IO, cast

from moezoo.errors import DataError

_CODE_PAGES = [*(f"cp{number}" for number in (*range(1250, 1258), 932, 949)), "gb18030", "big5"]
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
    """Returns the text, and its code page if one was guessed. Line ends become "\\n", and bad bytes surrogates."""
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
    """Guesses the code page. Returns None for UTF-8, even with some damage, which single records are refused for."""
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
    import chardet

    sample = b"\n".join(line for line in block.splitlines() if not line.isascii())
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_CODE_PAGES)
    scores = {codecs.lookup(guess["encoding"]).name: guess["confidence"] for guess in guesses if guess["encoding"]}
    if not scores:
        raise DataError("it is not UTF-8 text. Save it as UTF-8, or name its encoding with --set data.encoding=NAME.")
    # Western text is the commonest, and its few accents are weak evidence: "naïve" also reads as Czech "naďve".
    return max(scores, key=lambda name: scores[name] * (2 if name == "cp1252" else 1))
