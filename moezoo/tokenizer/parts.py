"""Tokenizes a text in parts, with the same result as for the whole.

No merge crosses an added token, so a text is cut before each, and a part that recurs, such as a system prompt, is
tokenized once. A long part goes a window at a time: `tokenizers` needs about 200 bytes of memory for each character,
and its regular expressions panic on a run of millions.
"""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import tokenizers

Encoded = tuple["array[int]", list[int]]  # the ids, and how many of them have ended by each mark

WINDOW = 2**16  # characters
_LONGEST_HEADER = 64  # characters
_INERT = "\U0010fffd"  # a private character, which merges with no other


class PartEncoder:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._short = backend, lru_cache(256)(self._encode_short)
        added = [token for token in backend.get_added_tokens_decoder().values() if not token.normalized]
        longest_first = sorted((token.content for token in added), key=len, reverse=True)
        can_cut = added and not any(token.lstrip or token.rstrip or token.single_word for token in added)
        self._added = re.compile("|".join(map(re.escape, longest_first)) if can_cut else "(?!)")

    def encode(self, text: str, marks: Sequence[int] = ()) -> Encoded:
        """Adds no special tokens. `marks` are positions of characters, in ascending order."""
        ids, counts = array("i"), list[int]()
        for start, stop in pairwise([0, *(match.start() for match in self._added.finditer(text)), len(text)]):
            inside = [mark - start for mark in marks[len(counts) : bisect_left(marks, stop)]]
            encode = self._short if stop - start <= WINDOW else self._encode_long
            part, part_counts = encode(text[start:stop], *inside)
            counts += [len(ids) + count for count in part_counts]
            ids += part
        return ids, counts + [len(ids)] * (len(marks) - len(counts))

    def _encode_short(self, text: str, *marks: int) -> Encoded:
        # Offsets are a quarter of the cost, and are not needed to find where a header such as a role's name ends.
        if len(marks) <= 1 and sum(marks) <= _LONGEST_HEADER:
            ids = array("i", self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
            headers = [self._short(text[:mark])[0] for mark in marks]
            if all(header == ids[: len(header)] for header in headers):
                return ids, list(map(len, headers))
        encoded: Any = self._backend.encode(text, add_special_tokens=False)
        tokens = range(len(encoded))
        counts = [bisect_right(tokens, mark, key=lambda token: encoded.token_to_chars(token)[1]) for mark in marks]
        return array("i", encoded.ids), counts

    def _encode_long(self, text: str, *marks: int) -> Encoded:
        ids, ends = array("i"), array("i")
        for window_ids, window_ends in _windows(self._backend, text):
            ids.fromlist(window_ids)
            ends.fromlist(window_ends)
        return ids, [bisect_right(ends, mark) for mark in marks]


def _windows(backend: tokenizers.Tokenizer, text: str) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the ids of each window, and the character at which each token ends."""
    start, lead, skipped = 0, "", 0
    while True:
        encoded = backend.encode(lead + text[start : start + WINDOW], add_special_tokens=False)
        offsets, shift, is_last = encoded.offsets, start - len(lead), start + WINDOW >= len(text)
        stop = len(offsets) if is_last else _cut(encoded, backend)
        yield encoded.ids[skipped:stop], [shift + end for _, end in offsets[skipped:stop]]
        if is_last:
            return
        start = shift + offsets[stop][0] if stop < len(offsets) else start + WINDOW
        if backend.encode("a", add_special_tokens=False).tokens != ["a"]:  # it starts a text with a space
            lead, skipped = _INERT, len(backend.encode(_INERT, add_special_tokens=False))


def _cut(encoded: tokenizers.Encoding, backend: tokenizers.Tokenizer) -> int:
    """Returns the token that starts the next window. No merge crosses the start of a token, so none is lost there."""
    ids, offsets, words, added = encoded.ids, encoded.offsets, encoded.word_ids, backend.get_added_tokens_decoder()
    # The last tokens may change with the text that follows them, and the first of a word is the safest.
    between = [
        index
        for index in range(1, len(ids))
        if WINDOW // 2 <= offsets[index][0] == offsets[index - 1][1] <= WINDOW * 15 // 16
        if ids[index - 1] not in added or ids[index] in added
    ]
    return max(between, key=lambda index: (words[index] != words[index - 1], index), default=len(ids))
