"""Tokenizes a text of any length in windows, as `tokenizers` needs about 200 bytes of memory for each character."""

from array import array
from collections.abc import Callable, Iterator
from typing import Any

import tokenizers

WINDOW = 2**16  # characters
_INERT = "\U0010fffd"  # a private character, which merges with no other


def encode(backend: tokenizers.Tokenizer, text: str) -> tuple["array[int]", Callable[[int], int]]:
    """Returns a text's ids, and a function from a token's index to the character at which it ends."""
    if len(text) <= WINDOW:  # few ends are asked for, so they are not listed
        encoded: Any = backend.encode(text, add_special_tokens=False)
        return array("i", encoded.ids), lambda index: encoded.token_to_chars(index)[1]
    ids, ends = array("i"), array("i")
    for window_ids, window_ends in windows(backend, text):
        ids.fromlist(window_ids)
        ends.fromlist(window_ends)
    return ids, ends.__getitem__


def windows(backend: tokenizers.Tokenizer, text: str) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the ids of each part of the text, and the character at which each token ends. Adds no special tokens."""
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
