"""Reads a run's data, and divides it into examples to train on and examples to evaluate on."""

from moezoo.checkpoints.checkpoint import Manifest
from moezoo.data.batching import held_out_mask
from moezoo.data.cache import Data, load_data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.errors import DataError
from moezoo.ranks import exchange, leaders_first
from moezoo.recipe import Recipe
from moezoo.training.cautions import warn_of_overlap


def read_datasets(
    recipe: Recipe, encoder: Encoder, earlier: Manifest | None = None
) -> tuple[Data, Examples, Examples, str | None]:
    """The training files, the examples to train on, those that are held out, and the digest of their files."""
    settings = recipe.data
    data, *others = leaders_first(
        lambda: [load_data(files, encoder) for files in (settings.train, settings.eval) if files]
    )
    if len(set(exchange(tuple(each.digest for each in (data, *others))))) > 1:
        raise DataError("The ranks do not all see the same data. Give each node the same files and the same model.")
    if others:
        warn_of_overlap(data.hashes_N, others[0].hashes_N)
        return data, data.examples, others[0].examples, others[0].digest
    if not settings.eval_fraction:
        return data, data.examples, data.examples[:0], None
    held_N = held_out_mask(len(data.examples), settings.eval_fraction, recipe.train.seed)
    warn_of_overlap(data.hashes_N[~held_N], data.hashes_N[held_N])
    return data, data.examples[~held_N], data.examples[held_N], None
