"""Sharded = one process."""

import json
from pathlib import Path

import pytest
import torch

import moezoo
from moezoo.recipe_file import bundled
from tests import plain_loop, tiny

HERE = Path(__file__).parent


def settings(base, data, output, **more):
    return plain_loop.SETTINGS | {"model.name": str(base), "data.train": str(data), "output.dir": output} | more


@pytest.mark.parametrize(
    "families",
    [
        pytest.param(["qwen2_moe", "deepseek_v2", "qwen3_5_moe", "gpt_oss", "nemotron_h"], id="each mixer"),
        pytest.param(tiny.FAMILIES, marks=pytest.mark.full, id="all"),
    ],
)
def test_families_match_the_plain_loop_on_two_ranks(forked, checkpoint, data, tmp_path, families):
    bases = {family: checkpoint(family) for family in families}
    bases["llama"] = checkpoint("llama", tie_word_embeddings=True)
    runs = [["full", settings(base, data, family, **{"train.compile": False})] for family, base in bases.items()]
    forked(HERE / "run_recipes.py", json.dumps(runs))
    for family, base in bases.items():
        plain_loop.assert_run_matches(tmp_path / family, base, data)
    assert "lm_head.weight" not in tiny.tensors_in(tmp_path / "llama/final")


def test_compiled_and_recomputed_matches_the_plain_loop_on_two_ranks(forked, checkpoint, data, tmp_path):
    flags = plain_loop.flags(compile="true", recompute="full")
    ran = forked(
        "-m",
        "moezoo",
        "train",
        "full",
        "--model",
        checkpoint(),
        "--data",
        data,
        "--output",
        "run",
        *flags,
        backend="aot_eager",
    )
    assert ran.stderr.count("2 x cpu: float32, compiled") == 1 and "sequential all_gather" not in ran.stderr
    plain_loop.assert_run_matches(tmp_path / "run", checkpoint(), data)
    assert tiny.tensors_in(tmp_path / "run/final").keys() == tiny.tensors_in(checkpoint()).keys()


def test_uneven_shards_and_idle_ranks_match_one_process(forked, checkpoint, data, tmp_path):
    """Of three ranks, one holds none of the four experts, and one has no example in a step of two."""
    more = {"train.compile": False, "train.batch_examples": 2, "data.eval": str(data), "train.eval_every": 2}
    cases = {
        "full": ("full", checkpoint(), more),
        "lora": ("lora", checkpoint(dtype=torch.bfloat16), more | {"lora.rank": 2, "train.recompute": "selective"}),
        "bfloat16 state": ("full", checkpoint(), more | {"optimizer.precision": "bfloat16"}),
        "stacked": ("lora", checkpoint("granitemoe"), more),
        "bfloat16": ("full", checkpoint("llama"), more | {"model.dtype": "bfloat16"}),
    }
    runs = [[recipe, settings(base, data, name, **more)] for name, (recipe, base, more) in cases.items()]
    forked(HERE / "run_recipes.py", json.dumps(runs), ranks=3)
    for name, (recipe, overrides) in zip(cases, runs, strict=True):
        runs = tmp_path / name, moezoo.finetune(moezoo.Recipe.load(recipe, overrides=overrides | {"output.dir": None}))
        tolerance = 0.02 if "bfloat16" in name else 1e-4
        tiny.assert_close(*map(tiny.outcome, runs), tolerance)


def test_a_users_own_sharded_loop_exports_the_published_keys(forked, checkpoint, tmp_path):
    base = checkpoint(tie_word_embeddings=True)
    forked(HERE / "own_loop.py", base)
    for name in ("full-{}", "lora-{}", "lora-{}-adapter"):
        tiny.assert_close(*(tiny.tensors_in(tmp_path / name.format(kind)) for kind in ("sharded", "plain")))
    before, after = tiny.tensors_in(base), tiny.tensors_in(tmp_path / "full-sharded")
    assert after.keys() == before.keys()
    assert not torch.equal(after["model.embed_tokens.weight"], before["model.embed_tokens.weight"])


@pytest.mark.parametrize(
    ("script", "result", "launcher"), [("lora", "adapter_model", "torchrun"), ("full", "model", "forked")]
)
def test_the_recipe_scripts_run_on_two_ranks(
    request, checkpoint, data, tmp_path, monkeypatch, script, result, launcher
):
    monkeypatch.setenv("CXX", "no-such-compiler")
    start = request.getfixturevalue(launcher)
    start(bundled("recipes") / f"{script}_finetune.py", "--model", checkpoint(), "--data", data, "--output", "run")
    assert (tmp_path / f"run/final/{result}.safetensors").exists()


def test_eval_prints_the_one_process_result_once(forked, command, checkpoint, data):
    model = moezoo.from_pretrained(checkpoint())
    moezoo.add_lora(model)
    moezoo.save_adapter(tiny.randomize_lora(model), "adapter")
    arguments = ("eval", "adapter", "--data", data, "--json", "--set", "model.dtype=float32")
    sharded, alone = map(json.loads, (forked("-m", "moezoo", *arguments).stdout, command(*arguments).out))
    assert sharded.pop("source") == alone.pop("source") == "adapter" and sharded == pytest.approx(alone, rel=1e-5)


def test_eval_scores_prompts_that_have_no_loss(forked, checkpoint):
    tiny.write_lines(Path("asked.jsonl"), [{"prompt": "Q"}] * 3)
    Path("score.py").write_text("def one(completions):\n    return [1] * len(completions)\n")
    arguments = "--data", "asked.jsonl", "--json", "--metric", "score.py:one", "--max-new-tokens", "2"
    printed = json.loads(forked("-m", "moezoo", "eval", checkpoint(), *arguments).stdout)
    assert (printed["score"], printed["loss"]) == (1, None)


def test_ranks_exchange_more_than_the_store_takes_at_once(forked):
    Path("large.py").write_text(
        "import torch, moezoo.distributed.sync\n"
        "torch.distributed.init_process_group('gloo')\n"
        "print(sum(map(len, moezoo.distributed.sync.exchange(bytes(9_000_000)))))\n"
    )
    assert forked("large.py").stdout.count("18000000") == 2


def test_a_mistake_is_one_message(torchrun, checkpoint, data):
    ran = torchrun(
        "-m", "moezoo", "train", "full", "--model", checkpoint(), "--data", data, "--output", ".", succeeds=False
    )
    assert ran.stderr.count("error: . is in use") == 1


def test_one_ranks_failed_compiler_leaves_the_all_to_all_in_step(forked, checkpoint, data, tmp_path):
    flags = [*plain_loop.flags(compile="auto"), "--set=parallel.expert_degree=2"]
    arguments = ("train", "full", "--model", checkpoint(), "--data", data, "--output", "run", *flags)
    ran = forked(HERE / "mishaps.py", "compiler", *arguments, backend="eager")
    assert ran.stderr.count("so the run goes on eagerly") == 1
    plain_loop.assert_run_matches(tmp_path / "run", checkpoint(), data)
