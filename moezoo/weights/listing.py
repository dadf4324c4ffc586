"""Lists the files of a hub repository, and remembers the list for when the hub cannot be reached."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub


class Listing(NamedTuple):
    commit: str
    files: list[str]


def fetch_listing(name: str, kind: str, revision: str | None, token: str | bool | None = None) -> Listing:
    """Asks the hub for the files of a "model" or a "dataset". Raises whatever its client does."""
    info: Any = hub.HfApi().repo_info(name, repo_type=kind, revision=revision, token=token, timeout=30)
    listing = Listing(str(info.sha), [file.rfilename for file in info.siblings or ()])
    with suppress(OSError):
        (path := _path(name, kind, revision)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(listing))
    return listing


def last_listing(name: str, kind: str, revision: str | None) -> Listing | None:
    with suppress(OSError, ValueError, TypeError):
        return Listing(*json.loads(_path(name, kind, revision).read_bytes()))
    return None


def _path(name: str, kind: str, revision: str | None) -> Path:
    """Lies in the hub's cache, so that it travels with the files to an offline machine."""
    folder = Path(hub.constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}", ".moezoo")
    return folder / f"{hashlib.sha256((revision or 'main').encode()).hexdigest()[:16]}.json"
