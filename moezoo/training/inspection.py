"""`moezoo data`: what a run would make of some files."""

from collections.abc import Iterator, Sequence

import torch
from rich.text import Text

from moezoo.blueprint import Blueprint
from moezoo.data.added_tokens import tokens_beyond
from moezoo.data.cache import Data, load_data
from moezoo.data.encoder import Encoder
from moezoo.data.overview import in_full
from moezoo.methods import extend_vocabulary
from moezoo.planning.search import GPU_TOKENS
from moezoo.recipe import Recipe
from moezoo.training import choices
from moezoo.training.building import make_encoder
from moezoo.weights.source import Source


def read(files: Sequence[str], recipe: Recipe) -> tuple[Data, Encoder]:
    source = Source(recipe.model.name or "")
    blueprint = Blueprint(source.without_adapter(), torch.device("meta"))  # an adapter's tensors are not needed
    blueprint.files = source.files
    if source.adapter:
        own = tokens_beyond(source.files, source.without_adapter().files, source.base.name)
        blueprint.model.resize(max([blueprint.model.spec.vocab_size, *(index + 1 for index in own)]))
    extend_vocabulary(blueprint, recipe)
    encoder = make_encoder(blueprint, recipe)
    return load_data(files, encoder), encoder


def describe(data: Data, encoder: Encoder, recipe: Recipe) -> Iterator[Text | str]:
    """With the batches of one GPU, which is what the data is most likely being checked for."""
    tokens = recipe.train.micro_batch_tokens
    choices.check_examples_fit(data.examples, "train.micro_batch_tokens", tokens)
    return in_full(data, encoder, recipe.train, max(recipe.data.max_length, GPU_TOKENS) if tokens == "auto" else tokens)
