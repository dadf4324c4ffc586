"""Kimi-K2: DeepSeek-V3 under another name."""

from typing import Any

from moezoo.families.deepseek_v3 import DeepseekV3


class KimiK2(DeepseekV3):
    @classmethod
    def portable(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Names the export as DeepSeek-V3, since transformers knows "kimi_k2" only through the checkpoint's Python."""
        return super().portable(raw) | {"model_type": "deepseek_v3"}
