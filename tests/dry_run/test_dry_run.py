"""The CUDA step, with no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NARROW, NF4 = "--set=optimizer.precision=bfloat16", "--set=model.quantize=nf4"


def python(*arguments, folder=ROOT):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/scripts"}
    return subprocess.check_output([sys.executable, *arguments], cwd=folder, env=environment, text=True)


def dry_run(model, *flags):
    lines = python("scripts/dry_run.py", f"models/{model}.toml", *flags).splitlines()
    return {key: json.loads(value) for key, value in (line.split(maxsplit=1) for line in lines)}


@pytest.mark.parametrize(
    ("card", "capability"), [("rtx4090-24g", 86), ("rtx4090-24g", 89), ("rtx5090-32g", 120), ("a100-80g", 80)]
)
def test_flex_attention_fits_the_shared_memory(tmp_path, card, capability):
    heads = ["bfloat16,128,128", "bfloat16,192,128", "bfloat16,256,256", "float32,128,128", "float32,256,256"]
    printed = python(Path(__file__).with_name("tiles.py"), card, str(capability), *heads, folder=tmp_path)
    needed = {head: json.loads(sizes) for head, sizes in (line.split(maxsplit=1) for line in printed.splitlines())}
    assert list(needed) == heads and max(map(max, needed.values())) <= (163 if capability == 80 else 99)


def test_no_size_of_micro_batch_compiles_another_graph():
    sizes = ["1024", "--also", "100", "2560", "8192", "16384"]
    found = dry_run("deepseek-v2-lite", "--recipe=full", "--layers=2", "--tokens", *sizes)
    assert len(set(found["graphs"].values())) == 1
    assert found["host_waits"] == 1
    assert found["settings"][:3] == ["compiled", "FlexAttention", "grouped experts"]


@pytest.mark.parametrize("recipe", ["dpo", "grpo"])
def test_an_objective_compiles_once_and_waits_once(recipe):
    found = dry_run("granite-3.1-1b-a400m", f"--recipe={recipe}", "--layers=4", "--also", "1024")
    assert (len(set(found["graphs"].values())), found["host_waits"]) == (1, 1)
    assert found["settings"][:3] == ["compiled", "FlexAttention", "grouped experts"]


def test_expert_parallelism_has_work_queued_whenever_a_layer_waits():
    found = dry_run("granite-3.1-1b-a400m", "--layers=4", "--ranks=4", "--set=parallel.expert_degree=4")
    assert (found["host_waits"], found["overlapped_waits"]) == (5, 4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_sdpa_takes_neither_cudnn_nor_the_quadratic_kernel(dtype):
    """cuDNN has no stand-in, so it would end the run. The quadratic kernel would be made of batched GEMMs."""
    flags = ["--layers=1", "--set=train.compile=false", f"--set=model.dtype={dtype}"]
    assert dry_run("llama-3.1-8b", *flags)["launches_by_kind"]["attention"] >= 2 * 8  # for each document and direction


def test_offload_pins_the_weights_own_size():
    found = dry_run("qwen2-7b", "--recipe=full", "--layers=1", "--set=parallel.offload=true", NARROW)
    weights_gib = 2 * (2 * 152064 * 3584 + 233_057_792) / 2**30  # rounded up to powers of two, they would take 4.8
    assert found["pinned_gib"] == pytest.approx(weights_gib, abs=0.05)  # the compiler's autotuning pins a little too


@pytest.mark.parametrize(
    ("model", "ranks", "flags", "least", "most"),  # at least the weights, gradients and Adam's state
    [
        ("qwen2-57b-a14b", 16, ["--recipe=full"], 53, 72),
        ("qwen2-57b-a14b", 8, ["--recipe=full", NARROW], 53, 72),
        ("qwen2-57b-a14b", 1, [NF4], 28, 72),
        ("deepseek-v2-lite", 8, ["--recipe=full"], 29, 72),
        ("deepseek-v2-lite", 8, ["--recipe=full", "--set=parallel.expert_degree=1", "--passes=1"], 29, 72),
        ("deepseek-v2-lite", 8, ["--recipe=full", NARROW, "--set=parallel.replicas=2"], 29, 72),
        ("deepseek-v2-lite", 1, [NF4, "--gpu=rtx4090-24g"], 8, 22),
        ("llama-2-70b", 4, [], 32, 72),
        ("llama-2-70b", 4, ["--recipe=full", NARROW, "--set=parallel.offload=true", "--passes=1"], 3, 72),
    ],
    ids=str,
)
def test_a_step_at_true_size_fits_as_planned(model, ranks, flags, least, most):
    found = dry_run(model, f"--ranks={ranks}", "--passes=2", *flags)
    assert least < found["peak_gib"] < most
    assert found["planned_gib"] == pytest.approx(found["peak_gib"], rel=0.1)
    assert (found["sent_gib"] > 0) == (ranks > 1)


@pytest.mark.parametrize("passes", [1, 4])
def test_a_streamed_step_copies_each_weight_twice_however_large_it_is(passes):
    flags = "--gpu=rtx4090-24g", "--length=4096", "--no-times", "--layers=8", "--set=train.max_memory_gib=21"
    found = dry_run("qwen2-57b-a14b", *flags, f"--passes={passes}")
    blocks = int(re.search(r"(\d+) streamed", str(found["settings"]))[1])  # the others have room to stay
    weights_gib = blocks * 2 * 2_011_168_768 / 2**30
    assert found["copied_gib"] == pytest.approx(2 * weights_gib, rel=0.05)
    assert found["planned_gib"] == pytest.approx(found["peak_gib"], rel=0.1)


def test_a_checkpoint_is_staged_in_pinned_memory_with_one_wait(tmp_path):
    python(Path(__file__).with_name("staged.py"), folder=tmp_path)
    assert (tmp_path / "saved/.metadata").is_file()
