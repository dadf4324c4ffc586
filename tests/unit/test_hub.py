"""Hub ids, against a stand-in hub on the loopback interface and a temporary cache."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

import moezoo
from tests import tiny

QWEN, GATED, COMMIT = "Qwen/Qwen2-57B-A14B", "meta-llama/Llama-3.1-8B", "c0ffee00" * 5


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.split("?")[0].removeprefix("/api/models").strip("/").split("/", 4)
        name, kind, revision = "/".join(parts[:2]), parts[2], parts[3]
        folder = self.server.folder
        if name not in (QWEN, GATED):
            return self.answer(404, error="RepoNotFound")
        if name == GATED and self.headers.get("authorization") != "Bearer hf_right":
            return self.answer(403, error="GatedRepo")
        if revision not in ("main", "v1", COMMIT):
            return self.answer(404, error="RevisionNotFound")
        if kind == "revision":
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            return self.answer(200, json.dumps({"id": name, "sha": COMMIT, "siblings": files}).encode())
        if not (folder / parts[4]).exists():
            return self.answer(404, error="EntryNotFound")
        self.server.asked.add(parts[4])
        return self.answer(200, (folder / parts[4]).read_bytes())

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT, "X-Error-Code": error}
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(cache, own_checkpoint, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.asked = own_checkpoint(save={"max_shard_size": "100KB"}), set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    yield server
    server.shutdown()
    server.server_close()


def assert_is(model, folder):
    assert torch.equal(model(tiny.token_ids()).logits, moezoo.from_pretrained(folder)(tiny.token_ids()).logits)


def test_the_id_loads_from_a_cache_offline(cache, checkpoint):
    repository = cache / "models--Qwen--Qwen2-57B-A14B"
    shutil.copytree(checkpoint(), repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    assert_is(moezoo.from_pretrained(QWEN), checkpoint())
    assert moezoo.load_tokenizer(QWEN).eos_token_id == tiny.EOS


def test_a_download_serves_again_with_no_network(hub):
    (hub.folder / "modeling.py").write_text("raise SystemExit")
    assert_is(moezoo.from_pretrained(QWEN), hub.folder)
    assert "modeling.py" not in hub.asked
    hub.shutdown()
    hub.server_close()
    assert_is(moezoo.from_pretrained(QWEN), hub.folder)
    with pytest.raises(moezoo.MoezooError, match="the network failed"):
        moezoo.from_pretrained(GATED)


def test_an_adapter_names_the_commit_of_its_base(hub, tmp_path):
    model = moezoo.from_pretrained(GATED, token="hf_right", revision="v1")
    moezoo.add_lora(model)
    moezoo.save_adapter(model, "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (GATED, COMMIT)
    assert_is(moezoo.from_pretrained("adapter", token="hf_right"), hub.folder)


def test_meta_needs_the_config_alone(hub):
    assert moezoo.from_pretrained(QWEN, device="meta").device.type == "meta"
    assert hub.asked == {"config.json"}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (GATED, {}, "is gated.*HF_TOKEN"),
        ("Qwen/Qwen2-75B", {}, "no such repository"),
        (QWEN, {"revision": "v9"}, "no such revision"),
        ("./no/such/folder", {}, "neither a folder nor a hub id"),
    ],
)
def test_a_repository_that_cannot_be_had_is_explained(hub, name, options, message):
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.from_pretrained(name, **options)


def test_offline_mode_is_named(cache):
    with pytest.raises(moezoo.MoezooError, match="HF_HUB_OFFLINE"):
        moezoo.from_pretrained(QWEN)


@pytest.mark.parametrize("fault", ["disk", "memory", "index", "data"])
def test_what_can_be_checked_is_checked_before_weights_download(hub, command, data, monkeypatch, fault):
    messages = {"disk": "of disk in", "memory": "of memory on", "index": "is missing model.layers.2", "data": "line 1"}
    if fault == "disk":
        monkeypatch.setattr(
            shutil, "disk_usage", lambda path: SimpleNamespace(free=1000 if "cache" in path.parts else 2**40)
        )
    elif fault == "memory":
        monkeypatch.setattr("moezoo.planning.machine.free_memory", lambda device: -(2**40))
    elif fault == "index":
        tiny.edit_json(hub.folder / "config.json", num_hidden_layers=3, remove=["layer_types"])
    else:
        data.write_text("{")
    assert messages[fault] in command("train", "lora", "--model", QWEN, "--data", data, status=2).err
    assert not any(file.endswith(".safetensors") for file in hub.asked)
