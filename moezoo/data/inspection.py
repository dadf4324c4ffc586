"""Reads files as a run would, for `moezoo data`. It imports no torch, so that it starts quickly."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from rich.text import Text

from moezoo.data.batching import GPU_TOKENS
from moezoo.data.cache import Data, load_data
from moezoo.data.encoder import Encoder, context_length
from moezoo.data.overview import in_full
from moezoo.families import read_config
from moezoo.recipe import Recipe
from moezoo.tokenizer.added_tokens import add_tokens, tokens_beyond
from moezoo.weights.repository import CONFIG
from moezoo.weights.source import Source


def read(files: Sequence[str], recipe: Recipe) -> tuple[Data, Encoder]:
    source = Source(recipe.model.name or "", revision=recipe.model.revision)
    name = source.base.name
    config, added = read_config(source.base.json(CONFIG), name), add_tokens(source.files, name, recipe.model)
    adapters = tokens_beyond(source.files, source.without_adapter().files, name) if source.adapter else []
    vocab_size = max([config.vocab_size, *(index + 1 for index in (*adapters, *added.ids.values()))])
    encoder = Encoder(added.files, name, vocab_size, recipe.data, datetime.now(), context_length(config)).checked()
    data = load_data(files, encoder)
    encoder.warn_past_context(data.examples)
    return data, encoder


def describe(data: Data, encoder: Encoder, recipe: Recipe) -> Iterator[Text | str]:
    """Describes the data, in the batches that one GPU would get."""
    tokens = recipe.train.micro_batch_tokens
    data.examples.check_fit("train.micro_batch_tokens", tokens)
    return in_full(data, encoder, recipe.train, max(recipe.data.max_length, GPU_TOKENS) if tokens == "auto" else tokens)
