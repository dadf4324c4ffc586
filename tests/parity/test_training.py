"""`moezoo train` = a plain AdamW loop over transformers."""

import peft
import pytest

from tests import plain_loop, tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_eager_full_fine_tune(command, checkpoint, data, tmp_path, family, recompute):
    flags = plain_loop.flags(compile="false", recompute=recompute)
    command("train", "full", "--model", checkpoint(family), "--data", data, "--output", "run", *flags)
    plain_loop.assert_run_matches(tmp_path / "run", checkpoint(family), data)


@pytest.mark.parametrize(
    "family",
    [pytest.param(n, marks=[pytest.mark.full] * (n not in ("deepseek_v2", "granitemoe"))) for n in tiny.FAMILIES],
)
def test_compiled_full_fine_tune(command, checkpoint, data, tmp_path, family):
    flags = plain_loop.flags(compile="true", recompute="full")
    ran = command("train", "full", "--model", checkpoint(family), "--data", data, "--output", "run", *flags)
    assert "compiled" in ran.err
    plain_loop.assert_run_matches(tmp_path / "run", checkpoint(family), data)


@pytest.mark.parametrize("compiled", ["false", "true"])
def test_lora_fine_tune(command, checkpoint, data, tmp_path, compiled):
    """On Granite, whose stacked adapter has one A for gate and up in PEFT too."""
    base = checkpoint("granitemoe")
    train = ("train", "lora", "--model", base, "--data", data, "--set", "lora.rank=6")
    command(*train, "--output", "start", "--set", "optimizer.lr=0", "--set", "train.compile=false")
    command(*train, "--output", "run", *plain_loop.flags(compile=compiled))
    expected = peft.PeftModel.from_pretrained(tiny.peer(base), "start/final", is_trainable=True)
    plain_loop.assert_same_metrics(tmp_path / "run", plain_loop.train(expected, tiny.read_lines(data)))
    trained = peft.PeftModel.from_pretrained(tiny.peer(base), "run/final", strict_adapter_check="error")
    tiny.assert_close(trained.state_dict(), expected.state_dict())
