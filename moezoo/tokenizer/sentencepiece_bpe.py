"""Converts a SentencePiece BPE model to a `tokenizers` pipeline, which gives offsets and saves as tokenizer.json."""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers

_SPACE = "\u2581"
_BPE, _NORMAL, _CONTROL, _USER_DEFINED = 2, 1, 3, 4  # in sentencepiece_model.proto


def convert(content: bytes, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """Converts the bytes of a tokenizer.model."""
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
