"""Counts the records that were cut, split or left out while some files were read."""

from collections import Counter

from pydantic import BaseModel

from moezoo.console import warn
from moezoo.errors import some

# What can happen to a record, worded to follow "3 of 100 records".
FATES = {
    "skipped": "skipped as not valid",
    "long": "are longer than data.max_length ({limit} tokens)",
    "cut": "cut at data.max_length ({limit} tokens)",
    "dropped": "dropped as longer than data.max_length ({limit} tokens)",
    "unusable": "left out as unusable, with no label within data.max_length ({limit} tokens)",
    "rejected": "left out as marked not to be learned",
    "equal": "left out, as the chosen and the rejected answer are equal",
    "equal_when_cut": "left out, as the answers do not differ within data.max_length ({limit} tokens)",
    "split": "of text split into several examples",
    "split_reasoning": "split into several examples, as the chat template drops the reasoning of earlier answers",
    "split_context": "split into several examples, as the chat template changes an answer's context once turns follow",
    "split_answer": "split into several examples, as the chat template writes or ends earlier answers another way",
    "thinking": "have reasoning, and are learned with the chat template's option for thinking switched on",
    "special": "spell out a special token, which is encoded as that token",
    "empty": "have an empty prompt or answer",
    "hidden": "have text that the chat template leaves out or changes, so the model will not see it",
    "reasoning": "have reasoning that is not learned, as the chat template prompts for an answer without any. To learn "
    "it, switch thinking on in data.template_options",
    "beside": "have text beside a tool call, which the chat template cannot print, so it is not learned",
    "tools": "have tools that the chat template does not show to the model",
}
_MOST_KEYS = 20


class Note(BaseModel):
    count: int
    file: int  # this and the rest are of the first such record
    line: int
    detail: str


class Report(BaseModel):
    records: int = 0
    shapes: Counter[str] = Counter()
    notes: dict[str, Note] = {}
    unused_keys: set[str] = set()
    has_chats: bool = False
    formats: list[str] = []  # by file

    def note(self, fate: str, file: int, line: int, detail: str = "", count: int = 1) -> None:
        if fate in self.notes:
            self.notes[fate].count += count
        else:
            self.notes[fate] = Note(count=count, file=file, line=line, detail=detail)

    def add(self, later: "Report") -> None:
        self.records += later.records
        self.shapes += later.shapes
        self.unused_keys = set(sorted(self.unused_keys | later.unused_keys)[:_MOST_KEYS])
        self.has_chats |= later.has_chats
        for fate, note in later.notes.items():
            self.note(fate, note.file, note.line, note.detail, note.count)

    def told(self, fate: str, names: list[str], max_length: int) -> str:
        note = self.notes[fate]
        first = place(names[note.file], self.formats[note.file], note.line) + (
            f": {note.detail}" if note.detail else "."
        )
        return (
            f"{note.count:,} of {self.records:,} records {FATES[fate].format(limit=max_length)}. The first is {first}"
        )

    def warn(self, names: list[str], max_length: int) -> None:
        for fate in FATES:
            if fate in self.notes and not fate.startswith(("split", "thinking")):
                warn(self.told(fate, names, max_length))
        if self.unused_keys:
            warn(f"{some(names)}: the model will not see these keys: {some(map(repr, self.unused_keys))}.")


def place(name: str, file_format: str, line: int) -> str:
    return f"{name}, {'row' if file_format == 'Parquet' else 'line'} {line}"
