"""LoRA on some blocks: the adapter holds only those, and PEFT gives the same logits."""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

import moezoo
from moezoo.nn.lora import adapted
from tests import tiny

IDS = tiny.token_ids()
QUICK = ("qwen2_moe", "deepseek_v2", "granitemoe")  # experts one by one, the same beside a dense layer, and stacked


def layers_in(folder):
    return {int(re.search(r"layers\.(\d+)", key)[1]) for key in tiny.tensors_in(Path(folder))}


def in_peft(base, adapter):
    return peft.PeftModel.from_pretrained(tiny.causal_peer(base), adapter, strict_adapter_check="error")


@pytest.mark.parametrize(
    ("family", "layer", "targets"),
    [
        pytest.param(
            family,
            layer,
            targets,
            marks=[] if family in QUICK and layer and targets != "down_proj" else pytest.mark.full,
        )
        for family in tiny.FAMILIES
        for layer, targets in [(0, "all-linear"), (1, "all-linear"), (1, "experts"), (1, "down_proj")]
        if targets != "experts" or family in ("qwen3_moe", "mixtral", "gpt_oss", "deepseek_v4", *QUICK)
    ],
)
def test_an_adapter_of_one_block_gives_the_same_logits_everywhere(checkpoint, family, layer, targets):
    model = moezoo.from_pretrained(base := checkpoint(family))
    moezoo.add_lora(model, rank=6, targets=targets, layers=[layer])
    assert {name.split(".")[1] for name, each in model.named_parameters() if each.requires_grad} == {str(layer)}
    logits = tiny.randomize_lora(model)(IDS).logits
    moezoo.save_adapter(model, "adapter")
    assert layers_in("adapter") == {layer}
    theirs, read_back = in_peft(base, "adapter"), moezoo.from_pretrained("adapter")
    assert all(f"layers.{layer}." in name for name, _ in theirs.named_parameters() if "lora_" in name)
    tiny.assert_close([theirs(IDS).logits, read_back(IDS).logits], [logits] * 2)
    moezoo.save_adapter(read_back, "again")
    tiny.assert_close(tiny.tensors_in(Path("again")), tiny.tensors_in(Path("adapter")), 0)


def test_transformers_loads_it_by_its_name_alone(checkpoint):
    moezoo.add_lora(model := moezoo.from_pretrained(checkpoint()), layers=1)
    moezoo.save_adapter(tiny.randomize_lora(model), "adapter")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("adapter", experts_implementation="eager")
    tiny.assert_close(theirs(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"], "layers_to_transform": 0},
        {"target_modules": ["q_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
        {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"], "layers_to_transform": [1]},
        {"target_modules": ["q_proj"], "layers_to_transform": [0], "target_parameters": ["1.mlp.experts.down_proj"]},
    ],
    ids=str,
)
def test_pefts_layers_to_transform_are_read_and_written_again(checkpoint, options):
    theirs = tiny.randomize_lora(peft.get_peft_model(tiny.peer(checkpoint()), peft.LoraConfig(r=4, **options)))
    theirs.save_pretrained("adapter")
    moezoo.save_adapter(model := moezoo.from_pretrained("adapter"), "again")
    tiny.assert_close([model(IDS).logits, in_peft(checkpoint(), "again")(IDS).logits], [theirs(IDS).logits] * 2)


@pytest.mark.parametrize("lost", ["q_proj", ".experts."])
def test_a_factor_that_a_listed_layer_lacks_is_refused(checkpoint, lost):
    moezoo.add_lora(model := moezoo.from_pretrained(checkpoint()), layers=[1])
    moezoo.save_adapter(model, "adapter")
    tiny.edit_tensors("adapter/adapter_model.safetensors", lambda all: [all.pop(k) for k in list(all) if lost in k])
    with pytest.raises(moezoo.MoezooError, match=f"lacks .*{lost}"):
        moezoo.from_pretrained("adapter")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        *(([bad], f"has {bad!r}, but this model's blocks are 0 to 2") for bad in (3, -1, 1.0, True, "1")),
        ("12", "has '12', but"),
        ([], r"nothing in the layers \[\]"),
        ([0], r"nothing in the layers \[0\]. Choose from: 1, 2"),
    ],
)
def test_bad_layers_are_refused_and_change_nothing(checkpoint, layers, message):
    model = moezoo.from_pretrained(checkpoint("deepseek_v2"))
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.add_lora(model, targets="experts", layers=layers)
    assert model.trains_all


def test_a_run_resumes_exports_and_is_continued(train, checkpoint, command, capsys):
    settings = {"family": "deepseek_v2", "train__steps": 2, "optimizer__lr": 0.01, "output__save_every": 1}
    run = train("lora", **settings, lora__layers=[2, 1])
    expected = tiny.outcome(run)
    assert layers_in(run / "final") == {1, 2}
    command("export", run / "checkpoints/step-2", "--output=exported")
    tiny.assert_close(tiny.tensors_in(Path("exported")), expected[1], 0)
    for later in ("final", "checkpoints/step-2"):
        (run / later).rename(Path(later).name)
    assert tiny.outcome(train("lora", resume=True, output__dir=run, **settings, lora__layers=[1, 2]))[0] == expected[0]
    tiny.assert_close(tiny.tensors_in(run / "final"), expected[1], 0)
    with pytest.raises(moezoo.MoezooError, match=r"lora\.layers"):
        train("lora", resume=True, output__dir=run, **settings, lora__layers=[1])

    capsys.readouterr()
    following = train("lora", model__name=run, train__steps=1, lora__layers=[0], output__dir="following")
    assert "lora.layers will not apply" in " ".join(capsys.readouterr().err.split())
    assert moezoo.Recipe.load(following / "recipe.toml").lora.layers == (1, 2)
    assert {site.layer for site in adapted(moezoo.from_pretrained(following))} == {1, 2}
    assert not any(torch.equal(new, expected[1][key]) for key, new in tiny.tensors_in(following / "final").items())


@pytest.mark.parametrize("command_name", ["train", "plan"])
def test_a_block_that_the_model_lacks_stops_a_command(checkpoint, command, data, command_name):
    arguments = (command_name, "lora", "--model", checkpoint(), f"--set=data.train={data}", "--set=lora.layers=[2]")
    assert "blocks are 0 to 1" in command(*arguments, status=2).err
