"""Llama's SentencePiece vocabulary as a `tokenizers` pipeline, which gives offsets and the ids of `transformers` 5."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, processors

_SPACE = "\u2581"
_BPE, _CONTROL, _USER_DEFINED = 2, 3, 4  # in sentencepiece_model.proto


def convert(content: bytes, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """From a tokenizer.model."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    if model.trainer_spec.model_type != _BPE:
        raise ValueError("it is not a SentencePiece model of the BPE kind")
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    # Pieces are listed in the order in which they were merged, and any two that spell one may merge into it.
    halves = ((piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, fuse_unk=True, byte_fallback=True))
    backend.add_tokens(
        [
            tokenizers.AddedToken(piece.piece, normalized=False, special=piece.type == _CONTROL)
            for piece in model.pieces
            if piece.type in (_CONTROL, _USER_DEFINED)
        ]
    )
    set_spaces(backend, config)
    return backend


def set_spaces(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """A text starts with a space. So does each part after a special token, but only for a `legacy` tokenizer."""
    prefixed = config.get("add_prefix_space") is not False
    scheme = ("always" if config.get("legacy") else "first") if prefixed else "never"
    backend.normalizer = None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixed)


def set_ends(backend: tokenizers.Tokenizer, config: Mapping[str, Any], special: Mapping[str, str]) -> None:
    """What `add_special_tokens` adds, which a tokenizer.model leaves to the config."""
    bos, eos = ([special[key]] if config.get(f"add_{key}") else [] for key in ("bos_token", "eos_token"))
    tokens = [(token, backend.token_to_id(token)) for token in bos + eos]
    backend.post_processor = processors.TemplateProcessing([*bos, "$A", *eos], special_tokens=tokens)
