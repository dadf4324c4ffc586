import json
import subprocess
import sys
from pathlib import Path

import pytest

NARROW, NF4 = "--set=optimizer.precision=bfloat16", "--set=model.quantize=nf4"


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "ranks", "flags", "least", "most"),  # at least the weights, gradients and Adam's state
    [
        ("qwen2-57b-a14b", 16, [], 53, 72),
        ("qwen2-57b-a14b", 8, [NARROW], 53, 72),
        ("qwen2-57b-a14b", 1, ["--recipe=lora", NF4], 28, 72),
        ("deepseek-v2-lite", 8, [], 29, 72),
        ("deepseek-v2-lite", 1, ["--recipe=lora", NF4, "--gpu=rtx4090-24g"], 8, 22),
        ("llama-2-70b", 4, ["--recipe=lora"], 32, 72),
        ("llama-2-70b", 4, [NARROW, "--set=parallel.offload=true"], 3, 72),
    ],
    ids=str,
)
def test_a_step_at_true_size_fits_as_planned(model, ranks, flags, least, most):
    script = Path(__file__).parents[2] / "scripts/simulate.py"
    flags = [f"--ranks={ranks}", "--passes=2", *flags]  # as a plan assumes, gradients are held during a second pass
    traced = json.loads(subprocess.check_output([sys.executable, script, model, *flags]))
    assert least < traced["peak_gib"] < most
    assert traced["planned_gib"] == pytest.approx(traced["peak_gib"], rel=0.15)
    assert (traced["sent_gib"] > 0) == (ranks > 1)
