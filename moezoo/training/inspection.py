"""Checks of the data against the model, for `moezoo data` and before a run.  V vocab, D hidden size."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from rich.text import Text
from torch import Tensor

from moezoo.blueprint import Blueprint
from moezoo.console import warn
from moezoo.data.added_tokens import tokens_beyond
from moezoo.data.cache import Data, load_data
from moezoo.data.encoder import Encoder
from moezoo.data.overview import in_full
from moezoo.methods import extend_vocabulary
from moezoo.nn.parts import patches, tables
from moezoo.planning.search import GPU_TOKENS
from moezoo.recipe import Recipe
from moezoo.training import choices
from moezoo.training.building import make_encoder
from moezoo.weights.source import Source

_FAINT = 0.1  # of the median norm of a row
_ALIKE = 0.999  # the cosine of two rows. For SmolLM2's end of turn, tuning took it from 1.000 to 0.991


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


def warn_of_overlap(trained_N: NDArray[np.int64], held_out_N: NDArray[np.int64]) -> None:
    """Takes the examples' hashes."""
    if shared := int(np.isin(held_out_N, trained_N).sum()):
        warn(
            f"{shared:,} of {len(held_out_N):,} evaluation examples also occur in the training data, "
            "so the evaluation loss will look better than it is."
        )


def warn_of_untrained_end(encoder: Encoder, blueprint: Blueprint) -> None:
    model, token = blueprint.model, encoder.chat.end_of_turn
    if token is None or token >= encoder.vocab_size or model.head_VD.requires_grad:
        return
    is_trained = any(token in patch.ids for name, patch in patches(model).items() if name in tables(model))
    if not is_trained and any(_looks_untrained(blueprint.read(name), token) for name in tables(model)):
        warn(
            f"The end-of-turn token {encoder.tokenizer.decode([token])!r} looks untrained in this model, and this run "
            "leaves its row frozen, so the result may never stop. Train it by naming it in model.add_special_tokens, "
            "start from the instruct model, or use a template that ends with EOS, such as --set data.template=alpaca."
        )


def _looks_untrained(matrix_VD: Tensor, token: int) -> bool:
    """A token that was never an input decays towards zero. All that were never a target drift the same way."""
    row_D = matrix_VD[token].float()
    norms_V, products_V = (
        torch.cat([measure(part.float()) for part in matrix_VD.split(4096)])
        for measure in (lambda rows: rows.norm(dim=1), lambda rows: rows @ row_D)
    )
    twins = int((products_V > _ALIKE * norms_V * norms_V[token]).sum()) - 1
    return bool(norms_V[token] < _FAINT * norms_V.median()) or twins >= 2
