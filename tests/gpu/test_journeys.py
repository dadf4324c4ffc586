"""Whole commands on the device, as a user runs them = the same commands on the CPU.

This is the one list of journeys: `make test-simulated` takes them on a simulated card, and scripts/gpu_check.py on a
real one. The device keeps its defaults, so it is compiled and in bfloat16 unless a journey says otherwise.
"""

import io
import json
import math
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moezoo.inference.cache import CachedModel
from moezoo.nn.backends import backends
from moezoo.plan.search import Problem
from tests import agents, quantized, tiny

pytestmark = pytest.mark.full

# Heads are wide enough for FlexAttention, and sizes are whole blocks of each quantized format.
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 1024}
MODELS = {
    "plain": ("qwen2_moe", {"num_hidden_layers": 1, "moe_intermediate_size": 32}),
    "latent": ("deepseek_v3", {"qk_rope_head_dim": 16, "v_head_dim": 16}),
    "delta-rule": ("qwen3_5_moe_text", {}),
    "mamba": ("nemotron_h", {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "head_dim": 16}),
    "sinks": ("gpt_oss", {"head_dim": 16, "intermediate_size": 32, "sliding_window": 40}),
}
SYSTEM = "Name the digit."  # long enough to be computed once for all the prompts
DIGITS = {"1" * 9: "one", "2" * 7: "two", "6" * 8: "six", "8" * 11: "eight", "0" * 6: "nil"}
FLOAT32, EAGER = "model.dtype=float32", "train.compile=false"
FALLBACKS = ("next best path", "did not compile", "goes on eagerly", "too many graphs", "Cannot ")
ROUNDING, EXACT = 0.03, 1e-3  # relative, in bfloat16 and in float32


@pytest.fixture
def model(checkpoint):
    return lambda name="plain", **changes: checkpoint(MODELS[name][0], **SIZES | MODELS[name][1] | changes)


@pytest.fixture
def digits(tmp_path):
    turns = ({"system": SYSTEM, "user": question, "assistant": answer} for question, answer in DIGITS.items())
    chats = ({"messages": [{"role": role, "content": text} for role, text in each.items()]} for each in turns)
    return tiny.write_lines(tmp_path / "digits.jsonl", chats)


@pytest.fixture
def documents(tmp_path):
    """Any 14 of these fill more than one of FlexAttention's blocks, and some start alike."""
    return tiny.write_lines(tmp_path / "documents.jsonl", [*tiny.tokenized_records(21), *tiny.related_records(21)])


def flags(*settings):
    return [f"--set={each}" for each in settings]


@pytest.fixture
def on_cpu(command):
    def run(*arguments, settings=()):
        return command(*arguments, *flags("model.device=cpu", FLOAT32, EAGER, *settings))

    return run


@pytest.fixture
def two_ranks(torchrun, device):
    if device.type == "cuda" and torch.cuda.device_count() < 2 and "no_gpu.simulation" not in sys.modules:
        pytest.skip("it needs two cards")

    def run(*arguments, settings):
        ran = torchrun("-m", "moezoo", *arguments, *flags(f"model.device={device.type}", *settings))
        assert not any(each in ran.stderr for each in FALLBACKS), ran.stderr

    return run


@pytest.fixture
def on_device(command, device):
    def run(*arguments, settings=()):
        ran = command(*arguments, *flags(f"model.device={device.type}", *settings))
        assert not any(each in ran.err for each in FALLBACKS), ran.err
        return ran

    return run


def metrics(run, *keys):
    return [line[key] for line in tiny.read_lines(Path(run, "metrics.jsonl")) for key in keys if key in line]


def assert_alike(keys, tolerance, run="run", expected="expected"):
    assert metrics(run, *keys) == pytest.approx(metrics(expected, *keys), rel=tolerance, abs=tolerance / 10)
    assert all(metrics(run, key) for key in keys)


@pytest.fixture
def train_on_both(on_cpu, on_device):
    """Leaves the device's run in `run` and the CPU's in `expected`, and returns what the device's printed."""

    def run(recipe, model, data, *settings, options=()):
        train = ("train", recipe, "--model", model, "--data", data)
        settings = ("train.steps=3", "train.batch_examples=14", "optimizer.lr=0.003", *settings)
        on_cpu(*train, "--output=expected", settings=settings)
        return on_device(*train, "--output=run", *options, settings=settings).err

    return run


def assert_tuned_path(printed, device, dtype=torch.bfloat16):
    if device.type == "cuda":
        experts = "grouped experts" if "grouped" in backends(device, dtype) else "experts"
        assert all(path in printed for path in ("compiled", "FlexAttention", experts)), printed


@pytest.mark.parametrize(
    ("name", "recipe", "settings"),
    [
        ("plain", "lora", ()),
        ("plain", "lora", ("lora.rank=128", "lora.alpha=32", "train.recompute=selective")),  # too high to go by token
        ("plain", "full", (FLOAT32,)),
        ("plain", "full", ("optimizer.precision=bfloat16", "parallel.offload=true")),
        ("plain", "esft", ()),
        ("latent", "lora", ("train.recompute=full",)),
        ("delta-rule", "lora", ()),
        ("mamba", "lora", ()),
        ("sinks", "lora", ("train.recompute=selective",)),
    ],
    ids=["lora", "high-rank", "float32", "offloaded", "esft", "latent", "delta-rule", "mamba", "sinks"],
)
def test_a_run_loads_trains_evaluates_saves_and_exports(
    train_on_both, on_cpu, on_device, command, device, model, documents, name, recipe, settings
):
    held_out = (f"data.eval={documents}", "train.eval_every=2", "output.save_every=2")
    printed = train_on_both(recipe, model(name), documents, *held_out, *settings)
    tolerance = EXACT if FLOAT32 in settings else ROUNDING
    assert_tuned_path(printed, device, torch.float32 if FLOAT32 in settings else torch.bfloat16)
    assert_alike(("loss", "eval_loss", "label_tokens"), tolerance)
    # Rounding soon parts the weights, and a tiny model's gradient is sensitive to that.
    assert metrics("run", "grad_norm")[0] == pytest.approx(metrics("expected", "grad_norm")[0], rel=3 * tolerance)
    command("export", "run/checkpoints/step-2", "--output=exported", *["--merge"] * (recipe != "full"))
    losses = [
        json.loads(on("eval", "exported", "--data", documents, "--json").out)["loss"] for on in (on_cpu, on_device)
    ]
    assert losses == pytest.approx(2 * metrics("run", "eval_loss")[:1], rel=ROUNDING / 3)


@pytest.mark.parametrize(
    ("name", "settings"), [("sinks", ()), *((name, (FLOAT32,)) for name in MODELS)], ids=["bfloat16", *MODELS]
)
def test_a_run_with_no_compiler_trains(train_on_both, model, documents, name, settings):
    train_on_both("lora", model(name), documents, "train.share_prefixes=true", EAGER, *settings)
    assert_alike(("loss", "grad_norm"), EXACT if FLOAT32 in settings else 3 * ROUNDING)


@pytest.fixture
def streaming(monkeypatch):
    """Has a streamed run take settings that only a far larger model would need."""

    def force(**settings):
        sweeps = Problem._sweeps
        monkeypatch.setattr(
            Problem,
            "_sweeps",
            lambda problem: (
                replace(
                    each, streaming=replace(each.streaming, **settings) if problem.machine.is_gpu else each.streaming
                )
                for each in sweeps(problem)
            ),
        )

    return force


ALL_AWAY = {"homes": ("files", "host"), "trained_on_host": True, "inputs_on_host": True}


@pytest.mark.parametrize(
    ("name", "recipe", "how", "settings"),
    [
        ("sinks", "lora", {"inputs_on_host": True}, ()),
        ("latent", "lora", ALL_AWAY | {"group": 2}, ()),
        ("delta-rule", "lora", ALL_AWAY | {"homes": ("files", "files"), "sweep_tokens": 160}, (EAGER, FLOAT32)),
        ("sinks", "esft", ALL_AWAY | {"group": 2}, (EAGER, FLOAT32)),
        ("sinks", "lora", {"group": 1, "sweep_tokens": 160}, (EAGER, FLOAT32)),
        ("latent", "full", {"trained_on_host": True}, (EAGER, FLOAT32)),
    ],
    ids=["blocks", "groups", "files", "esft", "sweeps", "full"],
)
def test_a_streamed_run_trains_evaluates_and_saves(
    train_on_both, on_cpu, on_device, streaming, model, documents, name, recipe, how, settings
):
    streaming(**how)
    tiles = f"train.tile_tokens={48 if EAGER in settings else 136}"
    more = ("model.stream=true", tiles, f"data.eval={documents}", "output.save_every=2", "train.batch_examples=21")
    assert "a block at a time" in train_on_both(recipe, model(name), documents, *more, *settings)
    assert_alike(("loss", "eval_loss", *["grad_norm"] * (FLOAT32 in settings)), EXACT if settings else ROUNDING)
    if settings:  # an adapter then waits on the host too
        ask = ("generate", "run", "--prompt=Hi", "--max-new-tokens=4")
        assert on_device(*ask, settings=("model.stream=true", *settings)).out == on_cpu(*ask).out


def test_a_run_stops_on_a_signal_and_resumes(on_cpu, on_device, device, model, documents):
    train = ("train", "lora", "--model", str(model()), "--data", str(documents))
    settings = ("train.steps=40", "train.batch_examples=4", "optimizer.lr=0.003", EAGER, FLOAT32)
    on_cpu(*train, "--output=expected", settings=settings)
    stopped = [sys.executable, "-m", "moezoo", *train, "--output=run", *flags(f"model.device={device.type}", *settings)]
    with subprocess.Popen(stopped) as process:
        while process.poll() is None and not any(path.stat().st_size for path in Path().glob("run/metrics.jsonl")):
            time.sleep(0.005)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert f"step-{len(metrics('run', 'loss'))}" in on_device(*train, "--output=run", "--resume", settings=settings).err
    assert_alike(("loss",), EXACT)
    tiny.assert_close(*(tiny.tensors_in(Path(run, "final")) for run in ("run", "expected")), 0.01)


@pytest.fixture
def teach(on_cpu, digits):
    """Has a model learn the answers by heart on the CPU, so that rounding changes none of its greedy answers."""

    def run(model, *settings):
        settings = ("train.steps=60", "train.batch_examples=5", "optimizer.lr=0.01", *settings)
        on_cpu("train", "lora", "--model", model, "--data", digits, "--output=taught", settings=settings)
        assert metrics("taught", "loss")[-1] < 0.04  # or two answers may still tie
        return "taught"

    return run


def assert_answers_a_file(on_device, run, digits, *settings):
    on_device("generate", run, "--data", digits, "--output=answers.jsonl", "--batch=3", settings=settings)
    assert [line["completion"] for line in tiny.read_lines(Path("answers.jsonl"))] == list(DIGITS.values())


@pytest.mark.parametrize("name", MODELS)
def test_a_model_answers_a_file_and_a_chat_and_is_scored(on_cpu, on_device, monkeypatch, teach, model, digits, name):
    run = teach(model(name))
    assert_answers_a_file(on_device, run, digits)

    def chat(on):
        monkeypatch.setattr(sys, "stdin", io.StringIO("88888888888\n2222222\n"))
        return on("generate", run, "--chat", "--system", SYSTEM, "--max-new-tokens=12", settings=[FLOAT32]).out

    assert chat(on_device) == (expected := chat(on_cpu)) and expected.startswith("eight\n")
    scored = [
        json.loads(on("eval", run, "--data", digits, "--metric=exact", "--json").out) for on in (on_cpu, on_device)
    ]
    assert [each["score"] for each in scored] == [1, 1]
    assert scored[1]["loss"] == pytest.approx(scored[0]["loss"], rel=ROUNDING)


def test_a_seed_repeats_a_long_sample(on_device, model):
    """The answer outgrows the first cache, so that decoding records its graph again."""
    sample = ("generate", model(eos_token_id=None), "--raw", "--prompt=1+1", "--max-new-tokens=290")
    texts = [on_device(*sample, "--temperature=1", "--top-p=0.9", f"--seed={seed}").out for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("format", ["nf4", "int8", "fp8", "block-fp8", "mxfp4"])
def test_quantized_weights_train_and_answer(
    train_on_both, on_device, teach, model, documents, digits, tmp_path, format
):
    base, quantize = model(), f"model.quantize={format}"
    if format in ("block-fp8", "mxfp4"):
        base = quantized.write(model("sinks") if format == "mxfp4" else base, tmp_path)[0]
        quantize = "model.quantize=stored"
    train_on_both("lora", base, documents, quantize)
    assert_alike(("loss",), ROUNDING)
    assert_alike(("grad_norm",), 5 * ROUNDING)
    assert_answers_a_file(on_device, teach(base, quantize), digits, quantize)


def test_dpo(train_on_both, device, model, tmp_path):
    pairs = tiny.write_lines(tmp_path / "pairs.jsonl", tiny.preference_records(14))
    assert_tuned_path(train_on_both("dpo", model(), pairs, f"data.eval={pairs}", "optimizer.lr=0.0003"), device)
    assert_alike(("loss", "eval_loss"), ROUNDING)
    assert metrics("run", "loss")[0] == pytest.approx(math.log(2), abs=0.01)


@pytest.fixture
def teacher(model):
    """It has another hidden size, and spare rows that leave its logits unaligned."""
    return f"distill.teacher={model('latent', hidden_size=128, vocab_size=tiny.VOCAB + 3)}"


ON_POLICY = ("distill.on_policy=0.5", "distill.max_new_tokens=3")


@pytest.mark.parametrize(
    "settings", [("distill.beta=0.5",), (FLOAT32, EAGER, "model.stream=true", *ON_POLICY)], ids=["tuned", "streamed"]
)
def test_distillation(train_on_both, model, teacher, documents, settings):
    printed = train_on_both("distill", model(), documents, teacher, f"data.eval={documents}", *settings)
    assert "runs eagerly" not in printed
    assert_alike(("loss", "eval_loss", "label_tokens"), tolerance := EXACT if FLOAT32 in settings else ROUNDING)
    assert metrics("run", "grad_norm")[0] == pytest.approx(metrics("expected", "grad_norm")[0], rel=3 * tolerance)


def test_distillation_on_two_ranks(on_cpu, two_ranks, model, teacher, documents):
    train = ("train", "distill", "--model", str(model()), "--data", str(documents))
    settings = (teacher, "train.steps=2", "train.batch_examples=6", FLOAT32, EAGER, *ON_POLICY)
    on_cpu(*train, "--output=expected", settings=settings)
    two_ranks(*train, "--output=run", settings=settings)
    assert_alike(("loss", "grad_norm", "label_tokens"), EXACT)


REWARD = """
def varied(completion_ids, trainer_state, **_):
    return [0 if trainer_state.global_step == 1 else ids[0] % 7 for ids in completion_ids]
"""
GRPO = ("grpo.reward=reward.py:varied", "grpo.group=4", "grpo.max_new_tokens=5", "train.batch_examples=4")


@pytest.fixture
def grpo_model(model):
    """An eighth of its tokens end an answer. Each group's rewards are equal at the second step."""
    Path("reward.py").write_text(REWARD)
    return lambda name="plain": model(name, eos_token_id=list(range(1, tiny.VOCAB, 8)))


@pytest.mark.parametrize(
    ("name", "settings"), [("plain", ()), ("latent", (FLOAT32, EAGER, "grpo.beta=0.1"))], ids=["tuned", "float32"]
)
def test_grpo_with_equal_rewards_and_cut_answers(train_on_both, device, grpo_model, digits, name, settings):
    train_on_both("grpo", grpo_model(name), digits, *GRPO, f"data.eval={digits}", *settings)
    (*_, groups), cut = metrics("run", "equal_groups")[:2], metrics("run", "cut_answers")
    assert groups == metrics("expected", "equal_groups")[1] > 0 and 0 < cut[0] < 16
    assert max(metrics("run", "log_prob_gap")) < (EXACT if settings else ROUNDING)
    if settings:  # in bfloat16, rounding may move a draw to the next token
        assert_alike(("loss", "kl", "grad_norm", "reward", "eval_reward", "completion_tokens", "cut_answers"), EXACT)


def test_grpo_records_its_graphs_once_and_replays_them_on_new_weights(
    train_on_both, device, model, digits, monkeypatch
):
    made, make = [], CachedModel.__init__
    monkeypatch.setattr(
        CachedModel, "__init__", lambda own, *given: made.append(given[0].device.type) or make(own, *given)
    )
    Path("reward.py").write_text("def odd(completion_ids): return [sum(ids) % 5 for ids in completion_ids]")
    train_on_both(
        "grpo", model("latent"), digits, *GRPO, "grpo.reward=reward.py:odd", "train.batch_examples=5", FLOAT32, EAGER
    )
    assert made.count("cuda") == (device.type == "cuda")
    assert max(metrics("run", "log_prob_gap")) < EXACT


def test_grpo_with_a_slow_tool(train_on_both, model, digits):
    folder = agents.as_agent(Path(shutil.copytree(model(), "agent")))
    own = (f"grpo.tools={agents.__file__}:run", f"grpo.reward={agents.__file__}:turns", "grpo.max_new_tokens=120")
    sizes = ("grpo.group=3", "train.batch_examples=1", "train.steps=1", FLOAT32, EAGER)
    scripts = [[agents.call("run", code=code), "Done"] for code in ("time.sleep(0.3)", "1")] + [["a" * 60]]
    with agents.scripted(folder, scripts, in_order=True):
        train_on_both("grpo", folder, digits, *own, *sizes)
    assert_alike(("loss", "grad_norm", "reward", "tool_calls"), EXACT)
    assert max(metrics("run", "log_prob_gap")) < EXACT


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [("full", "parallel.expert_degree=2"), ("grpo", "parallel.expert_degree=1"), ("grpo", "parallel.expert_degree=2")],
)
def test_two_ranks_give_the_result_of_one(on_cpu, two_ranks, grpo_model, digits, documents, recipe, layout):
    train = ("train", recipe, "--model", str(grpo_model()), "--data", str(digits if recipe == "grpo" else documents))
    settings = ("train.steps=3", "optimizer.lr=0.003", FLOAT32, EAGER, *GRPO[0 if recipe == "grpo" else -1 :])
    on_cpu(*train, "--output=expected", settings=settings)
    two_ranks(*train, "--output=run", settings=(layout, *settings))
    assert_alike(("loss", "grad_norm", "label_tokens"), EXACT)


@pytest.mark.parametrize(("name", "settings"), [("sinks", ()), ("delta-rule", (EAGER,))])
def test_two_ranks_that_divide_the_tokens_give_the_result_of_one(on_cpu, two_ranks, model, documents, name, settings):
    train = ("train", "lora", "--model", str(model(name)), "--data", str(documents))
    settings = ("train.steps=2", "train.batch_tokens=400", "optimizer.lr=0.003", FLOAT32, *settings)
    on_cpu(*train, "--output=expected", settings=settings)
    two_ranks(*train, "--output=run", settings=("parallel.context_degree=2", "train.recompute=full", *settings))
    assert_alike(("loss", "grad_norm", "label_tokens"), EXACT)


def test_routing(on_cpu, on_device, teach, model, documents):
    routing = ("routing", teach(model("latent")), "--data", documents, "--json")
    (expected,), (found,) = (json.loads(on(*routing, settings=[FLOAT32]).out).values() for on in (on_cpu, on_device))
    tiny.assert_close(found, expected, 0.01)
    assert any(layer["drift"] for layer in found)


@pytest.mark.parametrize(
    "settings", [[FLOAT32], ["model.stream=true", "train.tile_tokens=128"]], ids=["held", "streamed"]
)
def test_pruning(on_cpu, on_device, model, documents, settings):
    prune = ("prune", model("sinks"), "--data", documents, "--keep=3", "--json")
    expected = json.loads(on_cpu(*prune, "--output=expected").out)
    found = json.loads(on_device(*prune, "--output=found", settings=settings).out)
    assert found == pytest.approx(expected, rel=EXACT if FLOAT32 in settings else ROUNDING)
    tiny.assert_close(tiny.tensors_in(Path("found")), tiny.tensors_in(Path("expected")), 0)


def test_doctor(command, device, monkeypatch):
    monkeypatch.setattr("moezoo.doctor.checks.DEADLINE", 600)
    report = command("doctor", *flags(f"model.device={device.type}")).out
    assert "no problem found" in report and (device.type == "cpu" or "FlexAttention works" in report), report


def test_a_profile(train_on_both, model, documents):
    printed = train_on_both("lora", model(), documents, options=["--profile"])
    assert_alike(("loss",), ROUNDING)
    assert (
        "profile   steps 2 to 3" in printed and json.loads(Path("run/profile/rank-0.json").read_text())["traceEvents"]
    )
