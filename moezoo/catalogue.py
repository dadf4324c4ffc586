"""The published models in models/, and the recipes in recipes/."""

import tomllib
from typing import Any

from moezoo.bundled import bundled
from moezoo.recipe_file import presets


def models() -> list[dict[str, Any]]:
    entries = (tomllib.loads(path.read_text(encoding="utf-8")) for path in bundled("models").glob("*.toml"))
    return sorted(entries, key=lambda entry: (entry["figures"]["model_type"], entry["parameters"], entry["id"]))


def recipes() -> dict[str, str]:
    """Returns each bundled recipe's name, with the comment on its first line."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in presets().items()}
    return {name: text.partition("\n")[0].removeprefix("# ") for name, text in texts.items()}
