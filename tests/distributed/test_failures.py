"""What goes wrong on one rank ends all of them, with one message."""

import json
from pathlib import Path

import pytest

import moezoo
from moezoo.distributed.fsdp import shardings
from moezoo.recipe import ParallelSettings
from tests import tiny


@pytest.fixture
def launch(torchrun, forked, checkpoint, data):
    def run(mishap, *more, nodes=1, **options):
        # The first node's launcher holds the store, and takes it away when it ends.
        start = torchrun if nodes > 1 or mishap == "SIGKILL" else forked
        settings = [
            f"--set={each}"
            for each in ("train.compile=false", "train.steps=5", "output.save_every=2", "model.dtype=float32")
        ]
        settings += ["--set=train.batch_examples=10"]
        arguments = ("train", "full", "--model", checkpoint(), "--data", data.name, *settings, *more)
        return start(Path(__file__).with_name("mishaps.py"), mishap, *arguments, nodes=nodes, **options).stderr

    return run


@pytest.mark.parametrize(
    ("mishap", "shared", "nodes", "message"),
    [
        ("elsewhere", True, 2, "Cannot read train.jsonl"),
        ("elsewhere", False, 1, "The nodes do not share run"),
        pytest.param("memory", True, 2, "ran out of memory", marks=pytest.mark.full),
        ("memory", True, 1, "ran out of memory"),
    ],
)
def test_one_ranks_error_is_one_message(launch, tmp_path, mishap, shared, nodes, message):
    (tmp_path / "elsewhere").mkdir()
    said = launch(mishap, "--output", tmp_path / "run" if shared else "run", nodes=nodes, succeeds=False)
    (error,) = [line for line in said.splitlines() if line.startswith("error: ")]
    assert message in error and ("On rank 1" in error) == shared
    assert "[rank0]" not in said and "[rank1]" not in said  # which begin a traceback's lines
    assert (tmp_path / "run").exists() == (mishap == "memory")


@pytest.mark.full
def test_a_rank_that_is_killed_outside_a_step_is_missed_by_the_other_node(launch):
    assert launch("killed early", "--output", "run", nodes=2, succeeds=False).count("error: Rank 1 no longer") == 1


@pytest.mark.parametrize("mishap", ["SIGTERM", pytest.param("SIGKILL", marks=pytest.mark.full)])
def test_a_signal_to_one_rank_stops_all_and_the_run_resumes(launch, command, tmp_path, mishap):
    said = launch(mishap, "--output", "run", succeeds=False)
    assert said.count("step 1/5") == 1 and not (tmp_path / "run/final").exists()
    assert (tmp_path / "run/checkpoints/step-3").exists() == (mishap == "SIGTERM")
    command("train", "run/recipe.toml", "--output", "whole")
    command("train", "run/recipe.toml", "--resume")
    tiny.assert_close(tiny.outcome(tmp_path / "run"), tiny.outcome(tmp_path / "whole"))


def test_all_ranks_save_together_whatever_one_ranks_function_or_clock_does(forked, checkpoint, data):
    settings = {"model.name": str(checkpoint()), "data.train": str(data), "model.dtype": "float32", "output.keep": 9}
    settings |= {"train.compile": False, "train.steps": 4, "train.batch_examples": 2, "train.balance_weight": 0.5}
    tiny.write_lines(Path("prompts.jsonl"), [{"prompt": "1+1"}, {"prompt": "2+2"}])
    printed = forked(Path(__file__).with_name("endings.py"), json.dumps(settings)).stdout
    endings = {(name, rank): ending for name, rank, ending in map(json.loads, printed.splitlines())}
    for name, (first, second, steps) in {
        "clock": ("finished", "finished", [1, 2, 3, 4]),
        "raises": ("ResourceError", "ZeroDivisionError", [2]),
        "exits": ("UsageError", 7, [3]),
        "hangs": (143, 143, [2]),
        "reward": (143, 143, [2]),
        "sticks": (143, 143, [2]),
    }.items():
        assert (endings[name, 0], endings[name, 1]) == (first, second), name
        assert sorted(path.name for path in Path(name).glob("checkpoints/*")) == [f"step-{n}" for n in steps], name
    for name in ("raises", "sticks"):
        recipe = moezoo.Recipe.load(f"{name}/recipe.toml")
        run = moezoo.finetune(recipe, resume=True, loss=lambda losses: losses)
        tiny.assert_close(tiny.outcome(run), tiny.outcome(Path("clock")))


@pytest.mark.parametrize(
    ("family", "ranks", "settings", "message"),
    [
        ("deepseek_v2", 12, {"expert_degree": 4}, "the 6 experts .* choose from: 1, 2, 3, 6."),
        ("qwen2_moe", 4, {"replicas": 2, "expert_degree": 4}, "replica, 2.* choose from: 1, 2."),
        ("qwen2_moe", 6, {"replicas": 4}, "parallel.replicas cannot be 4.* choose from: 1, 2, 3, 6."),
        ("llama", 2, {"expert_degree": 2}, "no routed experts.* choose from: 1."),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_those_that_can(checkpoint, family, ranks, settings, message):
    spec = moezoo.from_pretrained(checkpoint(family), device="meta").spec
    with pytest.raises(moezoo.MoezooError, match=message):
        shardings(ParallelSettings(**settings), spec, ranks, ranks)


@pytest.mark.parametrize(("ranks", "on_a_node", "degree"), [(1, 1, 1), (3, 3, 1), (8, 8, 4), (8, 2, 2)])
def test_auto_divides_the_experts_within_a_node(checkpoint, ranks, on_a_node, degree):
    spec = moezoo.from_pretrained(checkpoint(), device="meta").spec
    assert shardings(ParallelSettings(), spec, ranks, on_a_node)[0].expert_degree == degree
