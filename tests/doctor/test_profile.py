"""`train --profile`: it changes nothing, and gives each moment of a step to the right part."""

import json
import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from moezoo.doctor.profile import PARTS, attribute
from moezoo.train.step import Trainer
from tests import tiny
from tests.runs import rewind


@pytest.fixture
def run(command, checkpoint, data):
    def train(output, steps, *more, **options):
        settings = (f"--set=train.steps={steps}", "--set=train.compile=false", "--set=model.dtype=float32")
        settings += ("--set=train.batch_tokens=16384",)
        arguments = ("--model", checkpoint(), "--data", data, "--output", output, *settings, *more)
        return command("train", "lora", *arguments, **options).err

    return train


def events_in(folder):
    return json.loads((folder / "profile/rank-0.json").read_text())["traceEvents"]


def event(name, start, end, category="cpu_op", thread=1, **arguments):
    return {
        "name": name,
        "ts": start * 1e6,
        "dur": (end - start) * 1e6,
        "cat": category,
        "tid": thread,
        "args": arguments,
    }


def test_a_profiled_run_is_the_same_run(run, tmp_path):
    assert "profile " not in run("plain", 5, "--set=lora.dropout=0.1")
    said = run("traced", 5, "--set=lora.dropout=0.1", "--profile")
    tiny.assert_close(tiny.outcome(tmp_path / "traced"), tiny.outcome(tmp_path / "plain"), 0)
    assert "steps 2 to 4" in said and not (tmp_path / "plain/profile").exists()
    assert sum(float(re.search(rf"  {part} +([\d.]+)%", said)[1]) for part in PARTS) == pytest.approx(100, abs=0.4)
    events = events_in(tmp_path / "traced")
    seconds, steps = attribute(events), [each["dur"] / 1e6 for each in events if each["name"] == "moezoo: step"]
    assert len(steps) == 3 and sum(seconds.values()) == pytest.approx(sum(steps))
    assert [part for part in PARTS if not seconds[part]] == ["communication"]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_both_passes_of_an_operator_go_to_its_part(run, tmp_path, monkeypatch, compiled):
    counter = CompileCounterWithBackend("aot_eager")
    tiny.compile_with(monkeypatch, counter)
    run("run", 2, "--profile", f"--set=train.compile={compiled}", "--set=train.recompute=full")
    assert counter.frame_count == 3 * compiled
    events = events_in(tmp_path / "run")
    for pattern, part in (
        ("moezoo::fused_experts.*backward", "experts"),
        ("moezoo::fused_experts(?!.*backward)", "experts"),
        ("aten::_scaled_dot_product.*backward", "attention"),
        ("aten::_scaled_dot_product(?!.*backward)", "attention"),
        ("_CrossEntropySumBackward", "loss"),
        ("aten::_fused_adamw", "optimizer"),
    ):
        chosen = [each for each in events if re.match(pattern, each["name"])]
        # As if each had launched a kernel, which shows the part that it was given.
        kernels = [
            {**each, "name": "launch", "cat": category, "args": {"correlation": index}}
            for index, each in enumerate(chosen)
            for category in ("cuda_runtime", "kernel")
        ]
        assert chosen and attribute(events + kernels)[part] >= 0.99 * sum(each["dur"] for each in chosen) / 1e6


def test_short_resumed_and_evaluated_runs_are_profiled(run, tmp_path):
    assert re.search("profile   step 1: .*warm-up", run("one", 1, "--profile"))
    run("run", 4, "--set=output.save_every=2")
    rewind(tmp_path / "run", 2)
    assert "profile   step 4:" in run("run", 4, "--set=output.save_every=2", "--resume", "--profile")
    evaluated = ("--set=data.eval_fraction=0.2", "--set=train.eval_every=3")
    assert run("evaluated", 5, *evaluated, "--profile").count("profile   steps 2 to 3:") == 1


def test_an_error_stops_the_profiler(run, monkeypatch):
    def step(self, number, *arguments, take_step=Trainer.step):
        if number == 3:
            raise torch.OutOfMemoryError
        return take_step(self, number, *arguments)

    monkeypatch.setattr(Trainer, "step", step)
    assert "out of memory" in run("run", 4, "--profile", status=2)
    assert not torch.autograd._profiler_enabled()


def test_a_trace_that_cannot_be_written_does_not_end_the_run(run, tmp_path):
    run("run", 1)
    (tmp_path / "run/profile").touch()
    assert "Cannot write the trace" in run("run", 2, "--resume", "--profile")


def test_on_a_cpu_the_wait_for_a_collective_is_communication():
    events = [event("moezoo: step", 0, 10), event("moezoo: experts", 1, 9), event("c10d::alltoall_base_", 2, 3)]
    seconds = attribute([*events, event("aten::mm", 7, 8), event("aten::mm", 11, 12)])
    assert seconds == dict.fromkeys(PARTS, 0) | {"communication": 5, "experts": 3, "the rest": 2}


def test_on_a_gpu_kernels_count_and_not_their_launches():
    def launched(name, at, start, end, thread=1):
        launch = event("cuLaunchKernel", at, at + 0.1, "cuda_driver", thread, correlation=at)
        return launch, event(name, start, end, "kernel", 7, correlation=at)

    numbered = {"Sequence number": 5}
    events = [
        event("moezoo: step", 0, 40, "user_annotation"),
        event("moezoo: step", 5, 38, "gpu_user_annotation", 7),
        event("moezoo: waiting for data", 0, 1, "user_annotation"),
        event("moezoo: experts", 2, 4, "user_annotation"),
        event("CompiledFunction", 2.5, 3.5, **numbered),
        *launched("triton_poi_0", 3, 5, 10),
        *launched("ncclDevKernel_AllGather", 4.5, 8, 14),
        event("autograd::engine::evaluate_function: MulBackward0", 5, 8, thread=2, **{"Sequence number": 6}),
        event("moezoo: attention", 6, 7.5, "user_annotation", 2),  # recomputed, with that thread's own numbers
        event("CompiledFunction", 6.5, 7.4, thread=2, **numbered),
        *launched("triton_tem_1", 7, 14, 16, thread=2),
        event("autograd::engine::evaluate_function: CompiledFunctionBackward", 9, 11, thread=2),
        event("CompiledFunctionBackward", 9.5, 10.5, thread=2, **numbered, **{"Fwd thread id": 1}),
        *launched("triton_poi_2", 10, 20, 38, thread=2),
    ]
    expected = {"waiting for data": 1, "experts": 23, "communication": 4, "attention": 2, "the rest": 10}
    assert attribute(events) == pytest.approx(dict.fromkeys(PARTS, 0) | expected)
