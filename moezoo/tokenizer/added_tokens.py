"""Adds a recipe's tokens to a tokenizer's files. They get the ids after its last, which are often spare rows."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from tokenizers import AddedToken

from moezoo.console import warn
from moezoo.errors import UsageError, some
from moezoo.recipe import ModelSettings
from moezoo.tokenizer.tokenizer import VOCABULARIES, Tokenizer
from moezoo.weights.repository import json_bytes, parse_object

_CONFIG = "tokenizer_config.json"


class Added(NamedTuple):
    files: Mapping[str, bytes]
    ids: dict[str, int]  # of all that were asked for
    new: list[int]  # those that the tokenizer did not have


def add_tokens(files: Mapping[str, bytes], name: str, settings: ModelSettings) -> Added:
    if both := set(settings.add_tokens) & set(settings.add_special_tokens):
        raise UsageError(f"model.add_tokens and model.add_special_tokens both have {some(both)}. Keep it in one.")
    is_special = dict.fromkeys(settings.add_tokens, False) | dict.fromkeys(settings.add_special_tokens, True)
    if not is_special:
        return Added(files, {}, [])
    backend = Tokenizer(files, name)._backend
    known = backend.get_vocab()
    whole = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([AddedToken(t, special=s, normalized=False) for t, s in is_special.items() if t not in whole])
    vocab = backend.get_vocab()
    ids = {token: vocab[token] for token in is_special}
    if taken := {token for token in ids.keys() - known.keys() if ids[token] <= max(known.values())}:
        raise UsageError(f"The ids in the tokenizer of {name} have gaps, so {some(taken)} cannot be given its own.")
    config = parse_object(files.get(_CONFIG, b"{}"), _CONFIG)
    listed = json.loads(saved := backend.to_str())["added_tokens"]
    config["added_tokens_decoder"] = {str(entry.pop("id")): entry for entry in listed}
    changed = {"tokenizer.json": saved.encode(), _CONFIG: json_bytes(config)}
    if "added_tokens.json" in files:
        changed["added_tokens.json"] = json_bytes(parse_object(files["added_tokens.json"], "added_tokens.json") | ids)
    return Added({**files, **changed}, ids, [index for token, index in ids.items() if token not in known])


def tokens_beyond(files: Mapping[str, bytes], other: Mapping[str, bytes], name: str) -> list[int]:
    """Returns the ids that one tokenizer has and the `other` lacks, and warns of ids whose text differs."""
    if not all(each.keys() & set(VOCABULARIES) for each in (files, other)):
        return []
    ours, theirs = (
        {index: token for token, index in Tokenizer(each, name)._backend.get_vocab().items()} for each in (files, other)
    )
    if differing := [theirs[index] for index in ours.keys() & theirs.keys() if ours[index] != theirs[index]]:
        warn(f"The tokenizer of {name} differs in {some(differing)}, so those ids are other text to it.")
    return sorted(ours.keys() - theirs.keys())
