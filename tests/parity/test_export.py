"""Exported = loaded."""

import json

import pytest
import torch
import transformers

import moezoo
from moezoo.hf import write
from tests import tiny


def assert_same_bits(folder, expected):
    torch.testing.assert_close(tiny.tensors_in(folder), expected, rtol=0, atol=0)  # keys and dtypes too


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_published_layout_comes_back_with_the_same_keys_and_bits(checkpoint, tmp_path, monkeypatch, family, dtype):
    source = checkpoint(family, dtype=dtype, save={"max_shard_size": "40KB"})
    monkeypatch.setattr(write, "SHARD_BYTES", 50_000)
    model = moezoo.from_pretrained(source)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    moezoo.save_pretrained(model.float(), "out")
    assert_same_bits(tmp_path / "out", tiny.tensors_in(source))
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {file.name for file in tmp_path.glob("out/*.safetensors")}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tiny.tensors_in(source).values())
    tiny.assert_close(tiny.peer("out")(tiny.token_ids()).logits, model(tiny.token_ids()).logits)
    for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (tmp_path / "out" / file).read_bytes() == (source / file).read_bytes()


@pytest.mark.parametrize("family", tiny.MOE_FAMILIES)
def test_the_other_layout_is_read_and_the_published_one_written(checkpoint, tmp_path, family):
    is_stacked = family not in (
        "qwen3_5_moe",
        "qwen4_exp",
    )  # which are published stacked, and saved one expert at a time
    saved = checkpoint(family, save={"save_original_format": not is_stacked})
    assert any(key.endswith("experts.down_proj") for key in tiny.tensors_in(saved)) == is_stacked
    moezoo.save_pretrained(moezoo.from_pretrained(saved), "out")
    assert_same_bits(tmp_path / "out", tiny.tensors_in(checkpoint(family)))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float32], ids=str)
def test_float32_router_in_a_bfloat16_checkpoint_stays_whole(own_checkpoint, tmp_path, dtype):
    source, router = own_checkpoint("deepseek_v2", dtype=torch.bfloat16), "model.layers.1.mlp.gate.weight"
    tiny.edit_tensors(source / "model.safetensors", lambda tensors: tensors.update({router: torch.randn(6, 48)}))
    model = moezoo.from_pretrained(source, dtype=dtype)
    assert model(tiny.token_ids()).logits.dtype == (dtype or torch.bfloat16)
    moezoo.save_pretrained(model, "out")
    assert_same_bits(tmp_path / "out", tiny.tensors_in(source))


def test_config_is_written_with_version_4_keys_and_no_auto_map(own_checkpoint, tmp_path):
    source = own_checkpoint("llama", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0})
    tiny.edit_json(source / "config.json", auto_map={"AutoConfig": "custom.Config"})
    (source / "custom.py").write_text("raise SystemExit('a checkpoint must not be run')")
    moezoo.save_pretrained(moezoo.from_pretrained(source), "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["rope_theta"], config["torch_dtype"]) == (50.0, "float32")
    assert config["rope_scaling"] == {"rope_type": "linear", "type": "linear", "factor": 2.0}
    assert not {"auto_map", "rope_parameters"} & config.keys()
    tiny.assert_close(tiny.peer("out")(tiny.token_ids()).logits, tiny.peer(source)(tiny.token_ids()).logits)


@pytest.mark.parametrize(("recipe", "template"), [("full", "auto"), ("lora", "auto"), ("lora", "turns.jinja")])
def test_result_keeps_dtype_and_template_and_stops_in_transformers(command, checkpoint, tmp_path, recipe, template):
    (tmp_path / "turns.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{{ '<|end|>' if loop.index > 1 else '=' }}{% endfor %}"
    )
    data = tiny.write_lines(tmp_path / "chat.jsonl", [{"prompt": "2+2", "completion": "four"}])
    settings = [f"data.template={template}", "optimizer.lr=0.01", "train.steps=40", "train.compile=false"]
    base = checkpoint("llama", dtype=torch.bfloat16)
    command("train", recipe, "--model", base, "--data", data, "--output", "run", *(f"--set={s}" for s in settings))
    command("export", "run", "--merge", "--output", "out")

    assert {tensor.dtype for tensor in tiny.tensors_in(tmp_path / "out").values()} == {torch.bfloat16}
    tokenizer, model = transformers.AutoTokenizer.from_pretrained("out"), tiny.peer("out")
    assert model.generation_config.eos_token_id == [tiny.EOS, tiny.END]
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "2+2"}], add_generation_prompt=True, return_tensors="pt"
    )
    text = tokenizer.decode(model.generate(**prompt, max_new_tokens=20, do_sample=False)[0])
    assert text == ("<|start|>user\n2+2<|end|>\n<|start|>assistant\n" if template == "auto" else "2+2=") + "four<|end|>"
    assert command("generate", "run", "--prompt", "2+2").out == "four\n"


def test_kimi_k25_is_read_as_transformers_saves_it_and_written_as_published(checkpoint, tmp_path):
    for original in (True, False):
        saved = checkpoint("kimi_k25", save={"save_original_format": original})
        moezoo.save_pretrained(model := moezoo.from_pretrained(saved), "out", overwrite=True)
        assert "language_model.model.layers.1.mlp.experts.0.up_proj.weight" in tiny.tensors_in(tmp_path / "out")
        tiny.assert_close(tiny.peer("out")(tiny.token_ids()).logits, model(tiny.token_ids()).logits)


@pytest.mark.parametrize(("family", "original"), [("deepseek_v4", True), ("qwen4_exp", False)])
def test_a_third_layout_that_transformers_saves_is_read(checkpoint, tmp_path, family, original):
    saved = checkpoint(family, save={"save_original_format": original})
    assert tiny.tensors_in(saved).keys() != tiny.tensors_in(checkpoint(family)).keys()
    moezoo.save_pretrained(moezoo.from_pretrained(saved), "out")
    assert_same_bits(tmp_path / "out", tiny.tensors_in(checkpoint(family)))
