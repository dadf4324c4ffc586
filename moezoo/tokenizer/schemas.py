"""Describes a Python function to a model, as the JSON schema that a chat template prints."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from moezoo.errors import UsageError

Schema = dict[str, Any]

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", NoneType: "null", dict: "object"}
_JSON_TYPES |= {list: "array", tuple: "array"}


def schema_of(function: Callable[..., Any]) -> Schema:
    """Describes a function by its type hints and its Google-style docstring, with the keys that transformers writes."""
    name = getattr(function, "__name__", None)
    if not (name and (docstring := inspect.getdoc(function))):
        raise UsageError(f"The tool {name or function} must be a function with a docstring, which the model reads.")
    description, *rest = re.split(r"(?m)^\s*(Args|Returns|Raises):", docstring)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    _, *listed = re.split(r"(?m)^\s*(\w+)(?: ?\([^)\n]*\))?:", sections.get("Args", ""))
    notes = {key: re.sub(r"\s*\n\s*", " ", text.strip()) for key, text in zip(listed[::2], listed[1::2], strict=True)}
    parameters, properties = inspect.signature(function).parameters, {}
    try:
        hints = get_type_hints(function)
        for key in parameters:
            if key not in hints or key not in notes:
                raise TypeError(f"{key} needs {'a type hint' if key not in hints else 'a line under Args:'}")
            properties[key] = _type_schema(hints[key]) | _described(notes[key])
    except (NameError, TypeError, ValueError) as error:
        raise UsageError(f"The tool {name} cannot be described to the model: {error}.") from None
    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    taken = {"type": "object", "properties": properties, **({"required": required} if required else {})}
    schema: Schema = {"name": name, "description": description.strip(), "parameters": taken}
    with suppress(KeyError, TypeError):  # a result needs no hint, and may be of any type
        schema["return"] = _type_schema(hints["return"])
        schema["return"]["description"] = sections["Returns"].strip()
    return {"type": "function", "function": schema}


def _described(note: str) -> Schema:
    if choices := re.search(r"(?i)\(choices:(.*)\)\Z", note):
        listed = [each.strip() if isinstance(each, str) else each for each in json.loads(choices[1])]
        return {"enum": listed, "description": note[: choices.start()].strip()}
    return {"description": note}


def _type_schema(hint: Any) -> Schema:
    origin, inner = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return {}
    if origin is Literal or (inspect.isclass(origin) and issubclass(origin, Enum)):
        values = list(inner or (member.value for member in hint))
        return _one_of(_type_schema(type(value))["type"] for value in values) | {"enum": values}
    if origin in (Union, UnionType):
        options = [_type_schema(each) for each in inner if each is not NoneType]
        are_plain = all(list(each) == ["type"] for each in options)
        either = _one_of(sorted(each["type"] for each in options)) if are_plain else {"anyOf": options}
        return (options[0] if len(options) == 1 else either) | ({"nullable": True} if NoneType in inner else {})
    if origin not in _JSON_TYPES:
        raise TypeError(f"JSON has no type for {inspect.formatannotation(hint)}")
    schema: Schema = {"type": _JSON_TYPES[origin]}
    if origin is dict and inner:
        return schema | {"additionalProperties": _type_schema(inner[1])}
    if origin is tuple and inner and ... not in inner:
        return schema | {"prefixItems": list(map(_type_schema, inner))}
    return schema | ({"items": _type_schema(inner[0])} if inner else {})


def _one_of(types: Iterable[str]) -> Schema:
    distinct = list(dict.fromkeys(types))
    return {"type": distinct[0] if len(distinct) == 1 else distinct}
