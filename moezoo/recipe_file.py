"""Finds, reads and spells the TOML of recipes."""

import json
import re
import reprlib
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from moezoo.bundled import bundled
from moezoo.errors import UsageError, suggest

_MOST_BYTES, _MOST_DEPTH = 2**22, 32
_LONG_KEY = re.compile(
    rf"""(?:^|[\[{{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){{{_MOST_DEPTH}}}""", re.MULTILINE
)
SHORT = reprlib.Repr()
SHORT.maxstring = SHORT.maxother = 200


def presets() -> dict[str, Path]:
    """Returns the bundled recipes by name, the general ones first."""
    paths = {path.stem: path for path in sorted(bundled("recipes").glob("*.toml"))}
    return {name: paths[name] for name in ("full", "lora", "esft", "dpo", "grpo")} | paths


def as_toml(value: Any) -> str:
    if isinstance(value, BaseModel):
        return as_toml(value.model_dump(exclude_defaults=True))
    if isinstance(value, dict):
        keys = (key if re.fullmatch(r"[\w-]+", key, re.ASCII) else as_toml(key) for key in value)
        pairs = ", ".join(f"{key} = {as_toml(item)}" for key, item in zip(keys, value.values(), strict=True))
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_toml, value))}]"
    # JSON spells the other types as TOML does, except that TOML forbids a raw DEL.
    return json.dumps(value, ensure_ascii=False, allow_nan=False).replace("\x7f", r"\u007f")


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError for bad TOML, and for nesting that would exhaust the parser's stack or memory."""
    with suppress(RecursionError):
        if not _LONG_KEY.search(text) and _depth(tables := tomllib.loads(text)) <= _MOST_DEPTH:
            return tables
    raise ValueError(f"it is nested over {_MOST_DEPTH} deep")


def _depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, items), default=0) if isinstance(value, dict | list) else 0


def read_tables(source: str) -> dict[str, Any]:
    """Reads a file, or else the bundled recipe of that name."""
    path = Path(source).expanduser()
    if not path.is_file():
        if source not in (named := presets()):
            raise UsageError(f"{source} is neither a file nor a bundled recipe. {suggest(source, named)}")
        path = named[source]
    try:
        with path.open("rb") as file:
            if len(content := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise UsageError(f"{source} has over 4 MiB, too much for a recipe. If it is data, give it as --data.")
        text = content.decode(json.detect_encoding(content))
        return parse_toml(text)
    except OSError as error:
        raise UsageError(f"Cannot read {source}: {error.strerror}.") from error
    except ValueError as error:
        # The line is shown with escapes, as the cause may be a character that cannot be seen.
        at = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = " The line is " + SHORT.repr(text.split("\n")[int(at[1]) - 1]) + "." if at else ""
        raise UsageError(f"{source} is not valid TOML in UTF-8: {error}.{line}") from error
