"""Writes the file of answers that `generate` and `eval` are given as --output."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock

from moezoo.console import say
from moezoo.data.prompts import Prompt
from moezoo.errors import OutputError, counted, some
from moezoo.inference.rewards import Answer

# JSON allows these as they are, but a terminal obeys some, and others end a line for some readers.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def answer_line(answer: Answer) -> dict[str, Any]:
    return {"prompt": answer.prompt.prompt, "completion": answer.reply.content, **answer.reply.beside_content()}


class AnswerFile:
    """Writes answers as JSON Lines. It overwrites nothing. If it `resumes`, a command that was stopped goes on.

    Until the file is whole, a hidden note beside it says what its answers depend on.
    """

    def __init__(self, path: Path, *, resumes: bool = True) -> None:
        self._name, self._resumes, self._written, self._expected = path, resumes, 0, 0
        self._is_stream = path.exists() and not path.is_file()  # such as /dev/stdout, which is only written
        self._path = path if self._is_stream else path.resolve()
        self._note, self._lock = (self._path.parent / f".{self._path.name}.{kind}" for kind in ("unfinished", "lock"))
        self._earlier: dict[str, Any] = {}

    @contextmanager
    def claimed(self) -> Iterator[datetime]:
        """Keeps other commands out. Yields when the first answer was asked for, as a template may print the date."""
        with ExitStack() as stack:
            with self._explaining():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                if not self._is_stream:
                    stack.enter_context(filelock.FileLock(self._lock, timeout=0))
                    stack.callback(self._lock.unlink, missing_ok=True)
                self._started, is_new = self._check_earlier(), not self._path.exists()
                self._file = stack.enter_context(self._path.open("ab", buffering=0))
            try:
                yield self._started
            finally:
                self._close(is_new)

    def begin(self, dependencies: Mapping[str, Any], prompts: Iterable[Prompt], count: int) -> int:
        """Returns how many of `count` prompts have answers already, and refuses ones with other `dependencies`."""
        if self._earlier and (other := [key for key in dependencies if self._earlier.get(key) != dependencies[key]]):
            raise OutputError(
                f"{self._name} has the first answers of another command, which differs in {some(other)}. "
                "Run that one again, or give another --output."
            )
        with self._explaining():
            if self._earlier:
                self._written = self._keep_whole_lines(prompts)
                say(f"going on after the {self._written:,} of {count:,} answers in {self._name}")
            elif not self._is_stream:
                self._note.write_text(json.dumps({"started": self._started.isoformat(), **dependencies}))
        self._expected = count
        return self._written

    def write(self, lines: Iterable[Mapping[str, Any]]) -> None:
        for line in (json.dumps(each, ensure_ascii=False) for each in lines):
            left = (_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n").encode()
            with self._explaining():
                while left:
                    left = left[self._file.write(left) :]
            self._written += 1

    def _check_earlier(self) -> datetime:
        if self._is_stream or not (self._path.exists() and self._path.stat().st_size):
            return datetime.now()
        if not self._resumes:
            raise OutputError(f"{self._name} already exists. Give another --output, or delete it.")
        try:
            self._earlier = json.loads(self._note.read_bytes())
            return datetime.fromisoformat(self._earlier["started"])
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            raise OutputError(
                f"{self._name} already exists, and is not from a command that was stopped. "
                "Give another --output, or delete it."
            ) from None

    def _keep_whole_lines(self, prompts: Iterable[Prompt]) -> int:
        """Cuts off a last line that was torn, and returns how many there are before it."""
        kept, size, waiting = 0, 0, iter(prompts)
        with self._path.open("rb") as lines:
            for line in (line for line in lines if line.endswith(b"\n")):
                if (prompt := next(waiting, None)) is None or _asked_in(line) != prompt.prompt:
                    raise OutputError(
                        f"{self._name}, line {kept + 1}: it is not the answer that was written there. "
                        "Delete the lines from that one on, or give another --output."
                    )
                kept, size = kept + 1, size + len(line)
        self._file.truncate(size)
        return kept

    def _close(self, is_new: bool) -> None:
        if self._is_stream:
            return
        if (is_empty := not self._path.exists() or not self._path.stat().st_size) and is_new:
            self._path.unlink(missing_ok=True)
        if is_empty or 0 < self._written == self._expected:
            self._note.unlink(missing_ok=True)
        elif self._expected:
            say(f"{self._name} has only the first {self._written:,} of {self._expected:,} answers. Rerun to go on.")
        elif not self._resumes:
            say(f"wrote {counted(self._written, 'answer')} to {self._name}")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except filelock.Timeout:
            raise OutputError(
                f"{self._name} is in use by a command that is still going. Stop it, or give another --output."
            ) from None
        except OSError as error:
            raise OutputError(f"Cannot write {self._name}: {error.strerror}.") from error


def _asked_in(line: bytes) -> Any:
    with suppress(ValueError, LookupError, TypeError):
        return json.loads(line)["prompt"]
    return None
