"""Reads files as a run would, for `moezoo data`. It imports no torch, so that it starts quickly."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from rich.text import Text

from moezoo.data.batching import GPU_TOKENS
from moezoo.data.cache import Data, load_data
from moezoo.data.encoder import Encoder, context_length
from moezoo.data.encoders import encoder_for
from moezoo.data.overview import in_full
from moezoo.data.preferences import PairEncoder
from moezoo.data.records import PairsError
from moezoo.families import read_config
from moezoo.recipe import Recipe
from moezoo.tokenizer.added_tokens import add_tokens, tokens_beyond
from moezoo.tokenizer.tokenizer import template_fault
from moezoo.weights.repository import CONFIG
from moezoo.weights.source import Source


def read(files: Sequence[str], recipe: Recipe, *, may_be_pairs: bool = False) -> tuple[Data, Encoder]:
    """With `may_be_pairs`, records that only DPO can use are read as it would read them."""
    source = Source(recipe.model.name or "", revision=recipe.model.revision)
    name = source.base.name
    config, added = read_config(source.base.json(CONFIG), name), add_tokens(source.files, name, recipe.model)
    adapters = tokens_beyond(source.files, source.without_adapter().files, name) if source.adapter else []
    vocab_size = max([config.vocab_size, *(index + 1 for index in (*adapters, *added.ids.values()))])
    arguments = (
        added.files,
        name,
        vocab_size,
        recipe.data,
        datetime.now(),
        context_length(config),
        template_fault(source),
    )
    try:
        data = load_data(files, encoder := encoder_for(recipe)(*arguments).checked())
    except PairsError:
        if not may_be_pairs:
            raise
        data = load_data(files, encoder := PairEncoder(*arguments))
    encoder.warn_past_context(data.examples)
    return replace(data, examples=data.examples.for_model(config.spec(), is_gpu=True)), encoder


def describe(data: Data, encoder: Encoder, recipe: Recipe) -> Iterator[Text | str]:
    """Describes the data, in the batches that one GPU would get."""
    tokens, shares = recipe.train.micro_batch_tokens, bool(recipe.train.share_prefixes)
    data.examples.check_fit("train.micro_batch_tokens", tokens, shares)
    usual = max(GPU_TOKENS, data.examples.longest(shares))
    return in_full(data, encoder, recipe.train, usual if tokens == "auto" else tokens)
