"""Converts a tiktoken vocabulary to a `tokenizers` pipeline, which gives offsets and saves as tokenizer.json."""

from base64 import b64decode
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers

FILE = "tiktoken.model"
CLASS = "TikTokenTokenizer"  # of Kimi and Moonlight

# The file does not say how a text is split into words. This is the pattern in that class's Python.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
# A byte-level vocabulary spells each byte that does not print as one of the characters from 256 on.
_SPELLING = {byte: 256 + n for n, byte in enumerate([*range(33), *range(127, 161), 173])}


def convert(content: bytes, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """Converts the bytes of a tiktoken.model, with the special tokens that tokenizer_config.json lists."""
    if config.get("tokenizer_class") != CLASS:
        raise ValueError(f"its split pattern is known only where the tokenizer_class is {CLASS}")
    lines = (line.split() for line in content.splitlines() if line)
    ids = {b64decode(token).decode("latin-1").translate(_SPELLING): int(rank) for token, rank in lines}
    if sorted(ids.values()) != list(range(len(ids))) or not ids.keys() >= set(pre_tokenizers.ByteLevel.alphabet()):
        raise ValueError("it lacks some of its tokens")
    # Any two tokens merge if together they are a third, the lowest id first.
    halves = ((token[:cut], token[cut:]) for token in sorted(ids, key=ids.__getitem__) for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=True))
    words = pre_tokenizers.Split(tokenizers.Regex("|".join(_WORDS)), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([words, to_bytes]), decoders.ByteLevel()
    backend.add_tokens(_special_tokens(config, len(ids)))
    return backend


def _special_tokens(config: Mapping[str, Any], first: int) -> list[tokenizers.AddedToken]:
    """Lists the tokens that follow the vocabulary. Reserved ones fill the gaps between the listed ids."""
    listed = {int(index): token for index, token in (config.get("added_tokens_decoder") or {}).items()}
    if not listed or not first <= min(listed) <= max(listed) < 2 * first:
        raise ValueError("added_tokens_decoder in tokenizer_config.json does not list the tokens that follow it")
    tokens = (listed.get(n, {"content": f"<|reserved_token_{n}|>"}) for n in range(first, max(listed) + 1))
    return [tokenizers.AddedToken(t["content"], special=t.get("special", True), normalized=False) for t in tokens]
