"""Each newer family trains by every method on two ranks, resumes on one, and gives results that its peers load."""

import json
from pathlib import Path

import peft
import pytest
import torch

import moezoo
from tests import plain_loop, tiny
from tests.runs import rewind

RUN_RECIPES = Path(__file__).with_name("run_recipes.py")
FAMILIES = ["qwen3_5_moe", "qwen3_next", "gpt_oss", "glm4_moe", "glm4_moe_lite", "kimi_k2", "minimax_m2", "gemma4"]
FAMILIES += ["nemotron_h", "granitemoehybrid"]
METHODS = {  # the recipe, the ranks that divide the experts, and other settings
    "full": ("full", 2, {}),
    "lora": ("lora", 1, {}),
    "nf4": ("lora", 2, {"model.quantize": "nf4", "train.recompute": "full"}),
    "esft": ("esft", 2, {"esft.gate_mass": 0.4}),
}
IDS, FLOAT32 = tiny.token_ids(), "--set=model.dtype=float32"


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_on_two_ranks_resumes_on_one_and_its_result_loads_everywhere(forked, command, checkpoint, family):
    base = checkpoint(family)
    data = tiny.write_lines(Path("chat.jsonl"), [{"prompt": f"{n}+{n}", "completion": str(2 * n)} for n in range(5)])
    common = plain_loop.SETTINGS | {"model.name": str(base), "data.train": str(data), "train.compile": False}
    common |= {"train.steps": 2, "output.save_every": 1}
    settings = {name: common | more | {"output.dir": name} for name, (_, _, more) in METHODS.items()}
    recipes = [[recipe, settings[name] | {"parallel.expert_degree": n}] for name, (recipe, n, _) in METHODS.items()]
    forked(RUN_RECIPES, json.dumps(recipes))
    for name, (recipe, _, _) in METHODS.items():
        alone = rewind(Path(name), 1, Path(f"{name}-alone"))
        flags = (f"--set={key}={value}" for key, value in (settings[name] | {"output.dir": alone}).items())
        command("train", recipe, "--resume", *flags)
        tiny.assert_close(tiny.outcome(alone), tiny.outcome(Path(name)))

        logits = moezoo.from_pretrained(name)(IDS).logits
        assert not torch.allclose(logits, moezoo.from_pretrained(base)(IDS).logits, atol=1e-3)
        command("export", name, *["--merge"] * (recipe == "lora"), f"--output={name}-whole")
        tiny.assert_close(tiny.peer(f"{name}-whole")(IDS).logits, logits)
        stops = json.loads(Path(f"{name}-whole/generation_config.json").read_text())["eos_token_id"]
        assert tiny.END in stops
        if recipe == "lora":
            in_peft = peft.PeftModel.from_pretrained(
                tiny.causal_peer(base), f"{name}/final", strict_adapter_check="error"
            )
            tiny.assert_close(in_peft(IDS).logits, logits)

    asked = ("--prompt=2+2", "--max-new-tokens=5", FLOAT32)
    assert command("generate", "lora", *asked).out == command("generate", "lora-whole", *asked).out
    layers = json.loads(command("routing", "lora", "--data", data, "--json", FLOAT32).out)["layers"]
    assert [sum(layer["load"]) for layer in layers] == pytest.approx([1] * len(layers), abs=1e-3) and layers
    assert json.loads(command("plan", "lora", "--model", base, "--json").out)["fits"]
