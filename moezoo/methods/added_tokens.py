"""Tokens that a recipe adds. Under any method, their rows of the embedding and the head train."""

from collections.abc import Collection

from moezoo.loading.blueprint import Vocabulary
from moezoo.nn.decoder import Decoder
from moezoo.nn.parts import add_patches, embedding_names, patches
from moezoo.recipe import ModelSettings
from moezoo.tokenizer.added_tokens import add_tokens
from moezoo.weights.source import Source


def extended_vocabulary(source: Source, settings: ModelSettings) -> Vocabulary:
    if not (settings.add_tokens or settings.add_special_tokens):
        return Vocabulary()
    files, ids, new = add_tokens(source.files, source.base.name, settings)
    return Vocabulary(files=files, named=ids, new=new, size=max(ids.values()) + 1)


def train_tokens(model: Decoder, ids: Collection[int]) -> None:
    """Makes the rows of these tokens train, beside any that already do."""
    if ids and not model.trains_all:
        earlier = {name: patch.ids for name, patch in patches(model).items()}
        add_patches(model, {name: sorted({*earlier.get(name, ()), *ids}) for name in embedding_names(model)})
