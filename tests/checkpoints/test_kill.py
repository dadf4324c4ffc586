"""A run that is killed at any moment resumes to the result of one that was not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("recipe", "seeds"),
    [
        ("full", range(4)),
        pytest.param("full", range(4, 12), marks=pytest.mark.full),
        pytest.param("lora", range(12, 20), marks=pytest.mark.full),
    ],
)
def test_sigkill_loses_nothing(checkpoint, data, tmp_path, recipe, seeds):
    settings = ["train.steps=7", "train.batch_examples=4", "train.compile=false", f"data.eval={data}"]
    settings += ["output.save_every=2", "output.keep=1", *["lora.dropout=0.1"] * (recipe == "lora")]
    arguments = [recipe, "--model", checkpoint(), "--data", data, *(f"--set={setting}" for setting in settings)]
    command = [sys.executable, Path(__file__).with_name("killed_runs.py"), str(list(seeds)), *arguments]
    ran = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert ran.returncode == 0, ran.stderr
    assert "damaged" not in ran.stderr
    assert ".step-" in ran.stdout and ".final." in ran.stdout
    for seed in seeds:
        tiny.assert_close(tiny.outcome(run := tmp_path / f"killed-{seed}"), tiny.outcome(tmp_path / "whole-run"), 0)
        assert not list(run.rglob("*.partial"))
