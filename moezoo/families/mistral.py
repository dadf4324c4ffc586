"""Mistral: Llama with a window in every layer."""

from typing import Literal

from pydantic import PositiveInt

from moezoo.families.config import Config
from moezoo.spec import MlpSpec, ModelSpec, usual_layer


class Mistral(Config):
    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096
    layer_types: Literal[None] = None  # with these, transformers reads the model as another family

    def spec(self) -> ModelSpec:
        layer = usual_layer(self.grouped_query(window=self.sliding_window), MlpSpec(self.intermediate_size))
        return self.decoder([layer] * self.num_hidden_layers)
