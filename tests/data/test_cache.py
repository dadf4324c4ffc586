"""Cached = fresh, and several processes = one."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

import moezoo
from moezoo.data import cache, workers
from moezoo.data.cache import load_data
from tests import tiny

RECORDS = [{"prompt": "Q" * (number % 7), "completion": f"B{number % 90}"} for number in range(100)]
CUT = {"max_length": 26, "on_long": "cut"}


@pytest.fixture
def builds(monkeypatch):
    counted, build = [], cache._build
    monkeypatch.setattr(cache, "_build", lambda *arguments: counted.append(1) or build(*arguments))
    tiny.write_lines(Path("a.jsonl"), RECORDS)
    return counted


def entries():
    return [path for path in Path(os.environ["MOEZOO_CACHE"], "data").iterdir() if path.is_dir()]


def test_a_second_start_builds_nothing_and_says_the_same(encoder, builds, capsys):
    first, said = load_data("a.jsonl", encoder(**CUT)), capsys.readouterr().err
    Path("a.jsonl").rename("b.jsonl")
    second = load_data("b.jsonl", encoder(now=datetime(2040, 1, 1), **CUT))
    assert len(builds) == 1 and "cut" in said and capsys.readouterr().err == said.replace("a.jsonl", "b.jsonl")
    assert (first.digest, first.report) == (second.digest, second.report)
    assert isinstance(second.examples.store.base, np.memmap)


def test_whatever_changes_the_tokens_builds_anew(encoder, builds):
    dated = "{{ strftime_now('%d') }}" + tiny.CHATML
    cases = [{}, CUT, {"template": "none"}, {"own": None}, {"own": dated}]
    digests = [load_data("a.jsonl", encoder(**case)).digest for case in cases]
    digests += [load_data("a.jsonl", encoder(own=dated, now=datetime(2031, 4, 6, hour))).digest for hour in (1, 2)]
    for prefix in "xy":
        Path("own.jinja").write_text(prefix + tiny.CHATML)
        digests.append(load_data("a.jsonl", encoder(template="own.jinja")).digest)
    before = Path("a.jsonl").stat()
    Path("a.jsonl").write_text(Path("a.jsonl").read_text().replace("B7", "C7"))
    os.utime("a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    digests.append(load_data("a.jsonl", encoder()).digest)
    assert len(builds) == len(set(digests)) == len(digests) - 1


@pytest.mark.parametrize("module", ["data/chat.py", "tokenizer/templates.py", "hf/tokenizer_files.py", "hf/hub.py"])
def test_a_change_to_the_code_that_makes_tokens_builds_anew(encoder, builds, monkeypatch, module):
    load_data("a.jsonl", encoder())
    copy = shutil.copytree(Path(moezoo.__file__).parent, Path("copy"), ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache, "_PACKAGE", copy)
    load_data("a.jsonl", encoder())
    assert len(builds) == 1
    (copy / module).write_bytes((copy / module).read_bytes() + b"\n")
    load_data("a.jsonl", encoder())
    assert len(builds) == 2


def test_two_pipes_with_one_name_each_give_their_own_records(encoder):
    pipes = [Path("a/data.jsonl"), Path("b/data.jsonl")]
    for token, pipe in enumerate(pipes, 5):
        pipe.parent.mkdir()
        os.mkfifo(pipe)
        threading.Thread(target=pipe.write_text, args=[f'{{"input_ids": [4, {token}]}}'], daemon=True).start()
    examples = load_data(list(map(str, pipes)), encoder()).examples
    assert [ids.tolist() for ids, _ in examples] == [[4, 5], [4, 6]]


def test_the_digest_is_of_each_examples_length_ids_and_labels(encoder):
    file = tiny.write_lines(Path("a.jsonl"), [{"input_ids": [5, 6], "labels": [-100, 6]}])
    expected = hashlib.sha256(np.array([2, 5, 6, -100, 6], "<i4").tobytes()).hexdigest()
    assert load_data(str(file), encoder()).digest == expected


def test_a_killed_build_or_a_cut_entry_is_never_taken_for_whole(encoder, builds, command, checkpoint):
    arguments = ["data", "a.jsonl", "--model", str(checkpoint()), "--json"]
    kill = "import os, moezoo.cli, moezoo.atomic as a; a.sync = lambda _: os.kill(os.getpid(), 9)"
    kill += "; moezoo.cli.main()"
    assert subprocess.run([sys.executable, "-c", kill, *arguments]).returncode == -9
    assert [entry.suffix for entry in entries()] == [".partial"]
    expected = command(*arguments).out
    (entry,) = entries()
    os.truncate(entry / "tokens", 400)
    assert command(*arguments).out == expected and len(builds) == 2 and len(expected.splitlines()) == 100


@pytest.mark.parametrize("name", ["tokens", "index", "summary.json", "checksum"])
def test_an_entry_with_a_changed_byte_is_built_again(encoder, builds, capsys, name):
    load_data("a.jsonl", encoder())
    content = (file := entries()[0] / name).read_bytes()
    file.write_bytes(content[:-5] + bytes([content[-5] ^ 1]) + content[-4:])
    load_data("a.jsonl", encoder())
    assert len(builds) == 2 and file.read_bytes() == content and "are damaged" in capsys.readouterr().err


def test_old_entries_go_and_a_home_that_cannot_be_written_does_no_harm(encoder, builds, monkeypatch, capsys):
    expected = load_data("a.jsonl", encoder())
    os.utime(old := entries()[0], (0, 0))
    load_data("a.jsonl", encoder(template="none"))
    assert not old.exists()
    monkeypatch.setenv("MOEZOO_CACHE", "a.jsonl/cache")
    assert np.array_equal(load_data("a.jsonl", encoder()).examples.store, expected.examples.store)
    assert "MOEZOO_CACHE" in capsys.readouterr().err


def test_workers_give_the_result_and_the_first_error_of_one_process(encoder, monkeypatch, tmp_path):
    tiny.write_lines(Path("a.jsonl"), [*RECORDS, {"prompt": "Q"}, *RECORDS, {"oops": 1}])
    alone = load_data("a.jsonl", encoder(on_error="skip", **CUT))
    monkeypatch.setenv("MOEZOO_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(cache, "CHUNK_CHARACTERS", 200)
    monkeypatch.setattr(workers, "worker_count", lambda: 2)
    Path("json.py").write_text("raise SystemExit('a file of the user was imported')")
    shared = load_data("a.jsonl", encoder(on_error="skip", **CUT))
    assert (shared.digest, shared.report) == (alone.digest, alone.report)
    with pytest.raises(moezoo.MoezooError, match="line 101"):
        load_data("a.jsonl", encoder())


def test_a_worker_needs_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, moezoo.data.workers; assert 'torch' not in sys.modules"], check=True
    )
