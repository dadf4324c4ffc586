"""Every way to write a whole model passes on its base's vision tower and layers for multi-token prediction."""

import json
import shutil
from copy import deepcopy

import pytest
import torch

import moezoo
from tests import quantized, tiny

PROCESSOR = {"preprocessor_config.json": b'{"patch_size": 2}', "processor_config.json": b"{}"}
DRAFT = {
    "model.layers.3.enorm.weight": torch.tensor([1.5, -torch.inf], dtype=torch.bfloat16),
    "model.layers.3.count": torch.tensor(7),
    "model.layers.3.eh_proj.weight": torch.linspace(-1, 1, 20 * 40).view(20, 40),
    "model.layers.3.shared_head.head.weight": torch.linspace(-1, 2, tiny.VOCAB * 48).view(-1, 48),
}


def assert_carries(folder, expected):
    tensors = tiny.tensors_in(folder)
    torch.testing.assert_close({key: tensors[key] for key in expected}, expected, rtol=0, atol=0)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def base(own_checkpoint):
    folder = own_checkpoint("deepseek_v3")
    tiny.edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(DRAFT))
    return folder


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_an_export_loads_with_its_tower(own_checkpoint, train, command, tmp_path, family):
    base = own_checkpoint(family)
    for name, content in PROCESSOR.items():
        (base / name).write_bytes(content)
    tower = {key: value for key, value in tiny.tensors_in(base).items() if "vis" in key}
    full, lora = (train(recipe, model__name=base, train__steps=1) for recipe in ("full", "lora"))
    command("export", full / "checkpoints/step-1", "--output=whole", "--dtype=bfloat16", "--shard-size=50KB")
    command("export", lora, "--merge", "--output=merged")
    command("export", lora / "checkpoints/step-1", "--merge", "--output=merged-early")
    moezoo.merge_lora(model := deepcopy(moezoo.from_pretrained(lora)))
    moezoo.save_pretrained(model, "saved")
    for result in (full / "final", *map(tmp_path.joinpath, ("whole", "merged", "merged-early", "saved"))):
        assert_carries(result, tower)
        assert {name: (result / name).read_bytes() for name in PROCESSOR} == PROCESSOR
        assert config_of(result)["vision_config"] == config_of(base)["vision_config"]
    for result in (tmp_path / "whole", tmp_path / "merged"):
        logits = moezoo.from_pretrained(result, dtype="float32")(ids := tiny.token_ids()).logits
        tiny.assert_close(tiny.peer(result)(ids).logits, logits)


def test_random_weights_have_no_tower_and_say_so(checkpoint, capsys):
    moezoo.save_pretrained(moezoo.from_config(checkpoint("gemma4")), "out")
    assert "Only the text model is written" in " ".join(capsys.readouterr().err.split())


def test_a_draft_layer_is_carried_and_the_routers_bias_stays(base, train, command, tmp_path):
    expected, bias = tiny.tensors_in(base), "model.layers.1.mlp.gate.e_score_correction_bias"
    settings = {"model__name": base, "output__dir": "run", "optimizer__schedule": "constant", "optimizer__lr": 0.01}
    train(**settings, train__steps=1)
    run = train(resume=True, **settings, train__steps=2)
    command("export", run / "checkpoints/step-2", "--output", "out")
    for result in (run / "final", tmp_path / "out"):
        assert tiny.tensors_in(result).keys() == expected.keys()
        assert_carries(result, DRAFT | {bias: expected[bias]})
        assert config_of(result)["num_nextn_predict_layers"] == 1
    tiny.edit_json(base / "config.json", remove=["num_mtp_layers"], num_nextn_predict_layers=0)
    with pytest.raises(moezoo.MoezooError, match=r"has the extra model\.layers\.3"):
        moezoo.from_pretrained(base)


def test_a_draft_layer_is_widened_and_grows_with_the_vocabulary(base, train, tmp_path):
    packed, twin = quantized.write(base, tmp_path, scales_apart=True)
    tokens = [f"<{number}>" for number in range(12)]
    result = train("esft", model__name=packed, model__add_tokens=tokens, train__steps=1) / "final"
    assert tiny.tensors_in(result).keys() == tiny.tensors_in(twin).keys()
    expected, key = {key: tiny.tensors_in(twin)[key] for key in DRAFT}, "model.layers.3.shared_head.head.weight"
    added = config_of(result)["vocab_size"] - tiny.VOCAB
    assert added > 0
    assert_carries(result, expected | {key: torch.cat([DRAFT[key], DRAFT[key].mean(dim=0).expand(added, -1)])})


@pytest.mark.parametrize("mishap", ["moved", "changed"])
def test_without_its_base_an_export_stops_and_says_how_to_go_on(base, train, command, tmp_path, mishap):
    checkpoint = train(model__name=base, train__steps=1) / "checkpoints/step-1"
    shutil.move(base, "elsewhere")
    if mishap == "changed":
        changed = shutil.copytree(tmp_path / "elsewhere", base) / "model.safetensors"
        tiny.edit_tensors(changed, lambda tensors: tensors["model.layers.3.count"].add_(1))
    assert "--set model.name=BASE" in command("export", checkpoint, "--output=text", status=2).err
    assert not (tmp_path / "text").exists()
    command("export", checkpoint, "--output=text", "--text-only")
    assert not tiny.tensors_in(tmp_path / "text").keys() & DRAFT.keys()
    assert config_of(tmp_path / "text")["num_nextn_predict_layers"] == 0
    command("export", checkpoint, "--output=whole", "--set=model.name=elsewhere")
    assert_carries(tmp_path / "whole", DRAFT)


def test_a_run_whose_base_moves_keeps_its_steps_and_then_its_tower(own_checkpoint, data, command, tmp_path):
    base = own_checkpoint("gemma4")
    tower = {key: value for key, value in tiny.tensors_in(base).items() if "vis" in key}
    settings = {"model.name": base, "data.train": data, "output.dir": "run", "train.steps": 1, "train.compile": False}
    with pytest.raises(moezoo.MoezooError, match="needs its base's vision tower"):
        moezoo.finetune(moezoo.Recipe.load("full", overrides=settings), on_step=lambda _: base.rename("moved") and None)
    assert not (tmp_path / "run/final").exists()
    command("export", "run/checkpoints/step-1", "--output=whole", "--set=model.name=moved")
    assert_carries(tmp_path / "whole", tower)


def test_a_model_loads_without_the_shard_of_its_draft_layer(base, checkpoint):
    quantized.split(base, DRAFT.__contains__)
    (base / "model-00002-of-00002.safetensors").unlink()
    digests = (moezoo.from_pretrained(each).metadata.digest for each in (base, checkpoint("deepseek_v3")))
    assert len(set(digests)) == 1
