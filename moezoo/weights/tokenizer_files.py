"""Rewrites a tokenizer's files where `transformers` would otherwise tokenize unlike the run that wrote them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import tokenizers
from tokenizers.processors import TemplateProcessing

from moezoo.weights import tiktoken_bpe
from moezoo.weights.repository import json_bytes, parse_object

_CONFIG, _VOCABULARY = "tokenizer_config.json", "tokenizer.json"
_GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
_INPUTS = {"model_input_names": ["input_ids", "attention_mask"]}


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


def portable_tokenizer(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns a model's companion files as they should be exported. Most come back unchanged."""
    config = parse_object(files.get(_CONFIG, b"{}"), _CONFIG)
    portable = {key: value for key, value in config.items() if key != "auto_map"}  # its Python is not exported
    changed = dict(files)
    if config.get("tokenizer_class") == tiktoken_bpe.CLASS:
        with suppress(Exception):  # the library raises nothing narrower
            if _VOCABULARY not in files:
                changed[_VOCABULARY] = tiktoken_bpe.convert(files[tiktoken_bpe.FILE], config).to_str().encode()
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
    return changed if portable == config else changed | {_CONFIG: json_bytes(portable)}
