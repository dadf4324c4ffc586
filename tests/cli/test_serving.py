"""A serving command is printed only for an adapter that vLLM reads rightly."""

import peft
import pytest

import moezoo
from moezoo.cli.export import how_to_serve
from tests import tiny


@pytest.mark.parametrize(
    ("family", "targets", "gpus", "obstacle"),
    [
        ("nemotron_h", ["experts"], 1, "stacked experts"),
        ("nemotron_h", ["attention"], 2, None),
        ("nemotron_h", ["attention"], 4, "several GPUs"),
        ("granitemoehybrid", ["attention", "experts"], 1, None),
        ("granitemoehybrid", ["attention"], 2, "several GPUs"),
        ("qwen3_next", ["attention", "mlp", "experts"], 1, None),
        ("qwen3_next", ["in_proj_ba"], 2, "several GPUs"),
        ("qwen3_next", ["in_proj_qkvz"], None, "several GPUs"),
        ("qwen3_next", ["q_proj", "out_proj"], 4, None),
        ("qwen3_5_moe", ["attention", "mlp", "experts"], 4, None),
        ("gemma4", ["attention", "mlp", "experts"], 2, None),
        ("gpt_oss", ["down_proj"], 2, None),
    ],
    ids=str,
)
def test_our_adapters(checkpoint, family, targets, gpus, obstacle):
    moezoo.add_lora(model := moezoo.from_pretrained(checkpoint(family)), targets=targets)
    moezoo.save_adapter(model, "adapter")
    line = how_to_serve("adapter", model.spec, gpus)
    assert line.startswith("only when merged" if obstacle else "vllm serve") and (obstacle or "--enable-lora") in line


@pytest.mark.parametrize(
    ("family", "config", "obstacle"),
    [
        ("qwen3_5", {"target_modules": "all-linear"}, "a vision tower"),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["experts.down_proj"]}, "stacked experts"),
        ("mixtral", {"target_modules": [], "target_parameters": ["gate.weight"]}, "routers"),
        ("llama", {"target_modules": ["q_proj"], "lora_bias": True}, "biases"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_other_trainers_adapters(checkpoint, command, family, config, obstacle):
    peft.get_peft_model(tiny.peer(checkpoint(family)), peft.LoraConfig(**config)).save_pretrained("adapter")
    line = command("export", "adapter", "--output=out").err.splitlines()[-1]
    assert "only when merged" in line and obstacle in line
