"""Tells the experts' GEMMs that a forward pass only serves backward, which never reads their output."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

IS_OUTPUT_WANTED = ContextVar("is_output_wanted", default=True)  # read inside operators, so no graph depends on it


@contextmanager
def output_unwanted() -> Iterator[None]:
    """Skips the down projection and leaves the experts' output undefined."""
    token = IS_OUTPUT_WANTED.set(False)
    try:
        yield
    finally:
        IS_OUTPUT_WANTED.reset(token)
