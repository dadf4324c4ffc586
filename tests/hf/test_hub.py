"""Hub ids, against a stand-in hub on the loopback interface and a temporary cache."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
import torch
from huggingface_hub import constants

import moezoo
from moezoo.data.files import locate
from moezoo.hf.hub import open_repository
from tests import quantized, tiny

QWEN, GATED, COMMIT = "Qwen/Qwen2-57B-A14B", "meta-llama/Llama-3.1-8B", "c0ffee00" * 5
DATA = "some/set"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.split("?")[0].removeprefix("/api").removeprefix("/models").removeprefix("/datasets")
        parts = [*map(unquote, path.strip("/").split("/", 4)), "revision", "main"]
        name, kind, revision = "/".join(parts[:2]), parts[2], parts[3]
        folder = self.server.folder
        if kind in self.server.failing:
            return self.answer(self.server.status or (429 if kind == "revision" else 503))
        if name not in (QWEN, GATED, DATA):
            return self.answer(404, error="RepoNotFound")
        if name == GATED and self.headers.get("authorization") != "Bearer hf_right":
            return self.answer(403, error="GatedRepo")
        if revision not in ("main", "v1", "refs/convert/parquet", "refs/pr/3", "new/words", self.server.commit):
            return self.answer(404, error="RevisionNotFound")
        if kind == "revision":
            files = [{"rfilename": file.relative_to(folder).as_posix()} for file in folder.rglob("*.*")]
            return self.answer(200, json.dumps({"id": name, "sha": self.server.commit, "siblings": files}).encode())
        if not (folder / parts[4]).exists():
            return self.answer(404, error="EntryNotFound")
        self.server.asked.add(parts[4])
        return self.answer(200, (folder / parts[4]).read_bytes())

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": self.server.commit, "X-Error-Code": error}
        headers |= {"X-Error-Message": "Its own words"} if status == self.server.status else {}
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
    server.commit, server.failing, server.status = COMMIT, (), None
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


HELLO = [{"role": "user", "content": "Hello"}]
DOWN = ("revision", "resolve")


@pytest.fixture
def template(hub):
    tiny.edit_json(hub.folder / "tokenizer_config.json", remove=["chat_template"])
    (hub.folder / "chat_template.jinja").write_text("its own")


def test_a_hub_that_does_not_list_files_still_gives_the_whole_model(hub, template):
    hub.failing = ("revision",)
    assert moezoo.load_tokenizer(QWEN).apply_chat_template(HELLO) == "its own"
    assert_is(moezoo.from_pretrained(QWEN), hub.folder)


def test_a_template_that_the_cache_lacks_is_never_passed_over_in_silence(hub, template, cache, command):
    for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        open_repository(QWEN).fetch(file)
    for file in hub.folder.glob("*.safetensors*"):
        open_repository(QWEN).fetch(file.name)
    hub.failing = DOWN
    with pytest.raises(moezoo.MoezooError, match=r"chat_template\.jinja is not in the cache"):
        moezoo.load_tokenizer(QWEN)
    shutil.rmtree(next(cache.glob("*/.moezoo")))  # as when another program has filled the cache
    assert open_repository(QWEN).may_hide_template
    with pytest.raises(moezoo.MoezooError, match=r"chat template of .* is not in the cache"):
        moezoo.load_tokenizer(QWEN).apply_chat_template(HELLO)
    chats = tiny.write_lines(cache / "chats.jsonl", [{"prompt": "Q", "completion": "A"}])
    for more in ((), ("--set=data.on_error=skip",), ("--recipe=grpo",)):
        assert "data.template=plain" in command("data", chats, "--model", QWEN, *more, status=2).err
    command("data", chats, "--model", QWEN, "--set=data.template=plain")
    command("data", tiny.write_lines(cache / "texts.jsonl", [{"text": "T"}]), "--model", QWEN)
    command("export", QWEN, "--output=out")
    assert "result refuses chats" in " ".join(command("data", chats, "--model=out", status=2).err.split())
    command("generate", "out", "--prompt=Q", "--raw", "--max-new-tokens=1")


def test_a_model_that_is_known_to_have_no_template_needs_no_hub(hub):
    tiny.edit_json(hub.folder / "tokenizer_config.json", remove=["chat_template"])
    online = moezoo.load_tokenizer(QWEN).apply_chat_template(HELLO)
    hub.failing = DOWN
    assert moezoo.load_tokenizer(QWEN).apply_chat_template(HELLO) == online == "<s>User: Hello\n\n"


def test_a_new_commit_needs_disk_only_for_what_has_changed(hub):
    shards = sorted(file.name for file in hub.folder.glob("*.safetensors"))
    assert all(map(open_repository(QWEN).must_download, shards))
    moezoo.from_pretrained(QWEN)
    hub.commit = "beef" * 10
    (hub.folder / shards[0]).write_bytes(b"other")
    assert list(filter(open_repository(QWEN).must_download, shards)) == shards[:1]


@pytest.fixture
def shards(hub, tmp_path):
    """Returns a function from the end of a hub path to the contents of its files."""
    for name in ("a/train-0.txt", "a/train-1.txt", "a/b/train-2.txt", "a/.train-3.txt"):
        (hub.folder / name).parent.mkdir(exist_ok=True)
        (hub.folder / name).write_text(name[-5])
    return lambda end: "".join(file.path.read_text() for file in locate(f"hf://datasets/{DATA}{end}", tmp_path))


def test_a_glob_on_the_hub_matches_as_one_on_disk(shards):
    assert [shards(end) for end in ("/a/*.txt", "/**/*.txt", "/a/**", "/*/*/*-[12].txt")] == ["01", "201", "201", "2"]


@pytest.mark.parametrize(
    "revision", ["refs/convert/parquet", "refs%2Fconvert%2Fparquet", "~parquet", "refs/pr/3", "new%2Fwords"]
)
def test_a_revision_may_have_slashes(shards, revision):
    assert (shards(f"@{revision}/a/*.txt"), shards(f"@{revision}/a/train-1.txt")) == ("01", "1")


def test_with_the_hub_down_a_glob_gives_all_of_its_files_or_none(hub, shards, monkeypatch, capsys):
    assert shards("/a/train-1.txt") == "1"
    hub.failing = DOWN
    with pytest.raises(moezoo.MoezooError, match="Cannot fetch"):
        shards("/a/*.txt")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert shards("/a/*.txt") == "1" and "may not be all" in capsys.readouterr().err
    hub.failing = ()
    assert shards("/a/*.txt") == "01"
    hub.failing = DOWN
    assert (shards("/a/*.txt"), shards("/a/train-0.txt")) == ("01", "0")
    with pytest.raises(moezoo.MoezooError, match="Cannot fetch"):
        shards("/**/*.txt")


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


@pytest.mark.parametrize(
    ("status", "cause"), [(402, "allowance is spent"), (429, "too many requests"), (451, "refuses"), (503, "its own")]
)
@pytest.mark.parametrize("is_begun", [False, True])
def test_a_status_is_not_blamed_on_the_network(hub, status, cause, is_begun):
    if is_begun:
        moezoo.load_tokenizer(QWEN)
    hub.failing, hub.status = DOWN, status
    with pytest.raises(moezoo.MoezooError, match=f"HTTP {status}, .*{cause}.*Its own words") as raised:
        moezoo.from_pretrained(QWEN)
    assert not any(word in str(raised.value) for word in ("network", "connection", "reached", "online"))


def test_a_spent_allowance_is_named_when_only_the_weights_are_refused(hub):
    repository = open_repository(QWEN)
    hub.failing, hub.status = ("resolve",), 402
    with pytest.raises(moezoo.MoezooError, match=r"allowance is spent \(Its own words\)"):
        repository.fetch("model.safetensors.index.json")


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
        monkeypatch.setattr("moezoo.plan.machine.free_memory", lambda device: -(2**40))
    elif fault == "index":
        tiny.edit_json(hub.folder / "config.json", num_hidden_layers=3, remove=["layer_types"])
    else:
        data.write_text("{")
    assert messages[fault] in command("train", "lora", "--model", QWEN, "--data", data, status=2).err
    assert not any(file.endswith(".safetensors") for file in hub.asked)


def test_a_draft_layers_shard_is_downloaded_only_for_an_export(hub, checkpoint, tmp_path):
    shutil.rmtree(hub.folder)
    folder = shutil.copytree(checkpoint("deepseek_v3"), hub.folder)
    draft = {"model.layers.3.enorm.weight": torch.ones(2)}
    tiny.edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(draft))
    quantized.split(folder, draft.__contains__)
    model = moezoo.from_pretrained(QWEN)
    assert "model-00002-of-00002.safetensors" not in hub.asked
    moezoo.save_pretrained(model, "out")
    tiny.assert_close(tiny.tensors_in(tmp_path / "out"), tiny.tensors_in(folder), 0)


@pytest.mark.parametrize("method", ["awq", "compressed-tensors"])
def test_another_quantization_is_refused_before_weights_download(hub, method):
    tiny.edit_json(hub.folder / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(moezoo.MoezooError, match=f"names {method}"):
        moezoo.from_pretrained(QWEN)
    assert hub.asked == {"config.json"}
