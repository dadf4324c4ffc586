"""The published models in models/, and the recipes in recipes/."""

import tomllib
from typing import Any

from moezoo.bundled import bundled


def models() -> list[dict[str, Any]]:
    entries = (tomllib.loads(path.read_text(encoding="utf-8")) for path in bundled("models").glob("*.toml"))
    return sorted(entries, key=lambda entry: (entry["figures"]["model_type"], entry["parameters"], entry["id"]))


def recipes() -> dict[str, str]:
    """Each one's name, and the comment on its first line."""
    paths = sorted(bundled("recipes").glob("*.toml"), key=lambda path: (path.stem not in ("full", "lora"), path.stem))
    return {path.stem: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ") for path in paths}
