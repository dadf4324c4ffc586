import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
@pytest.mark.parametrize(("model", "ranks", "billions"), [("qwen2-57b-a14b", 16, 57.4), ("deepseek-v2-lite", 8, 15.7)])
def test_a_full_fine_tune_at_true_size_peaks_under_72_gib(model, ranks, billions):
    script = Path(__file__).parents[2] / "scripts/simulate.py"
    traced = json.loads(subprocess.check_output([sys.executable, script, model, "--ranks", str(ranks)]))
    assert "experts divided among 8" in traced["layout"]
    assert 16 * billions * 1e9 / ranks / 2**30 < traced["peak_gib"] < 72  # weights, gradients and Adam's state
    assert traced["sent_gib"] > 0
