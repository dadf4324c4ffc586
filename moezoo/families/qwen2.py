"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and an optional window in the later layers."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from moezoo.families.config import Config
from moezoo.spec import MlpSpec, ModelSpec, MoeSpec, usual_layer


class Qwen2(Config):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768

    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def spec(self) -> ModelSpec:
        if "sliding_attention" in (self.layer_types or ()) and not self.use_sliding_window:
            raise ValueError("layer_types has sliding_attention, but use_sliding_window is false")
        usual = ["sliding_attention" if self._slides(n) else "full_attention" for n in range(self.num_hidden_layers)]
        return self.decoder(
            usual_layer(self.grouped_query(window=self._window(kind), **self._attention()), self._feed_forward(index))
            for index, kind in enumerate(self.each_layer("layer_types", self.layer_types, usual))
        )

    def _window(self, kind: str) -> int | None:
        return (self.sliding_window or None) if kind == "sliding_attention" and self.use_sliding_window else None

    def _slides(self, index: int) -> bool:
        return index >= self.max_window_layers

    def _attention(self) -> dict[str, Any]:
        return {"qkv_bias": True}

    def _feed_forward(self, index: int) -> MlpSpec | MoeSpec:
        return MlpSpec(self.intermediate_size)
