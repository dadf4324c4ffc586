"""Tokenizes a text a word at a time, and remembers each word, where that provably gives the tokens of the whole.

A byte-level tokenizer first cuts a text at its added tokens and then by a pattern, and no merge crosses a cut. The
patterns below always cut before a space that follows anything but white space, after a letter or digit that
punctuation follows, and before a digit that follows punctuation. Any other tokenizer gets each text whole.
"""

import json
import re
import string
from array import array
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import tokenizers

_DIGITS = (r"\p{N}", r"\p{N}{1,3}")  # Qwen's, and Llama 3's
_PATTERNS = {
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in _DIGITS
}
_WORD = re.compile(r"\s*\S+(?:(?! )\s+\S*)*|\s+")
_PUNCTUATION = f"[{re.escape(string.punctuation)}]"
_WITHIN_WORD = re.compile(rf"(?<=[A-Za-z0-9])(?={_PUNCTUATION}|\n)|(?<={_PUNCTUATION})(?=[0-9])")
_IRREGULAR = re.compile(r" (?<=\s )")
_CUT = re.compile(r"(?<=\S) ")
_MOST_WORDS, _LONGEST_WORD = 2**18, 64
_BLOCK = 2**18  # characters of a long document that are tokenized at a time


class Encoded(NamedTuple):
    ids: "array[int]"
    tokens_by: Callable[[int], int]  # how many tokens have ended by this character


class Words(dict[str, bytes]):
    """Each word's ids, as the bytes of int32s."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder().values()
        longest_first = sorted((token.content for token in added), key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        is_plain = not any(t.lstrip or t.rstrip or t.single_word or re.search(r"\s", t.content) for t in added)
        self.is_exact = is_plain and _cuts_at_spaces(backend)
        self._stretch = lru_cache(64)(self._between_added)  # a template's own wording comes again and again
        self._ends = lru_cache(2**14)(lambda word: [end for _, end in self._whole(word).offsets])

    def __missing__(self, word: str) -> bytes:
        pieces = [word] if self._added.fullmatch(word) else _WITHIN_WORD.split(word)
        ids = b"".join(map(self.__getitem__, pieces)) if pieces[1:] else array("i", self._whole(word).ids).tobytes()
        if len(self) >= _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST_WORD:
            self[word] = ids
        return ids

    def encode(self, text: str) -> Encoded:
        """With no special tokens added."""
        if not self.is_exact:
            whole = self._whole(text)
            offsets = whole.offsets
            return Encoded(array("i", whole.ids), lambda at: bisect_right(offsets, at, key=lambda span: span[1]))
        parts = self._added.split(text)
        each = [
            self.get(part) or (self[part] if index % 2 else self._stretch(part)) for index, part in enumerate(parts)
        ]
        starts = [0, *accumulate(map(len, parts))]

        def tokens_by(at: int) -> int:
            index = bisect_right(starts, at) - 1
            count, inside = sum(map(len, each[:index])) // 4, at - starts[index]
            if inside and index < len(parts) and not index % 2:
                for word in (match[0] for match in _WORD.finditer(parts[index])):
                    if inside < len(word):
                        return count + (inside and bisect_right(self._ends(word), inside))
                    count, inside = count + len(self[word]) // 4, inside - len(word)
            return count

        return Encoded(array("i", b"".join(each)), tokens_by)

    def encode_long(self, text: str) -> "array[int]":
        """The same ids, in bounded memory. A block begins at a space, and is tokenized as if after a word."""
        ids, start = array("i"), 0
        while start < len(text):
            cut = _CUT.search(text, start + _BLOCK)
            stop, lead = cut.start() if cut else len(text), "." * bool(start)
            ids += self.encode(lead + text[start:stop]).ids[len(self.encode(lead).ids) :]
            start = stop
        return ids

    def _between_added(self, text: str) -> bytes:
        is_regular = "\0" not in text and not _IRREGULAR.search(text)  # then a plain split does, ten times faster
        words = text.replace(" ", "\0 ").split("\0") if is_regular else _WORD.findall(text)
        return b"".join(map(self.__getitem__, words))

    def _whole(self, text: str) -> Any:
        return self._backend.encode(text, add_special_tokens=False)


def _cuts_at_spaces(backend: tokenizers.Tokenizer) -> bool:
    def steps(part: Any, key: str) -> list[dict[str, Any]]:
        state = json.loads(part.__getstate__()) if part else {key: []}
        return state.get(key, [state])

    if any(step["type"] != "NFC" for step in steps(backend.normalizer, "normalizers")):
        return False
    cuts = False
    for step in steps(backend.pre_tokenizer, "pretokenizers"):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            cuts |= step["use_regex"]  # GPT-2's pattern
        elif step["type"] == "Split" and step["pattern"].get("Regex") in _PATTERNS and step["behavior"] == "Isolated":
            cuts = True
        elif step["type"] != "Digits":
            return False
    return cuts
