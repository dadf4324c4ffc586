import gc
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
from hypothesis import settings

import moezoo
from moezoo import cli
from tests import tiny

collect_ignore = ["dry_run"]  # it needs a CUDA build of torch, and runs in `make test-dry-run`
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
gc.set_threshold(20_000)  # at the usual 700, most of a run's objects live long enough to be scanned three times
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or Inductor builds and loads a probe for each instruction set
# Ranks outnumber the cores, and a thread of gloo's that wakes would preempt the holder of its lock, and spin.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(autouse=True, scope="module")
def quick_collection():
    """Spares the garbage collector the millions of objects that imports and earlier tests have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, tmp_path_factory, monkeypatch):
    """A test runs in its own folder, on the CPU, and reaches the hub only if it is marked `full`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MOEZOO_CACHE", str(tmp_path_factory.mktemp("cache")))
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
def train(checkpoint, data):
    """A quick run in this process. A key is spelled as in `train__steps`, and None leaves it out.

    Its batch is the usual one, as the default for so little data would never pack two examples together.
    """

    def run(recipe="full", family="qwen2_moe", resume=False, **settings):
        overrides = {"model.name": checkpoint(family), "data.train": data, "model.dtype": "float32"}
        overrides |= {"train.batch_examples": 8} if recipe == "grpo" else {"train.batch_tokens": 16384}
        overrides |= {"train.compile": False} | {key.replace("__", "."): value for key, value in settings.items()}
        overrides = {key: value for key, value in overrides.items() if value is not None}
        return moezoo.finetune(moezoo.Recipe.load(recipe, overrides=overrides), resume=resume)

    return run


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, which it may not tune."""
    monkeypatch.setattr(cli, "tune", lambda: None)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["moezoo", *map(os.fspath, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def torchrun():
    """Starts CPU ranks that talk over the loopback interface, with one launcher for each node."""

    def run(*arguments, ranks=2, nodes=1, succeeds=True):
        with socket.create_server(("127.0.0.1", 0)) as free:
            place = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
        launcher = [sys.executable, "-m", "torch.distributed.run", *place, f"--nproc-per-node={ranks // nodes}"]
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)}
        environment |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        with ExitStack() as stack:
            out, err = (stack.enter_context(tempfile.TemporaryFile("a+")) for _ in range(2))
            commands = ([*launcher, f"--nnodes={nodes}", f"--node-rank={node}", *arguments] for node in range(nodes))
            agents = [subprocess.Popen(command, stdout=out, stderr=err, env=environment) for command in commands]
            for agent in agents:
                stack.callback(agent.terminate)
            statuses = [agent.wait(500) for agent in agents]
            out.seek(0), err.seek(0)
            ran = SimpleNamespace(stdout=out.read(), stderr=err.read())
        assert [status == 0 for status in statuses] == [succeeds] * nodes, ran.stderr
        return ran

    return run
