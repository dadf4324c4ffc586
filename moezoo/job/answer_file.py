"""Writes answers as JSON Lines. It overwrites nothing, and a command that is stopped keeps what it has written."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from moezoo.console import warn
from moezoo.errors import OutputError
from moezoo.inference.rewards import Answer

# JSON allows these as they are, but a terminal obeys some, and others end a line for some readers.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class AnswerFile:
    def __init__(self, path: Path) -> None:
        self._path, self._written, self.expected = path, 0, 0

    def __enter__(self) -> None:
        path = self._path
        try:
            self._is_new = not path.exists()
            if path.is_file() and path.stat().st_size:
                raise OutputError(f"{path} already exists. Give another --output, or delete it.")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise OutputError(f"Cannot write {path}: {error.strerror}. Give --output another file.") from error

    def write(self, answers: Sequence[Answer]) -> None:
        for prompt, text, *_ in answers:
            line = json.dumps({"prompt": prompt.prompt, "completion": text}, ensure_ascii=False)
            left = (_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n").encode()
            try:
                while left:
                    left = left[self._file.write(left) :]
            except OSError as error:
                raise OutputError(f"Cannot write {self._path}: {error.strerror}.") from error
            self._written += 1

    def __exit__(self, *_: object) -> None:
        self._file.close()
        if self._is_new and not self._written:
            self._path.unlink(missing_ok=True)
        elif 0 < self._written < self.expected:
            warn(f"{self._path} has only the first {self._written:,} of {self.expected:,} answers.")
