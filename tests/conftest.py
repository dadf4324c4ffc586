import json
import os
import shutil
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
from hypothesis import settings

from moezoo import cli
from moezoo.cli import process
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """A test runs in its own folder, on the CPU, and reaches the hub only if it is marked `full`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if not request.node.get_closest_marker("full"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Makes a tiny checkpoint, once for each set of arguments. Do not change it: use `own_checkpoint`."""
    made = {}

    def make(family="qwen2_moe", **options):
        key = json.dumps([family, options], default=str)
        if key not in made:
            made[key] = tiny.write_checkpoint(tmp_path_factory.mktemp(family), family, **options)
        return made[key]

    return make


@pytest.fixture
def own_checkpoint(checkpoint, tmp_path):
    return lambda *family, **options: shutil.copytree(checkpoint(*family, **options), tmp_path / "own")


@pytest.fixture
def data(tmp_path):
    return tiny.write_lines(tmp_path / "train.jsonl", tiny.tokenized_records(10))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, which it may not tune."""
    monkeypatch.setattr(process, "tune", lambda: None)
    monkeypatch.setattr(process.signal, "signal", lambda *_: None)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["moezoo", *map(os.fspath, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    return run
