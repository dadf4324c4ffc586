"""Mixture-of-experts language models in pure PyTorch, and a fast trainer to fine-tune them.

The names listed here are the whole public interface. They load on first use, so that `moezoo --help` needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moezoo.errors import MoezooError

if TYPE_CHECKING:
    from moezoo.inference.generation import generate as generate
    from moezoo.loading.pretrained import from_config as from_config
    from moezoo.loading.pretrained import from_pretrained as from_pretrained
    from moezoo.nn.disabling import disable_adapter as disable_adapter
    from moezoo.nn.lora import add_lora as add_lora
    from moezoo.recipe import Recipe as Recipe
    from moezoo.tokenizer.tokenizer import load_tokenizer as load_tokenizer
    from moezoo.training.loop import finetune as finetune
    from moezoo.weights.adapter_export import save_adapter as save_adapter
    from moezoo.weights.export import save_pretrained as save_pretrained
    from moezoo.weights.merge import merge_lora as merge_lora

_HOMES = {
    "Recipe": "recipe",
    "add_lora": "nn.lora",
    "disable_adapter": "nn.disabling",
    "finetune": "training.loop",
    "from_config": "loading.pretrained",
    "from_pretrained": "loading.pretrained",
    "generate": "inference.generation",
    "load_tokenizer": "tokenizer.tokenizer",
    "merge_lora": "weights.merge",
    "save_adapter": "weights.adapter_export",
    "save_pretrained": "weights.export",
}
__all__ = ["MoezooError"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moezoo' has no attribute {name!r}")
    return getattr(import_module(f"moezoo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
