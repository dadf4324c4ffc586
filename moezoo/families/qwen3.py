"""Qwen3: Qwen2 with a norm on each query and key head in place of the biases."""

from typing import Any

from pydantic import PositiveInt

from moezoo.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def _attention(self) -> dict[str, Any]:
        return {"qkv_bias": self.attention_bias, "out_bias": self.attention_bias, "qk_norm": "head"}
