"""`eval` gives several sources the results that each has alone, and a checkpoint is the model that it exports to."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from moezoo.cli import evaluate
from moezoo.hf import read
from tests import tiny

FLOAT32, SHORT = "--set=model.dtype=float32", "--max-new-tokens=3"
RUN = {"train__steps": 2, "output__save_every": 1, "optimizer__lr": 0.02, "optimizer__warmup": 0}
STREAM = "--set=model.stream=true"


@pytest.fixture
def data(tmp_path):
    return tiny.write_lines(tmp_path / "chats.jsonl", ({"prompt": f"Say {n}!", "completion": n} for n in "abcdef"))


@pytest.fixture
def scores(command):
    return lambda *given: list(map(json.loads, command("eval", *given, "--json", FLOAT32).out.splitlines()))


def metric(expression):
    Path("own.py").write_text(
        f"def f(completions, completion_ids, prompts):\n"
        f"    return [{expression} for text, ids, prompt in zip(completions, completion_ids, prompts)]\n"
    )
    return "--metric=own.py:f", SHORT


@pytest.mark.parametrize(
    ("recipe", "family", "settings"),
    [
        ("lora", "qwen2_moe", {"lora__also_train": "routers", "model__add_tokens": [f"<{n}>" for n in range(12)]}),
        ("esft", "qwen2_moe", {"data__template": "alpaca"}),
        ("full", "deepseek_v3", {}),
        pytest.param("full", "deepseek_v32", {}, marks=pytest.mark.full),  # whose indexers stay in the base
    ],
)
def test_a_checkpoint_is_the_model_that_it_exports_to(command, scores, train, data, recipe, family, settings):
    run = train(recipe, family, data__eval=data, train__eval_every=1, **RUN, **settings)
    early, before = run / "checkpoints/step-1", sorted(Path().rglob("*"))
    first, second, final = scores(early, run / "checkpoints/step-2", run, "--data", data)
    logged = [line["eval_loss"] for line in tiny.read_lines(run / "metrics.jsonl") if "eval_loss" in line]
    tiny.assert_close([first["loss"], second["loss"], final["loss"]], [*logged, logged[1]])
    assert abs(logged[0] - logged[1]) > 0.01 and sorted(Path().rglob("*")) == before

    command("export", early, "--output=exported")
    packed = ("--data", data, STREAM, "--set=model.quantize=" + ("none" if recipe == "esft" else "int8"))
    tiny.assert_close(*(line["loss"] for line in scores(early, "exported", *packed)))
    ours, theirs = (command("generate", name, "--prompt=Hi", SHORT, FLOAT32).out for name in (early, "exported"))
    assert ours == theirs
    ours, theirs = (command("routing", name, "--data", data, "--json", FLOAT32).out for name in (early, "exported"))
    tiny.assert_close(json.loads(ours), json.loads(theirs))
    compared = command("routing", "exported", "--compare", early, "--data", data, "--json", FLOAT32).out
    assert not any(layer["drift"] for layer in json.loads(compared)["layers"])


def test_a_full_checkpoint_is_not_rounded_to_its_bases_dtype(command, train, own_checkpoint, data):
    base = own_checkpoint(dtype=torch.bfloat16)
    run = train(model__name=base, data__eval=data, **RUN | {"optimizer__lr": 1e-4})
    shutil.rmtree(base)
    loss = json.loads(command("eval", run / "checkpoints/step-2", "--data", data, "--json").out)["loss"]
    assert loss == pytest.approx(tiny.read_lines(run / "metrics.jsonl")[-1]["eval_loss"], rel=1e-6)


@pytest.mark.parametrize(("name", "quantize"), [("format-1", "none"), ("format-1-nf4", "nf4-all"), ("format-2", "nf4")])
def test_a_checkpoint_of_every_format_is_a_source(command, scores, name, quantize):
    stored = Path(__file__).parents[1] / "checkpoints"
    shutil.copytree(stored / "format-1", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("run"))
    command("export", checkpoint := stored / name / "run/checkpoints/step-2", "--output=exported")
    expected = scores("exported", "--data=train.jsonl", f"--set=model.quantize={quantize}")[0]["loss"]
    assert scores(checkpoint, "--data=train.jsonl")[0]["loss"] == pytest.approx(expected, abs=1e-4)


def test_a_checkpoint_needs_its_own_base_and_its_own_bytes(command, scores, train, checkpoint, own_checkpoint, data):
    early = train("lora", model__name=own_checkpoint(), **RUN) / "checkpoints/step-1"
    expected = scores(early, "--data", data)[0]["loss"]
    Path("own").rename("moved")
    assert scores("moved", early, "--data", data, "--set=model.name=moved")[1]["loss"] == expected
    assert scores("moved", "--adapter", early, "--data", data)[0]["loss"] == expected
    other = f"--set=model.name={checkpoint(rope_theta=50)}"
    assert "are not those that" in command("eval", early, "--data", data, other, status=2).err
    (early / "__0_0.distcp").write_bytes(b"")
    assert "is damaged" in command("generate", early, "--prompt=Hi", status=2).err


@pytest.mark.parametrize("flags", [[], pytest.param(["--set=model.quantize=nf4"], marks=pytest.mark.full)])
def test_sources_have_their_own_results_and_read_a_base_once(scores, train, checkpoint, data, monkeypatch, flags):
    routers = train("lora", lora__also_train="routers", model__add_tokens=["<a>"], **RUN)
    esft, dense = train("esft", **RUN) / "checkpoints/step-1", checkpoint("llama")
    sources = [routers, dense, checkpoint(), esft, train("lora", lora__rank=4, **RUN) / "checkpoints/step-1"]
    asking = ("--data", data, *metric("sum(ids) / 100"), *flags)
    alone = [scores(source, *asking, f"--output={n}")[0] for n, source in enumerate(sources)]

    copied, copy, models, load = [], read._copy, [], evaluate.load
    monkeypatch.setattr(read, "_copy", lambda piece, *rest: copied.append(piece.key) or copy(piece, *rest))

    def one_at_a_time(*given):
        assert not any(model() for model in models)
        models.append(weakref.ref(model := load(*given)))
        return model

    monkeypatch.setattr(evaluate, "load", one_at_a_time)
    together = scores(*sources, *asking, "--output=all")
    assert [{key: line[key] for key in alone[0]} for line in together] == alone
    assert len({line["loss"] for line in alone}) == 5 and "difference" not in together[0]
    for line in together[1:]:
        assert line["difference"] == pytest.approx(line["score"] - together[0]["score"])
    assert copied.count("model.layers.1.self_attn.o_proj.weight") == 2  # of the MoE, and of the dense model
    assert Path("all").read_text() == "".join(Path(str(n)).read_text() for n in range(5))


def test_the_table_and_the_output(command, checkpoint, own_checkpoint, data):
    asking = (
        "eval",
        checkpoint(),
        own_checkpoint(),
        "--data",
        data,
        *metric("None if 'f' in prompt else 'b' in prompt"),
    )
    title, first, second, *_ = (row.split() for row in command(*asking, "--output=out").out.splitlines())
    assert " ".join(title) == "source loss perplexity label tokens records score 95% interval difference 95% interval"
    assert " ".join(second[4:]) == "5 0.2000 0.0362 to 0.6245 +0.0000 -0.3960 to +0.3960" and first[1:] == second[1:-4]
    lines = tiny.read_lines(Path("out"))
    assert [line["score"] for line in lines] == 2 * [0, 1, 0, 0, 0, None]
    assert isinstance(lines[1].pop("completion"), str)
    assert lines[1] == {"source": str(checkpoint()), "line": 2, "prompt": "Say b!", "reference": "b", "score": 1}

    for taken in (Path("out"), data):
        before = taken.read_bytes()
        assert "already exists" in command(*asking, "--output", taken, status=2).err and taken.read_bytes() == before
    command(*asking, "./absent", "--output=new", status=2)
    assert not Path("new").exists() and not list(Path().glob(".*"))


def test_a_difference_is_over_the_records_that_both_sources_have(command, train, checkpoint, data):
    records = [{"prompt": "a", "completion": "1", "say": "1"}, {"prompt": "b", "completion": "2", "say": "3"}]
    run = train("lora", data__train=tiny.write_lines(data, records), data__completion_column="say", train__steps=1)
    ran = command("eval", checkpoint(), run, "--data", data, "--metric=exact", SHORT)
    assert "only 1 of 3 records in common" in ran.err


def test_a_pipe_serves_every_source(scores, checkpoint, data):
    reading, writing = os.pipe()
    os.write(writing, data.read_bytes())
    os.close(writing)
    piped, filed = (scores(*2 * [checkpoint()], "--data", f, *metric("1")) for f in (f"/dev/fd/{reading}", data))
    os.close(reading)
    assert piped == filed


def test_pairs_give_how_often_the_chosen_answer_is_the_likelier(command, scores, checkpoint, data):
    records, model = list(tiny.preference_records(9)), tiny.peer(checkpoint())

    def log_probability(side):
        row = {key: torch.tensor([value]) for key, value in side.items()}
        return -model(**row).loss * (row["labels"] != -100).sum()

    wins = sum(bool(log_probability(each["chosen"]) > log_probability(each["rejected"])) for each in records)
    chosen = scores(checkpoint(), "--data", tiny.write_lines(data, [each["chosen"] for each in records]))[0]
    tiny.write_lines(data, records)
    for flags in ([], ["--set=train.micro_batch_tokens=40", "--set=train.share_prefixes=false"]):
        (line,) = scores(checkpoint(), "--data", data, *flags)
        assert 0 < wins < 9 and line["accuracy"] == wins / 9 and line["loss"] == pytest.approx(chosen["loss"])
    assert f"accuracy {wins / 9:.4f}  over 9 pairs" in command("eval", checkpoint(), "--data", data, FLOAT32).out


def test_pairs_that_are_also_chats_keep_their_loss(scores, checkpoint, data):
    chat = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "Other"}]}
    expected = scores(checkpoint(), "--data", tiny.write_lines(data, [chat]))[0]["loss"]
    pairs = [chat | {"prompt": "Q", "chosen": a, "rejected": b} for a, b in (("A", "B" * 9), ("B" * 9, "A"))]
    (line,) = scores(checkpoint(), "--data", tiny.write_lines(data, pairs))
    assert (line["loss"], line["accuracy"]) == (pytest.approx(expected), 0.5)


@pytest.mark.full
def test_the_readmes_three_stages_end_with_one_comparison(command, checkpoint):
    root = Path(__file__).parents[2]
    block = (root / "README.md").read_text().partition("python scripts/small_task.py")[2].partition("```")[0]
    subprocess.run([sys.executable, root / "scripts/small_task.py", "task"], check=True)
    block = re.sub(r"ibm-granite/\S+", str(checkpoint()), block.replace("\\\n", ""))
    *stages, last = (shlex.split(line, comments=True) for line in re.findall("^moezoo (.*)", block, re.MULTILINE))
    for stage in stages:
        command(*stage, "--set=train.steps=2", "--set=train.compile=false")
    rows = [line.split() for line in command(*last).out.splitlines()[1:5]]
    assert [row[0] for row in rows] == [str(checkpoint()), "runs/sft", "runs/dpo", "runs/grpo"]
    assert [row.count("to") for row in rows] == [1, 2, 2, 2] and float(rows[1][1]) < float(rows[0][1])
