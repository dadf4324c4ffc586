"""Opens a set of model files: a folder, or one commit of a hub repository by way of the standard cache."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from moezoo.errors import ModelError, MoezooError, ResourceError

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
KEPT_EXPERTS_FILE = "kept_experts.json"  # of a pruned model: by layer, the number that each expert had
_ANCHORS = (CONFIG, ADAPTER_CONFIG, TOKENIZER_CONFIG)  # a repository that we can use has one of these
# A model loads without these, but then learns or generates other tokens.
_DECISIVE = (TEMPLATE_FILE, TOKENIZER_CONFIG, GENERATION_CONFIG, TOOL_TEMPLATE_FILE)


_REFUSALS = {
    402: ("the account's download allowance is spent", "Wait for a new one, raise it, or set another HF_TOKEN"),
    429: ("it has had too many requests", "Try again in some minutes. With HF_TOKEN set, it allows more"),
}
_REFUSED = "it refuses the request", "Check the name, and if it is private or gated, set HF_TOKEN"
_BROKEN = "it has a fault of its own", "Try again later"


@dataclass(frozen=True)
class Repository:
    name: str  # a hub id, or an absolute path
    folder: Path  # for the hub, the commit's snapshot in the cache
    commit: str | None = None
    remote: frozenset[str] = frozenset()  # the hub's files; offline, only those that must not be missing
    token: str | bool | None = field(default=None, repr=False)
    online: bool = False
    listed: bool = True  # false if the hub has never said which files this commit has
    fault: str = ""  # why it is not online, and the fix

    @property
    def may_hide_template(self) -> bool:
        """Tells whether the hub may have a chat template for this model that cannot be asked for now."""
        if self.listed or self.online:
            return False
        config = self.folder / TOKENIZER_CONFIG
        return (
            not config.is_file() or hub.try_to_load_from_cache(self.name, TEMPLATE_FILE, revision=self.commit) is None
        )

    def has(self, file: str) -> bool:
        if file in self.remote or (self.folder / file).is_file():
            return True
        if not self.listed and self.online:
            with _hub_errors(self.name), suppress(hub_errors.RemoteEntryNotFoundError):
                return _is_served(self.name, file, self.commit, self.token)
        return False

    def must_download(self, file: str) -> bool:
        """Tells whether fetching a file takes disk space. The cache shares one that another commit had unchanged."""
        if not self.online or (self.folder / file).is_file() or not self.has(file):
            return False
        if not any((snapshot / file).is_file() for snapshot in self.folder.parent.iterdir()):
            return True
        with _hub_errors(self.name):
            plan = hub.hf_hub_download(self.name, file, revision=self.commit, token=self.token, dry_run=True)
        return plan.will_download

    def fetch(self, file: str) -> Path:
        """Returns the file's path, after downloading it if need be."""
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts or set(file) & set("\\:\0"):
            raise ModelError(f"{self.name} refers to {file!r}, which is outside the repository. It was not read.")
        if (self.folder / file).is_file():
            return self.folder / file
        if self.online and self.has(file):
            with _hub_errors(self.name):
                return Path(hub.hf_hub_download(self.name, file, revision=self.commit, token=self.token))
        if self.commit and not self.online:
            raise ModelError(f"{self.name}: {file} is not in the cache, and {self.fault}")
        raise ModelError(f"{self.name} has no {file}. Check the name, or copy the model again.")

    def read(self, file: str) -> bytes:
        try:
            return self.fetch(file).read_bytes()
        except OSError as error:
            raise ModelError(f"Cannot read {file} of {self.name}: {error.strerror}.") from error

    def json(self, file: str) -> dict[str, Any]:
        return parse_object(self.read(file), f"{file} of {self.name}")


def open_repository(name: str, revision: str | None = None, token: str | bool | None = None) -> Repository:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return Repository(str(path.absolute()), path.absolute())
    if path.is_file():
        raise ModelError(f"{name} is a file. Give the folder that holds the model, or a hub id.")
    with _hub_errors(name):
        anchor = _anchor(name, revision, token)
    snapshot, commit = anchor.parent, anchor.parent.name
    with suppress(Exception):  # however the hub fails to answer, the cache may hold all that is needed
        return Repository(
            name, snapshot, commit, frozenset(fetch_listing(name, "model", commit, token).files), token, True
        )
    try:  # a mirror, or a hub that limits requests, may send files that it does not list
        online, fault = _is_served(name, anchor.name, commit, token), ""
    except Exception as error:
        online, fault = False, hub_fault(error)
    listing = last_listing(name, "model", commit)
    remote = frozenset(file for file in (listing.files if listing else ()) if online or file in _DECISIVE)
    return Repository(name, snapshot, commit, remote, token, online, listing is not None, fault)


def _is_served(name: str, file: str, commit: str | None, token: str | bool | None) -> bool:
    return bool(hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=commit), token=token, timeout=10))


def _anchor(name: str, revision: str | None, token: str | bool | None) -> Path:
    """Returns a first file in the cache. It pins the revision, so that all files come from one commit."""
    for anchor in _ANCHORS:
        try:
            return Path(hub.hf_hub_download(name, anchor, revision=revision, token=token))
        except hub_errors.RemoteEntryNotFoundError:
            continue
        except hub_errors.LocalEntryNotFoundError:
            for other in _ANCHORS:
                if isinstance(cached := hub.try_to_load_from_cache(name, other, revision=revision), str):
                    return Path(cached)
            raise
    raise ModelError(f"{name} has no {CONFIG}, so it is not a model in the Hugging Face format.")


class Listing(NamedTuple):
    commit: str
    files: list[str]


def fetch_listing(name: str, kind: str, revision: str | None, token: str | bool | None = None) -> Listing:
    """Lists the files of a "model" or a "dataset", and caches the list. Raises whatever the hub's client does."""
    info: Any = hub.HfApi().repo_info(name, repo_type=kind, revision=revision, token=token, timeout=30)
    listing = Listing(str(info.sha), [file.rfilename for file in info.siblings or ()])
    with suppress(OSError):
        (path := _listing_path(name, kind, revision)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(listing))
    return listing


def last_listing(name: str, kind: str, revision: str | None) -> Listing | None:
    with suppress(OSError, ValueError, TypeError):
        return Listing(*json.loads(_listing_path(name, kind, revision).read_bytes()))
    return None


def _listing_path(name: str, kind: str, revision: str | None) -> Path:
    """Returns a path in the hub's cache, so that a listing travels with the files to an offline machine."""
    folder = Path(hub.constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}", ".moezoo")
    return folder / f"{hashlib.sha256((revision or 'main').encode()).hexdigest()[:16]}.json"


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except MoezooError:
        raise
    except hub_errors.HFValidationError as error:
        raise ModelError(f"{name!r} is neither a folder nor a hub id such as Qwen/Qwen2-57B-A14B.") from error
    except hub_errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated. Ask for access at https://huggingface.co/{name}, then {log_in}.") from error
    except hub_errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} has no such revision. Give a branch, a tag or a commit of it.") from error
    except Exception as error:  # the client raises its HTTP library's errors too, and that library varies
        if (status := http_status(error)) in (401, 403, 404):
            raise ModelError(
                f"{name} is not a folder, and the hub has no such repository or refuses it (HTTP {status}). "
                f"Check the spelling; if it is private, {log_in}."
            ) from error
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise ResourceError(f"Cannot store {name} in the hub cache: {error}. Point HF_HOME elsewhere.") from error
        raise ModelError(
            f"{name} is not a folder and is not wholly in the hub cache, and {hub_fault(error)}"
        ) from error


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


def parse_object(content: bytes, place: str) -> dict[str, Any]:
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{place} is not valid JSON ({error}). Repair it, or download it again.") from error
    if not isinstance(parsed, dict):
        raise ModelError(f"{place} must hold a JSON object. Repair it, or download it again.")
    return parsed


def json_bytes(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"
