"""Where the repository's recipes/ and models/ are: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path


def bundled(folder: str) -> Path:
    package = Path(__file__).parent
    return package / f"_{folder}" if (package / f"_{folder}").is_dir() else package.parent / folder
