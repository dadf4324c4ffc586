"""Lists the files of a hub repository, remembers the list for when the hub does not answer, and says why it did not."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub

_REFUSALS = {
    402: ("the account's download allowance is spent", "Wait for a new one, raise it, or set another HF_TOKEN"),
    429: ("it has had too many requests", "Try again in some minutes. With HF_TOKEN set, it allows more"),
}
_REFUSED = "it refuses the request", "Check the name, and if it is private or gated, set HF_TOKEN"
_BROKEN = "it has a fault of its own", "Try again later"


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


def http_status(error: BaseException) -> int | None:
    """Returns the status with which the hub refused a request. The client may have wrapped that error in another."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or (http_status(error.__cause__) if error.__cause__ else None)


def hub_fault(error: BaseException) -> str:
    """Returns a clause that says why a request to the hub failed, and a sentence with the fix."""
    cause = error if hasattr(error, "response") else error.__cause__ or error
    if hub.constants.HF_HUB_OFFLINE:
        return "offline mode is on (HF_HUB_OFFLINE). Go online once."
    if isinstance(cause, hub.errors.FileMetadataError):
        return f"the server does not answer as the hub does ({cause}). Check HF_ENDPOINT and any proxy."
    if (status := http_status(error)) is None:
        return f"the network failed ({cause}). Check the connection."
    reason, fix = _REFUSALS.get(status, _BROKEN if status >= 500 else _REFUSED)
    text = getattr(cause, "server_message", None)
    return f"the hub answers HTTP {status}, as {reason}{f' ({text})' if text else ''}. {fix}."


def _path(name: str, kind: str, revision: str | None) -> Path:
    """Lies in the hub's cache, so that it travels with the files to an offline machine."""
    folder = Path(hub.constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}", ".moezoo")
    return folder / f"{hashlib.sha256((revision or 'main').encode()).hexdigest()[:16]}.json"
