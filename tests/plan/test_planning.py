"""What the planner chooses. Scripts hold its figures against real runs and against traces."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moezoo
from moezoo.data.batching import real_tokens
from moezoo.data.examples import Examples
from moezoo.distributed.links import Links
from moezoo.plan import machine
from moezoo.plan.costs import Needs
from moezoo.plan.placement import choose_plan
from moezoo.plan.search import Problem
from moezoo.recipe_file import bundled
from moezoo.train.settings import from_config_alone
from moezoo.train.step import Trainer
from tests import tiny
from tests.runs import rewind

QWEN, DEEPSEEK, LLAMA = "qwen2-57b-a14b", "deepseek-v2-lite", "llama-2-70b"
NEMOTRON = "nemotron-3-nano-30b-a3b"
STATE, BITS, WHOLE = "optimizer.precision", "model.quantize", "--set=model.stream=false"


def published(entry):
    Path(entry).mkdir(exist_ok=True)
    tiny.write_published_config(Path(entry), bundled("models") / f"{entry}.toml")
    return entry


@pytest.fixture
def plan(command):
    def run(recipe, entry, gpus, *flags, gpu="h100-80g", as_json=True):
        named = ("--model", published(entry), f"--gpus={gpus}", f"--gpu={gpu}", "--set=data.max_length=4096", *flags)
        out = command("plan", recipe, *named, *["--json"] * as_json).out
        return json.loads(out) if as_json else out

    return run


@pytest.mark.parametrize(
    ("recipe", "entry", "gpus", "gpu", "flags", "needs", "least"),
    [
        ("full", QWEN, 16, "h100-80g", [], [], 53),
        ("full", QWEN, 8, "a100-80g", [], [STATE], 53),
        ("lora", QWEN, 1, "h100-80g", [], [], 53),
        ("lora", QWEN, 1, "h100-80g", [WHOLE], [BITS], 53),
        ("full", DEEPSEEK, 8, "a100-80g", [], [], 29),
        ("lora", DEEPSEEK, 1, "rtx4090-24g", [], [], 8),
        ("lora", DEEPSEEK, 1, "t4-16g", [], [], 8),
        ("lora", DEEPSEEK, 1, "rtx3090-24g", [WHOLE], [BITS], 8),
        ("lora", LLAMA, 4, "h100-80g", [], [], 32),
        ("full", LLAMA, 4, "h100-80g", ["--set=parallel.offload=true", "--host-memory=1000"], [STATE], 3),
    ],
    ids=str,
)
def test_the_published_jobs_fit(plan, recipe, entry, gpus, gpu, flags, needs, least):
    found = plan(recipe, entry, gpus, *flags, gpu=gpu)
    assert (found["fits"], found["needs"]) == (True, needs)
    assert least < found["peak_gib"] < machine.gpus()[gpu]["gib"]
    again = plan(recipe, entry, gpus, *flags, *(f"--set={k}={v}" for k, v in found["settings"].items()), gpu=gpu)
    assert again == found | {"needs": []}


@pytest.mark.parametrize(
    ("entry", "gpu", "host", "length"),
    [
        (QWEN, "rtx4090-24g", 128, 4096),
        (QWEN, "12g", 32, 4096),
        ("qwen3-30b-a3b", "rtx4090-24g", 96, 32768),
        ("qwen3-30b-a3b", "h100-80g", 256, 262144),
        ("qwen3.5-35b-a3b", "h100-80g", 256, 262144),
        ("gpt-oss-20b", "h100-80g", 256, 1048576),
        ("deepseek-v3", "rtx4090-24g", 1024, 4096),
    ],
)
def test_one_card_trains_any_model_at_any_length_with_no_rounding(plan, entry, gpu, host, length):
    found = plan("lora", entry, 1, f"--host-memory={host}", f"--set=data.max_length={length}", gpu=gpu)
    assert found["fits"] and found["settings"][BITS] in ("none", "stored") and found["settings"][STATE] == "float32"
    assert found["host_gib"] <= host and found["tokens_per_second"] > 0


def test_a_limit_on_memory_is_kept(plan):
    found = plan("lora", DEEPSEEK, 1, "--set=train.max_memory_gib=10")
    assert found["fits"] and found["settings"]["model.stream"] and 5 < found["peak_gib"] < 10


def test_the_batch_that_hides_the_copies_is_named(plan):
    small = plan("lora", QWEN, 1, "--set=train.batch_tokens=4096", gpu="rtx4090-24g", as_json=False)
    assert "streamed from host memory" in small and "the device waits for the weights" in small
    flag = next(word for word in small.split() if word.startswith("train.batch_tokens="))
    assert "\nbatch " not in plan("lora", QWEN, 1, f"--set={flag}", gpu="rtx4090-24g", as_json=False)


def test_no_batch_and_no_adapter_is_advised_that_would_not_help(plan):
    tight = plan("lora", "qwen3-30b-a3b", 1, "--host-memory=14", gpu="t4-16g", as_json=False)
    assert "a sweep that hid them would not fit" in tight
    held = plan("lora", "qwen3-30b-a3b", 1, "--set=train.recompute=none", gpu="rtx4090-24g", as_json=False)
    assert "smaller adapter" not in held and "nf4" not in held.partition("it fits with")[2].splitlines()[0]


def test_it_says_when_one_device_streams_faster_than_two(plan):
    assert "One device is" in plan("lora", "qwen3-30b-a3b", 2, "--host-memory=96", gpu="rtx4090-24g", as_json=False)


def test_offloading_frozen_weights_on_one_card_streams_them(plan):
    settings = plan("lora", DEEPSEEK, 1, "--set=parallel.offload=true")["settings"]
    assert (settings["model.stream"], settings["parallel.offload"]) == (True, False)


def test_where_it_must_quantize_it_takes_the_most_exact_format_that_fits(plan):
    assert [plan("lora", QWEN, 1, WHOLE, gpu=gpu)["settings"][BITS] for gpu in ("h100-80g", "48g")] == ["int8", "nf4"]


def test_it_names_a_smaller_adapter_where_that_is_enough(plan):
    advice = plan("lora", "qwen3-30b-a3b", 1, WHOLE, gpu="68g", as_json=False).partition("a smaller adapter")[2]
    flag = next(word for word in advice.split() if word.startswith("lora."))
    found = plan("lora", "qwen3-30b-a3b", 1, WHOLE, f"--set={flag}", gpu="68g")
    assert (found["fits"], found["needs"]) == (True, [])


def test_what_the_user_set_is_kept_even_if_it_is_the_default(plan):
    found = plan("full", QWEN, 8, f"--set={STATE}=float32", "--set=train.recompute=selective")
    assert (found["fits"], found["needs"]) == (False, [])
    assert (found["settings"][STATE], found["settings"]["train.recompute"]) == ("float32", "selective")
    assert not plan("lora", QWEN, 1, f"--set={BITS}=none", WHOLE)["fits"]


def test_if_nothing_fits_it_names_the_fewest_devices_and_only_suggests_offload(plan):
    assert not (found := plan("full", LLAMA, 4))["fits"]
    assert found["settings"]["parallel.offload"] is False
    text = plan("full", LLAMA, 4, as_json=False)
    fewest = int(text.split("the fewest devices that fit are ")[1].split()[0])
    assert [plan("full", LLAMA, count)["fits"] for count in (fewest - 1, fewest)] == [False, True]
    assert "--set parallel.offload=true fits" in text
    assert "3 checkpoints of 385.4 GiB" in text


def test_it_says_when_no_number_of_devices_is_enough(plan):
    assert "no number of these devices" in plan("full", "qwen2-72b", 1, gpu="rtx4090-24g", as_json=False)


def test_the_hosts_memory_counts(plan):
    assert not plan("full", LLAMA, 4, "--set=parallel.offload=true", "--host-memory=400")["fits"]


def test_recomputation_grows_as_memory_shrinks():
    recipe = moezoo.Recipe.load("lora", overrides={"model.name": published("llama-2-7b"), "data.max_length": 8192})
    problem = from_config_alone(recipe, "h100-80g", 1, None, None)
    sized = (replace(problem, machine=replace(problem.machine, memory=gib * 2**30)) for gib in range(70, 20, -2))
    assert list(dict.fromkeys(each.fastest().settings.recompute for each in sized)) == ["none", "selective", "full"]


@pytest.mark.parametrize(
    ("recipe", "ranks", "links", "key", "values"),
    [
        ("full", 4, [Links(150e9, None), Links(3e9, None)], "parallel.reshard", [True, False]),
        ("full", 16, [Links(150e9, 25e9), Links(150e9, 0.05e9)], "parallel.replicas", [1, 2]),
    ],
)
def test_a_slow_link_changes_the_plan(recipe, ranks, links, key, values):
    overrides = {"model.name": published("llama-2-7b"), "train.batch_tokens": 16384 * ranks}
    problem = from_config_alone(moezoo.Recipe.load(recipe, overrides=overrides), "a100-80g", ranks, None, None)
    plans = [replace(problem, machine=replace(problem.machine, links=each)).fastest() for each in links]
    assert [plan.settings.by_key()[key] for plan in plans] == values


@pytest.mark.parametrize("recipe", ["full", "lora", "esft"])
def test_the_planned_state_is_what_a_run_holds(train, checkpoint, monkeypatch, recipe):
    held, step = [], Trainer.step

    def measured(trainer, *arguments):
        moments = sum(
            each.nbytes for each in (*trainer.optimizer.exp_avgs.values(), *trainer.optimizer.exp_avg_sqs.values())
        )
        held.append((sum(each.nbytes for each in trainer.job.model.parameters()), moments, trainer.job.plan.peak))
        return step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", measured)
    more = {"model__quantize": "nf4"} if recipe == "lora" else {}
    train(recipe, model__name=checkpoint(dtype=torch.bfloat16), **more)
    ((weights, moments, peak),) = held
    assert (peak.weights, peak.optimizer, peak.gradients) == pytest.approx((weights, moments, moments / 2))


def test_a_run_that_cannot_fit_is_refused_before_the_download(command, data, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda device: 20 * 2**30)
    train = ("train", "lora", "--model", published(DEEPSEEK), "--data", data, "--output=run", WHOLE)
    message = command(*train, status=2).err
    assert all(
        part in message
        for part in ("does not fit", "--set model.stream=true", f"--set {BITS}=", "train.check_memory=false")
    )
    assert not Path("run").exists()
    assert "has no model.safetensors" in command(*train, "--set=train.check_memory=false", status=2).err


def test_a_quantized_checkpoint_stays_packed_when_only_that_fits(plan, command, data, monkeypatch):
    small, large = (plan("lora", "gpt-oss-20b", 1, gpu=gpu) for gpu in ("rtx4090-24g", "h100-80g"))
    assert (small["fits"], small["needs"], small["settings"][BITS]) == (True, [BITS], "stored")
    assert (large["fits"], large["needs"], large["settings"][BITS]) == (True, [], "none")
    assert 13 < small["peak_gib"] < 24
    monkeypatch.setattr(machine, "free_memory", lambda device: 28 * 2**30)
    train = ("train", "lora", "--model=gpt-oss-20b", "--data", data, "--output=run")
    assert "has no model.safetensors" in command(*train, status=2).err  # so it has passed the check of memory
    assert "does not fit" in command(*train, f"--set={BITS}=none", WHOLE, status=2).err


def test_running_out_of_memory_gives_smaller_settings(train, checkpoint, monkeypatch):
    monkeypatch.setattr("moezoo.plan.memory._CPU_PROCESS", 0)
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(moezoo.MoezooError, match=r"ran out of memory.*Next try --set train\.recompute="):
        train(model__name=checkpoint(num_hidden_layers=4))


@pytest.mark.parametrize(
    ("recipe", "entry", "ranks"), [("full", "llama-2-7b", 4), ("lora", QWEN, 8), ("full", DEEPSEEK, 8)]
)
def test_following_that_advice_lowers_the_peak(recipe, entry, ranks):
    def planned(values):
        settings = moezoo.Recipe.load(recipe, overrides={"model.name": published(entry), **values})
        return from_config_alone(settings, "h100-80g", ranks, None, None).fastest()

    assert planned(planned({}).next_smaller()).peak.total < 0.95 * planned({}).peak.total


def test_tuned_experts_spread_over_all_ranks(plan):
    assert plan("esft", "mixtral-8x7b", 8)["needs"] == []


def test_a_resumed_run_keeps_its_micro_batches(train, monkeypatch):
    settings = {"data__max_length": 32, "train__steps": 3, "output__save_every": 2}
    expected = tiny.outcome(run := train(**settings))
    monkeypatch.setattr("moezoo.plan.search.CPU_TOKENS", 32)
    train(resume=True, output__dir=rewind(run, 2), **settings)
    tiny.assert_close(tiny.outcome(run), expected, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu=h100-80"], "Did you mean h100-80g?"),
        (["--gpu=h100-80g", "--gpus=6", "--nodes=4"], "do not divide"),
        (["--gpu=h100-80g", "--gpus=6", "--set=parallel.expert_degree=4"], "choose from: 1, 2"),
        (
            ["--gpu=h100-80g", "--gpus=6", "--set=parallel.context_degree=4"],
            "ranks, 6. With these ranks, choose from: 1, 2, 3, 6.",
        ),
        (["--gpus=2", "--set=parallel.context_degree=2", "--set=model.stream=true"], "context_degree cannot be 2"),
        (["--host-memory=nan"], "host-memory"),
    ],
)
def test_mistakes_are_named(command, flags, message):
    assert message in command("plan", "full", "--model", published(QWEN), *flags, status=2).err


def test_a_batch_that_leaves_gpus_waiting_for_the_host_gets_advice_that_cures_it(plan):
    advice = plan("full", DEEPSEEK, 8, as_json=False).partition("\nbatch     ")[2]
    assert "With 2,048 tokens in a micro-batch, a GPU waits for the host" in advice
    flag = next(word for word in advice.split() if word.startswith("train.batch_tokens="))
    assert "\nbatch " not in plan("full", DEEPSEEK, 8, f"--set={flag}", as_json=False)
    assert "--set train.batch_examples=" in plan("full", DEEPSEEK, 8, "--set=train.batch_examples=4", as_json=False)
    assert "\nbatch " not in plan("lora", LLAMA, 4, as_json=False)


@given(st.lists(st.integers(2, 64), min_size=1, max_size=40), st.integers(1, 8))
def test_a_step_that_is_planned_as_one_pass_is_packed_as_one(lengths, ranks):
    examples = Examples.of(([1] * length, [1] * length) for length in lengths)
    recipe = moezoo.Recipe.load("full", overrides={"data.max_length": 64})
    problem = Problem(
        SimpleNamespace(objective=Needs()), recipe, machine.published("h100-80g").sized(ranks), sum(lengths)
    )
    assert len(real_tokens(examples, problem.most_tokens_a_rank, ranks, False)) == ranks


def test_a_degree_with_no_recurrent_head_for_some_rank_is_refused(command, checkpoint):
    flags = "--model", checkpoint("qwen3_next"), "--gpus=8", "--set=parallel.context_degree=8"
    assert "layer's 6 heads. With these ranks, choose from: 1, 2, 4." in command("plan", "lora", *flags, status=2).err


def test_ranks_divide_an_example_only_if_it_is_too_long_or_others_would_be_idle(plan):
    def degree(length, examples, *flags):
        sizes = f"--set=data.max_length={length}", f"--set=train.batch_examples={examples}"
        found = plan("lora", "qwen3-30b-a3b", 8, *sizes, *flags)
        assert found["fits"] and not found["needs"]
        return found["settings"]["parallel.context_degree"], found["settings"].get("train.tile_tokens")

    assert degree(32768, 8) == degree(4096, 1) == (1, None)
    assert degree(32768, 2) == degree(262144, 8) == (4, None)
    assert degree(262144, 8, "--set=parallel.context_degree=1")[1]  # it goes a block at a time instead


def test_only_spare_memory_is_room_for_lora(plan):
    """Nemotron's stacks would grow by 0.8 GiB, and at this size that must not cost it more recomputation."""
    flags = "--set=train.micro_batch_tokens=4096", "--set=train.recompute=selective"

    def peak(gib):
        return plan("lora", NEMOTRON, 1, *flags, f"--set=train.max_memory_gib={gib}", gpu="h200-141g")["peak_gib"]

    least, stacks_gib = peak(75), 23 * 128 * 2 * 2 * ((2688 + 16) * (1856 + 16) - 2688 * 1856) / 2**30
    assert peak(100) == pytest.approx(least + stacks_gib, abs=0.002)
    assert least + 0.3 < peak((least + 0.4) / 0.9) <= least + 0.4
    chosen = plan("lora", NEMOTRON, 1, flags[0], f"--set=train.max_memory_gib={(least + 0.01) / 0.9}", gpu="h200-141g")
    assert chosen["settings"]["train.recompute"] == "selective"


def on_h200(**settings):
    overrides = {"model.name": published(NEMOTRON), "data.max_length": 4096} | settings
    return from_config_alone(moezoo.Recipe.load("lora", overrides=overrides), "h200-141g", 1, None, None)


def test_a_resumed_run_folds_as_many_layers_whatever_memory_is_free():
    plan = on_h200().fastest()
    chosen = plan.settings.by_key() | {"ranks": 1, "reduce_once": False, "folded_moes": 7}
    earlier = SimpleNamespace(chosen=chosen, recipe=plan.problem.recipe)
    assert (len(plan.room_for_lora), len(choose_plan(plan.problem, earlier).room_for_lora)) == (23, 7)
    assert len(choose_plan(plan.problem.given({"train.max_memory_gib": 130}), earlier).room_for_lora) == 23
