"""Refuses by name the arguments of code that was written for `transformers`, where moezoo would not obey them."""

from collections.abc import Mapping
from typing import Any

from moezoo.errors import UsageError


def is_neutral(value: Any, neutral: Any) -> bool:
    return value is None or (isinstance(value, int | float) and value == neutral)


def refuse_others(function: str, arguments: Mapping[str, Any], neutral: Mapping[str, Any]) -> None:
    """Lets pass only an argument that `neutral` lists, with the value that asks for nothing."""
    for name, value in arguments.items():
        if name not in neutral:
            raise UsageError(f"{function} does not take {name}. Leave it out.")
        if not is_neutral(value, neutral[name]):
            raise UsageError(f"{function} takes {name} only as {neutral[name]}. Leave it out.")
