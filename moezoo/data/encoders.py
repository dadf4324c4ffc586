"""Chooses how a recipe's records are read."""

from moezoo.data.encoder import Encoder
from moezoo.data.preferences import PairEncoder
from moezoo.recipe import Recipe

ENCODERS: dict[str, type[Encoder]] = {"dpo": PairEncoder}  # by the recipe's table. With none, it is `Encoder`


def encoder_for(recipe: Recipe) -> type[Encoder]:
    return next((encoder for table, encoder in ENCODERS.items() if getattr(recipe, table)), Encoder)
