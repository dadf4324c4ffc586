"""Mixture-of-experts language models in pure PyTorch, and a fast trainer to fine-tune them.

The names listed here are the whole public interface. They load on first use, so that `moezoo --help` needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moezoo.errors import MoezooError

if TYPE_CHECKING:
    from moezoo.hf.peft_write import merge_lora as merge_lora
    from moezoo.hf.peft_write import save_adapter as save_adapter
    from moezoo.hf.write import save_pretrained as save_pretrained
    from moezoo.inference.api import generate as generate
    from moezoo.model import from_config as from_config
    from moezoo.model import from_pretrained as from_pretrained
    from moezoo.nn.lora import add_lora as add_lora
    from moezoo.nn.lora import disable_adapter as disable_adapter
    from moezoo.recipe import Recipe as Recipe
    from moezoo.tokenizer.api import load_tokenizer as load_tokenizer
    from moezoo.train.loop import finetune as finetune

_HOMES = {
    "Recipe": "recipe",
    "add_lora": "nn.lora",
    "disable_adapter": "nn.lora",
    "finetune": "train.loop",
    "from_config": "model",
    "from_pretrained": "model",
    "generate": "inference.api",
    "load_tokenizer": "tokenizer.api",
    "merge_lora": "hf.peft_write",
    "save_adapter": "hf.peft_write",
    "save_pretrained": "hf.write",
}
__all__ = ["MoezooError"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moezoo' has no attribute {name!r}")
    return getattr(import_module(f"moezoo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
