"""Converts tokenizer files to pipelines of the `tokenizers` library, and prepares them for export.

Such a pipeline gives offsets and saves as tokenizer.json, which SentencePiece and tiktoken do not.
"""

import re
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from moezoo.hf.hub import TOKENIZER_CONFIG, json_bytes, parse_object

TIKTOKEN_FILE = "tiktoken.model"
TIKTOKEN_CLASS = "TikTokenTokenizer"  # of Kimi and Moonlight
_VOCABULARY = "tokenizer.json"


# A tiktoken.model does not say how a text is split into words. This is the pattern in TIKTOKEN_CLASS's Python.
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


def convert_tiktoken(content: bytes, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """Converts the bytes of a tiktoken.model, with the special tokens that tokenizer_config.json lists."""
    if config.get("tokenizer_class") != TIKTOKEN_CLASS:
        raise ValueError(f"its split pattern is known only where the tokenizer_class is {TIKTOKEN_CLASS}")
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


_SPACE = "\u2581"
_BPE, _NORMAL, _CONTROL, _USER_DEFINED = 2, 1, 3, 4  # in sentencepiece_model.proto


def convert_sentencepiece(content: bytes, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """Converts the bytes of a tokenizer.model of the BPE kind."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    if model.trainer_spec.model_type != _BPE:
        raise ValueError("it is not a SentencePiece model of the BPE kind")
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == _NORMAL}
    halves = ((piece[:cut], piece[cut:]) for piece in scores for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    # The highest score merges first. Runs of spaces all tie, and then the leftmost piece grows.
    merges.sort(key=lambda pair: (-scores["".join(pair)], -len(pair[0]), -len(pair[1])))
    unknown = model.pieces[model.trainer_spec.unk_id].piece
    bpe = tokenizers.models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(bpe)
    backend.add_tokens(
        [
            tokenizers.AddedToken(piece.piece, normalized=False, special=piece.type == _CONTROL)
            for piece in model.pieces
            if piece.type in (_CONTROL, _USER_DEFINED)
        ]
    )
    set_spaces(backend, config, model.normalizer_spec.add_dummy_prefix)
    return backend


def set_spaces(backend: tokenizers.Tokenizer, config: Mapping[str, Any], prefixed: bool) -> None:
    """Starts a text with a space, if the config says so, or is silent and the vocabulary is `prefixed`.

    A `legacy` tokenizer also puts one after each special token.
    """
    prefixed = prefixed if config.get("add_prefix_space") is None else bool(config["add_prefix_space"])
    scheme = ("always" if config.get("legacy") else "first") if prefixed else "never"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixed)


def missing_spaces(backend: tokenizers.Tokenizer, bos: str | None) -> re.Pattern[str] | None:
    """Matches where SentencePiece marks a first word with a space and `tokenizers` does not.

    That is before a text that itself starts with a space, and after a BOS that a chat template has written.
    """
    if getattr(backend.pre_tokenizer, "prepend_scheme", "never") == "never":
        return None
    added = "".join(f"|{re.escape(token.content)}" for token in backend.get_added_tokens_decoder().values())
    after_bos = rf"|(?<={re.escape(bos)})(?![ {_SPACE}]|\Z{added})" if bos else ""
    return re.compile(rf"\A(?=[ {_SPACE}]){after_bos}")


def special_ends(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """Returns the ids that go before a text and after it. `add_bos_token` and `add_eos_token` overrule the backend."""
    probe = backend.encode("a")
    own = [index for index, added in enumerate(probe.special_tokens_mask) if not added] or [len(probe.ids)]
    ends = {"bos_token": probe.ids[: own[0]], "eos_token": probe.ids[own[-1] + 1 :]}
    for key, ids in ends.items():
        token, wanted = backend.token_to_id(token_text(config.get(key) or "")), config.get(f"add_{key}")
        if token is not None and wanted is not None and bool(wanted) != (token in ids):
            ends[key] = [token] if wanted else []
    return ends["bos_token"], ends["eos_token"]


def set_ends(backend: tokenizers.Tokenizer, before: list[int], after: list[int]) -> None:
    """Makes the backend add these ids around a text, and no others."""
    ends = [
        {"id": name, "ids": ids, "tokens": list(map(backend.id_to_token, ids))}
        for name, ids in (("bos", before), ("eos", after))
    ]
    backend.post_processor = TemplateProcessing("bos $A eos", "bos $A eos bos:1 $B:1 eos:1", ends)


def token_text(token: Any) -> str:
    """Returns the text of a special token, which a config gives as a string or as an object."""
    return str(token["content"] if isinstance(token, dict) else token)


_GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
_INPUTS = {"model_input_names": ["input_ids", "attention_mask"]}


def portable_tokenizer(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns a model's companion files, rewritten where `transformers` would otherwise tokenize unlike the run."""
    config = parse_object(files.get(TOKENIZER_CONFIG, b"{}"), TOKENIZER_CONFIG)
    portable = {key: value for key, value in config.items() if key != "auto_map"}  # its Python is not exported
    changed = dict(files)
    if config.get("tokenizer_class") == TIKTOKEN_CLASS:
        with suppress(Exception):  # the library raises nothing narrower
            if _VOCABULARY not in files:
                changed[_VOCABULARY] = convert_tiktoken(files[TIKTOKEN_FILE], config).to_str().encode()
            portable = _INPUTS | portable | _GENERIC
    is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    if _VOCABULARY in files and (is_llama or config.get("add_bos_token") or config.get("add_eos_token")):
        try:
            backend = tokenizers.Tokenizer.from_buffer(files[_VOCABULARY])
            ends = special_ends(backend, config)
        except Exception:  # the library raises nothing narrower, and a damaged tokenizer must not cost the weights
            return changed
        # transformers 5 ignores add_bos_token, and obeys the vocabulary's file.
        if ends != special_ends(backend, {}):
            set_ends(backend, *ends)
            changed[_VOCABULARY] = backend.to_str().encode()
        # DeepSeek names Llama's class for a byte-level vocabulary, which that class splits as SentencePiece.
        if is_llama and isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
            portable = _INPUTS | portable | _GENERIC
    return changed if portable == config else changed | {TOKENIZER_CONFIG: json_bytes(portable)}
