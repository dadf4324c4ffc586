"""The doctor in one process, and its verdicts on given figures."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from moezoo.distributed import world
from moezoo.distributed.links import Links, Node, groups_across, groups_within, measure_links
from moezoo.distributed.world import World
from moezoo.doctor import findings
from moezoo.doctor.checks import _joined_on_any_device
from moezoo.doctor.compiler import CompilerCheck, try_compiler
from moezoo.doctor.findings import Link, Network, pairings, slow_links, slow_ranks

CPU, A100 = torch.device("cpu"), 270e12
NODES = tuple(Node(f"n{index}", tuple(range(8 * index, 8 * index + 8))) for index in range(5))


@pytest.fixture
def doctor(command, monkeypatch):
    monkeypatch.setattr(findings, "GEMM_SECONDS", 0)
    monkeypatch.setattr("moezoo.doctor.checks.try_compiler", lambda *_: CompilerCheck(True))
    return lambda *arguments: command("doctor", *arguments).out


def test_a_healthy_machine(doctor):
    report = doctor()
    for part in (torch.__version__, "FLOP/s", "fused works, bmm works", "SDPA works", "compile works", "no problem"):
        assert part in report


def test_gpus_that_torch_cannot_use_do_not_stop_it(doctor, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(world, "nvidia_gpus", lambda: 2)
    report = doctor()
    assert "2 NVIDIA GPUs that torch cannot use" in report and "FLOP/s" in report
    assert "no problem" in doctor("--set", "model.device=cpu")


def test_emulated_bfloat16_is_not_timed(doctor, monkeypatch):
    monkeypatch.setattr("moezoo.kernels.gemm.cpu_has_native", lambda dtype: False)
    dtypes, multiply = set(), torch.mm
    monkeypatch.setattr(torch, "mm", lambda x, *more, **out: dtypes.add(x.dtype) or multiply(x, *more, **out))
    assert "in float32, as bfloat16 would be emulated" in doctor("--set", "model.dtype=bfloat16")
    assert dtypes == {torch.float32}


def test_what_fails_is_reported(doctor, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("out of memory\nand advice")

    monkeypatch.setattr("moezoo.doctor.checks.gemm_flops", fail)
    monkeypatch.setattr("moezoo.nn.backends.experts_work", lambda name, *_: name == "bmm")
    monkeypatch.setattr("moezoo.doctor.checks.try_compiler", try_compiler)
    monkeypatch.setattr("moezoo.doctor.compiler.missing_compiler", lambda _: "no C++ compiler was found")
    report = doctor()
    for part in ("A GEMM fails: out of memory\n", "fused fails, bmm works", "no C++ compiler", "train.compile=false"):
        assert part in report


def test_a_compiler_that_is_slow_or_crashes_is_left_behind(monkeypatch):
    monkeypatch.setattr("moezoo.doctor.compiler.missing_compiler", lambda _: None)
    assert try_compiler(CPU, "float32", 0.01) == CompilerCheck(None)
    monkeypatch.setattr(sys, "executable", "false")
    assert try_compiler(CPU, "float32", 60) == CompilerCheck(False, fault="its process ended with status 1")


@pytest.mark.full
def test_a_compiler_is_tried_and_not_only_found(monkeypatch):
    assert try_compiler(CPU, "float32", 400) == CompilerCheck(True)
    monkeypatch.setenv("CXX", "false")
    compiler = try_compiler(CPU, "float32", 400)
    assert compiler.works is False and "compiler" in compiler.fault.lower()


@pytest.mark.parametrize(
    ("flops", "slow"), [([9], []), ([9, 8], []), ([9, 5], [1]), ([5, 9, 9, 5], [0, 3]), ([9, 9, 20], [])]
)
def test_a_rank_is_slow_only_by_a_wide_margin(flops, slow):
    said = slow_ranks(dict(enumerate(flops)), NODES, "cuda")
    assert [text.partition(" is slow")[0] for text in said] == [f"Rank {rank} on n0" for rank in slow]


@pytest.mark.parametrize(
    ("within", "across", "settings"),
    [(200e9, 20e9, []), (10e9, 20e9, ["parallel.reshard=false"]), (200e9, 1e9, ["parallel.replicas=5"])],
)
def test_a_link_is_slow_when_sending_would_outlast_computing(within, across, settings):
    network = Network([Link((node,), within, within) for node in NODES], Link(NODES, across, across), [])
    for text, setting in zip(slow_links(network, A100), settings, strict=True):
        assert setting in text


@pytest.mark.parametrize("count", [3, 4, 5])
def test_the_node_behind_a_slow_link_is_named(count):
    nodes, turns = NODES[:count], pairings(NODES[:count])
    assert all(len({node for pair in turn for node in pair}) == 2 * len(turn) for turn in turns)
    pairs = [Link(pair, 20e9, 1e9 if nodes[2] in pair else 20e9) for turn in turns for pair in turn]
    within = [Link((node,), 60e9 if node is nodes[1] else 200e9, 200e9) for node in nodes]
    inner, outer = slow_links(Network(within, None, pairs), A100)
    assert "link within n1 (ranks 8 to 15) is slower" in inner
    assert "link of n2 (ranks 16 to 23) is slower" in outer


def test_nodes_of_different_sizes_make_groups():
    nodes = [Node("a", (0, 1, 2)), Node("b", (3,)), Node("c", (4, 5))]
    assert groups_within(nodes) == [(0, 1, 2), (4, 5)]
    assert groups_across(nodes) == [(0, 3, 4), (1, 5)]


def test_one_process_has_no_links():
    assert measure_links(World(CPU)) == Links(None, None)


def test_flex_attention_that_fails_is_a_problem(doctor, monkeypatch):
    monkeypatch.setattr("moezoo.doctor.checks.try_compiler", lambda *_: CompilerCheck(True, False))
    assert "FlexAttention fails, so training uses SDPA" in doctor()


def test_a_node_with_no_gpu_among_others_is_named(monkeypatch):
    store = SimpleNamespace(set=lambda *_: None, get=lambda key: b"a cuda" if key.endswith("0") else b"b cpu")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "rendezvous", lambda _: iter([(store, 1, 2)]))
    monkeypatch.setattr("moezoo.doctor.checks.joined", nullcontext)
    with _joined_on_any_device("auto") as (device, problems):
        assert device == "cpu" and problems[0].startswith("No GPU is visible on b.")
