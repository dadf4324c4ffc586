import json
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

SCRIPTS = Path(__file__).parents[2] / "scripts"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the check is for Linux")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return import_module


def rehearse(*parts):
    subprocess.run([sys.executable, SCRIPTS / "gpu_check.py", *parts, "--device=cpu", "--output=out"], check=True)
    results = json.loads(Path("out/results.json").read_text())["parts"]
    assert {part["result"] for part in results.values()} == {"passed"}
    return {name: part["figures"] for name, part in results.items()}


@pytest.mark.full
def test_the_default_parts_run_on_a_cpu():
    figures = rehearse()
    assert list(figures) == ["train", "kernels", "resume", "offload", "nf4", "esft", "decode", "doctor"]
    for model in ("qwen", "deepseek"):  # LoRA starts as the base
        lora, full = (figures["train"][f"{model}-{recipe}"]["losses"] for recipe in ("lora", "full"))
        assert lora[0] == pytest.approx(full[0], rel=1e-3) and lora[-1] != full[-1]
    assert "compiled" in figures["train"]["deepseek-lora"]["paths"]
    whole, resumed = figures["resume"]["whole"], figures["resume"]["resumed"]
    assert resumed["losses"] == whole["losses"] and resumed["steps_taken"][0] in (3, 5)
    assert "offloaded to the host" in Path("out/check.log").read_text()


@pytest.mark.full
def test_the_mixers_and_the_8_bit_formats_run_on_a_cpu():
    figures = rehearse("mixers", "8-bit")
    assert figures["mixers"].keys() == {"delta-rule", "mamba", "sinks"}
    assert len({facts["losses"][0] for facts in figures["8-bit"].values()}) == 3


@pytest.mark.full
def test_both_objectives_run_on_a_cpu():
    figures = rehearse("dpo", "grpo")
    assert figures["dpo"]["dpo"]["losses"][0] == pytest.approx(0.6931, abs=1e-4)  # with no margin yet
    assert 0 < figures["grpo"]["grpo"]["log_prob_gap"] < 1e-4


@pytest.mark.full
def test_the_races_and_two_ranks_run_on_a_cpu():
    figures = rehearse("qwen-peer", "deepseek-peer", "qwen-twin", "deepseek-twin", "ranks")
    for model in ("qwen", "deepseek"):
        race = figures[f"{model}-peer"]
        assert race["moezoo"]["first_loss"] == pytest.approx(race["peer"]["first_loss"], rel=0.01)
        assert race["skew"] == pytest.approx(3, abs=0.3)
        assert figures[f"{model}-twin"]["twin"]["tokens_per_second"] > 0
    assert figures["ranks"]["divided-experts"]["ranks"] == 2
    assert "moezoo::fused_experts_backward" in Path("out/report.md").read_text()


def test_a_part_that_crashes_or_hangs_spares_the_others_and_keeps_what_it_found(script, monkeypatch, tmp_path):
    runner, parts = script("checks.runner"), script("checks.parts")
    (stand_in := tmp_path / "python").write_text(
        """#!/bin/sh
        echo '{"text": "found by '$3'", "faults": [], "figures": {}}' > records.jsonl
        case $3 in
            nf4) echo no such kernel; exit 3;;
            esft) setsid sleep 600 & echo $! > ../child; wait;;
            doctor) echo '{"text": "", "faults": ["too slow"], "figures": {}}' >> records.jsonl;;
        esac"""
    )
    stand_in.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(stand_in))
    outcomes = {}
    monkeypatch.setattr(runner, "monotonic", lambda: 99 * (len(outcomes) == 3 and Path("child").exists()))
    names, check = ["nf4", "esft", "decode", "doctor"], parts.Check("cpu", False, [])
    outcomes.update(runner.run_together(names, check, tmp_path, limit=10))
    assert [outcomes[name]["result"] for name in names] == ["failed", "out of time", "passed", "failed"]
    report = runner.write_report(tmp_path, "a machine", outcomes)
    assert all(text in report for text in ("found by esft", "found by nf4", "no such kernel", "too slow"))
    children = [each for each in psutil.process_iter(["status"]) if each.pid == int(Path("child").read_text())]
    assert all(each.info["status"] != psutil.STATUS_SLEEPING for each in children)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"paths": ["compiled", "FlexAttention", "bmm experts"], "has_grouped_gemms": False}, None),
        ({"paths": ["compiled", "FlexAttention", "bmm experts"]}, "lacks: grouped experts"),
        ({"paths": ["eager", "SDPA", "grouped experts"]}, "lacks: FlexAttention, compiled"),
        ({"losses": [8, 7, 6, 5, 4, 3, 2, float("nan")]}, "should fall"),
        ({"steps_taken": [1, 2]}, "not from a checkpoint"),
        ({"has_result": False}, "no weights"),
    ],
)
def test_a_run_on_a_gpu_must_learn_on_the_tuned_path(script, change, fault):
    runs = script("checks.runs")
    facts = {"losses": [8, 7, 6, 5, 4, 3, 2, 1], "steps_taken": [5, 6], "has_result": True, "warnings": []}
    facts |= {"paths": ["compiled", "FlexAttention", "grouped experts"], "has_grouped_gemms": True}
    faults = list(runs.faults_of(runs.Run("resumed", "lora", killed_at=6), facts | change, on_gpu=True))
    assert len(faults) == bool(fault) and all(fault in each for each in faults)


def test_a_new_dependency_is_missed_and_then_comes_with_its_own(script, monkeypatch, tmp_path):
    packages, index, wheels = script("checks.packages"), tmp_path / "index", tmp_path / "wheels"
    index.mkdir(), wheels.mkdir()
    needs = ["torch", "inner>=1; python_version == '3.12'", "other; sys_platform == 'win32'", "more; extra == 'x'"]
    for name, needed in (("outer", needs), ("inner", [])):
        with zipfile.ZipFile(index / f"{name}-1-py3-none-any.whl", "w") as wheel:
            lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1", *(f"Requires-Dist: {n}" for n in needed)]
            wheel.writestr(f"{name}-1.dist-info/METADATA", "\n".join(lines))
            wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    monkeypatch.setitem(packages.PROJECT, "dependencies", [*packages.PROJECT["dependencies"], "outer"])
    with pytest.raises(RuntimeError, match=r"lacks outer \(found none\).*make gpu-wheels"):
        packages.provide(tmp_path / "first", wheels)
    script("gpu_wheels").gather([Requirement("outer")], wheels, "3.12", "x86_64")
    packages.provide(tmp_path / "site", wheels)
    assert sorted(path.name.partition("-")[0] for path in tmp_path.glob("site/*")) == ["inner", "moezoo", "outer"]
