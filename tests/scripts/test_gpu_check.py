import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_the_gpu_check_runs_on_a_cpu(tmp_path):
    script = Path(__file__).parents[2] / "scripts/gpu_check.py"
    subprocess.run([sys.executable, script, "--device", "cpu", "--output", tmp_path], check=True)
    for result in json.loads((tmp_path / "results.json").read_text())["cases"].values():
        assert result["moezoo"]["first_loss"] == pytest.approx(result["peer"]["first_loss"], rel=0.01)
        assert result["skew"] == pytest.approx(3, abs=0.3)
        assert result["twin"]["tokens_per_second"] > 0
    assert "moezoo::fused_experts_backward" in (tmp_path / "report.md").read_text()
