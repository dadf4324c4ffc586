"""Chooses how a recipe's records are read."""

from moezoo.data.encoder import Encoder
from moezoo.data.preferences import PairEncoder
from moezoo.data.prompts import PromptEncoder
from moezoo.recipe import Recipe

# By the recipe's table. With none, it is `Encoder`.
ENCODERS: dict[str, type[Encoder]] = {"dpo": PairEncoder, "grpo": PromptEncoder}


def encoder_for(recipe: Recipe) -> type[Encoder]:
    return next((encoder for table, encoder in ENCODERS.items() if getattr(recipe, table)), Encoder)
