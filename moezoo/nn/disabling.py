"""Runs a model without its adapter: its LoRA, and the patches of added tokens and of ESFT's experts."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import nn

from moezoo.errors import UsageError, some
from moezoo.nn.decoder import unwrap
from moezoo.nn.linear import Lora
from moezoo.nn.patch import Patch, TunedExperts

_disabled: list[nn.Module] = []  # so that blocks may nest


@contextmanager
def disable_adapter(model: nn.Module) -> Iterator[None]:
    """Makes the model compute as its base does, until the block ends.

    It refuses a model whose base weights train in place, in a full fine-tune or through `also_train`.
    """
    decoder = unwrap(model)
    if decoder.trained_whole:
        raise UsageError(
            f"disable_adapter cannot undo also_train: the adapter has replaced {some(decoder.trained_whole)}, and the "
            "base's values are not kept. Train without also_train, or load the base as a second model."
        )
    if not (parts := list(_adapter_parts(decoder))) and decoder not in _disabled:
        raise UsageError(
            "The model has no adapter to disable, and a merge or a full fine-tune cannot be undone. Call "
            "moezoo.add_lora first, or load the base as a second model."
        )
    _disabled.append(decoder)
    try:
        with _without(parts):
            yield
    finally:
        _disabled.remove(decoder)


def without_lora(model: nn.Module) -> AbstractContextManager[None]:
    """Leaves out LoRA's factors alone, which changes no result while every B is zero."""
    return _without([each for each in _adapter_parts(model) if isinstance(each[-1], Lora)])


@contextmanager
def _without(parts: list[tuple[nn.Module, str, nn.Module]]) -> Iterator[None]:
    try:
        for owner, name, _ in parts:
            setattr(owner, name, None)
        yield
    finally:
        for owner, name, part in parts:
            setattr(owner, name, part.train(owner.training))


def _adapter_parts(module: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, Lora | Patch | TunedExperts):
            yield module, name, child
        else:
            yield from _adapter_parts(child)
