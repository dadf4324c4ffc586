"""Llama 2 and 3, and the many dense models published in their shape."""

from moezoo.families.config import Config
from moezoo.spec import MlpSpec, ModelSpec, usual_layer


class Llama(Config):
    attention_bias: bool = False
    mlp_bias: bool = False

    def spec(self) -> ModelSpec:
        attention = self.grouped_query(qkv_bias=self.attention_bias, out_bias=self.attention_bias)
        layer = usual_layer(attention, MlpSpec(self.intermediate_size, self.mlp_bias))
        return self.decoder([layer] * self.num_hidden_layers)
