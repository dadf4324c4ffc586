"""A packed export = the tuned model as nearly as its format allows, and its base wherever that was not tuned."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import moezoo
from moezoo.quant.int4 import CompressedInt4
from moezoo.quant.rounding import requantize
from tests import quantized, tiny

KINDS = {"fp8": 0.03, "mxfp4": 0.13, "nvfp4": 0.1, "int4": 0.1}  # with a bound on each one's relative error
OUT = Path("out")


@pytest.fixture
def moe(checkpoint):
    return checkpoint("qwen3_moe", **quantized.SIZES)


def experts(source, is_adapter=False):
    model = moezoo.from_pretrained(source, dtype="float32")
    if is_adapter:
        moezoo.merge_lora(model)
    return torch.cat([stack.data.flatten() for moe in model.moes.values() for stack in moe.experts.stacks.values()])


def adapter_for(base, size=0.2, targets=("experts", "q_proj")):
    """By default it moves the weights by under 1% of their size, which is a small part of a step."""
    model = moezoo.from_pretrained(base)
    moezoo.add_lora(model, rank=4, alpha=8, targets=targets)
    for parameter in tiny.randomize_lora(model).parameters():
        parameter.data *= size if parameter.requires_grad else 1
    moezoo.save_adapter(model, "adapter")
    return "adapter"


def share_kept(base, tuned, exported):
    return float((exported - base) @ (tuned - base) / (tuned - base).square().sum())


def bits(folder):
    tensors = tiny.tensors_in(folder).items()
    return {key: (each.dtype, each.shape, each.flatten().view(torch.uint8).numpy().tobytes()) for key, each in tensors}


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


@pytest.mark.parametrize("scheme", [*quantized.SCHEMES, "fp8", "fp8-stacked", "gpt-oss"])
def test_a_merge_as_stored_keeps_a_small_update_and_all_other_bits(checkpoint, moe, command, tmp_path, scheme):
    if scheme == "gpt-oss":
        moe = checkpoint("gpt_oss", hidden_size=64, intermediate_size=96)
    elif scheme == "fp8-stacked":
        moe = checkpoint("qwen3_moe", save={"save_original_format": False})
    base, _ = quantized.write(moe, tmp_path, scheme if scheme in quantized.SCHEMES else None)
    command("export", adapter := adapter_for(base), "--merge", "--quantize=stored", "--output", OUT)
    before, after = bits(base), bits(OUT)
    assert {key: each[:2] for key, each in after.items()} == {key: each[:2] for key, each in before.items()}
    for key in before:
        assert after[key] == before[key] or "experts" in key or "q_proj" in key
    assert quantization_of(OUT) == quantization_of(base)
    assert (OUT / "hf_quant_config.json").exists() == (scheme == "modelopt")
    assert share_kept(experts(base), experts(adapter, True), experts(OUT)) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("family", "scheme", "spared"),
    [
        ("deepseek_v4", "deepseek-v4", ["compressor", "weights_proj"]),
        ("kimi_k25", "int4", ["self_attn", "shared_experts", "layers.0", "vision_tower", "mm_projector"]),
    ],
)
def test_a_family_that_is_published_packed_stays_so(checkpoint, command, tmp_path, family, scheme, spared):
    sizes = {"q_lora_rank": 32, "o_lora_rank": 16, "intermediate_size": 32} if family == "deepseek_v4" else {}
    source = checkpoint(family, hidden_size=64, moe_intermediate_size=32, **sizes)
    base, twin = quantized.write(source, tmp_path, scheme, spared=spared)
    config = json.loads((base / "config.json").read_text())
    if "text_config" in config:
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
    else:
        config["expert_dtype"] = config["quantization_config"].pop("expert_dtype")
    (base / "config.json").write_text(json.dumps(config))
    model, ids = moezoo.from_pretrained(base, quantize="stored"), tiny.token_ids()
    held = {slot.name: slot.storage.name for slot in model.quantizable() if slot.is_packed}
    assert held == moezoo.from_pretrained(base, device="meta").metadata.packed
    tiny.assert_close(model(ids).logits, moezoo.from_pretrained(twin)(ids).logits)
    command("export", base, "--quantize=stored", "--output", OUT)
    assert bits(OUT) == bits(base)
    assert moezoo.from_pretrained(OUT).metadata.packed == model.metadata.packed
    command("export", base, "--output=wide")
    assert not re.search("quantization_config|expert_dtype", Path("wide/config.json").read_text())


@pytest.mark.parametrize("scheme", ["gptq", "awq", "modelopt", "deepseek-v4"])
def test_a_large_update_gets_new_scales(moe, command, tmp_path, scheme):
    base, _ = quantized.write(moe, tmp_path, scheme)
    command("export", adapter := adapter_for(base, size=1.6), "--merge", "--quantize=stored", "--output", OUT)
    tuned = experts(adapter, True)
    assert (experts(base) - tuned).norm() > 0.35 * tuned.norm()
    assert (experts(OUT) - tuned).norm() < 0.13 * tuned.norm()


def test_an_update_past_the_range_of_nvfp4s_scales_is_refused(moe, command, tmp_path):
    adapter = adapter_for(quantized.write(moe, tmp_path, "nvfp4")[0], size=10)
    assert "grown far past" in command("export", adapter, "--merge", "--quantize=stored", "--output", OUT, status=2).err
    assert not OUT.exists()


def test_keeping_an_update_adds_less_noise_than_stochastic_rounding():
    torch.manual_seed(0)
    scheme, update = (
        CompressedInt4.sized_for([(256, 512)], torch.float32),
        torch.randn(256, 4) @ torch.randn(4, 512) / 300,
    )
    packed = scheme.format.quantize(torch.randn(256, 512))
    base, steps = scheme.format.dequantize(packed, 512, torch.float32), scheme.format.scales(packed, 512)
    moved = (
        scheme.format.dequantize(requantize(scheme, base + update, base, packed, float, 0), 512, torch.float32) - base
    )
    assert moved.square().sum() < 0.7 * (update.abs().view(256, -1, 32) * steps).sum()
    for dim in (0, 1):  # the rows and the columns with small updates get their share too
        kept, wanted = (moved * update).sum(dim), update.square().sum(dim)
        is_small = wanted < wanted.median()
        assert kept[is_small].sum() / wanted[is_small].sum() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama"])
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_reads_a_new_format_as_we_do(checkpoint, command, family, kind):
    base = checkpoint(family, **quantized.SIZES, dtype=torch.bfloat16)
    command("export", base, "--quantize", kind, "--output", OUT)
    ours, original = (moezoo.from_pretrained(each, dtype="float32") for each in (OUT, base))
    packed = ours.metadata.packed
    assert packed == moezoo.from_pretrained(OUT, device="meta").metadata.packed
    assert len(packed) == (4 if ours.moes else 14)
    for name, weight in original.state_dict().items():
        assert (ours.state_dict()[name] - weight).norm() <= KINDS[kind] * (name in packed) * weight.norm()
    if kind == "nvfp4":
        scales = {key: float(each) for key, each in tiny.tensors_in(OUT).items() if key.endswith("global_scale")}
        for one, other in (("gate_proj", "up_proj"), ("q_proj", "k_proj"), ("q_proj", "v_proj")):
            assert all(scales[key.replace(one, other)] == scale for key, scale in scales.items())
        if ours.moes:
            return  # transformers leaves out the global scales of any model's experts
    config = transformers.FineGrainedFP8Config if kind == "fp8" else transformers.CompressedTensorsConfig
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        OUT, quantization_config=config(dequantize=True), dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(report.values()), report
    theirs.set_experts_implementation("eager")
    ids, expected = tiny.token_ids(), ours(tiny.token_ids()).logits
    assert (theirs.float()(ids).logits - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_base_keeps_its_update_in_each_format(checkpoint, command, tmp_path, kind):
    """MXFP4's values are also FP8's and NVFP4's, so there too the nearest ones are the base's."""
    base, _ = quantized.write(checkpoint("gpt_oss", hidden_size=64, intermediate_size=96), tmp_path)
    said = command("export", adapter := adapter_for(base), "--merge", "--quantize", kind, "--output", OUT).err
    assert ("transformers cannot load" in said) == (kind != "mxfp4")
    command("export", base, "--quantize", kind, "--output", "untuned")
    before, update = experts("untuned"), experts(adapter, True) - experts(base)
    assert torch.equal(before, experts(base)) == (kind != "int4")
    assert share_kept(before, before + update, experts(OUT)) == pytest.approx(1, abs=0.2)


def test_gpt_oss_is_packed_again_as_it_was_published(checkpoint, command, tmp_path):
    base, twin = quantized.write(checkpoint("gpt_oss", hidden_size=64, intermediate_size=96), tmp_path)
    command("export", twin, "--quantize=mxfp4", "--output", OUT)
    assert bits(OUT).keys() == bits(base).keys()
    assert quantization_of(OUT)["quant_method"] == "mxfp4"
    assert torch.equal(experts(OUT), experts(base))


@pytest.mark.parametrize("recipe", ["lora", "esft", "full"])
def test_a_run_and_its_checkpoint_are_packed_as_their_base_is(checkpoint, train, command, tmp_path, recipe):
    base, _ = quantized.write(checkpoint("qwen3_moe", **quantized.SIZES, dtype=torch.bfloat16), tmp_path, "int4")
    run = train(recipe, model__name=base, train__steps=1, optimizer__lr=0.002)
    command("export", run / "checkpoints/step-1", "--merge", "--dtype=float32", "--output=wide")
    for source in (run, run / "checkpoints/step-1"):
        command("export", source, "--merge", "--quantize=stored", "--output", OUT, "--overwrite")
        assert share_kept(experts(base), experts("wide"), experts(OUT)) == pytest.approx(1, abs=0.15)
        unchanged = {key for key, each in bits(OUT).items() if each == bits(base)[key] and key.endswith("_packed")}
        assert recipe != "esft" or 8 < len(unchanged) < 32
    if recipe == "full":
        moved = shutil.move(run / "final", "moved")
        base = shutil.move(base, "moved-base")
        assert "would undo its tuning" in command("export", moved, "--quantize=int4", "--output=lost", status=2).err
        command("export", moved, "--quantize=int4", f"--set=model.name={base}", "--output=kept")
        assert share_kept(experts(base), experts("wide"), experts("kept")) == pytest.approx(1, abs=0.15)


def test_the_tuning_of_every_stage_is_kept(checkpoint, train, command, tmp_path):
    base, _ = quantized.write(checkpoint("qwen3_moe", **quantized.SIZES, dtype=torch.bfloat16), tmp_path, "int4")
    command("export", adapter_for(base, size=0.3), "--merge", "--output=first")
    run = train("lora", model__name="first", train__steps=1, optimizer__lr=0.002)
    command("export", run, "--merge", "--output=second")
    for source in ("first", "second", run, run / "checkpoints/step-1"):
        command("export", source, "--merge", "--quantize=stored", "--output", OUT, "--overwrite")
        assert share_kept(experts(base), experts("first"), experts(OUT)) == pytest.approx(1, abs=0.15)
        assert bits(OUT).keys() == bits(base).keys() and not (OUT / "packed_base.json").exists()


def test_a_draft_layer_stays_packed_or_is_named_as_spared(own_checkpoint, command, tmp_path):
    source, key = own_checkpoint("deepseek_v3"), "model.layers.3.eh_proj.weight"
    tiny.edit_tensors(source / "model.safetensors", lambda tensors: tensors.update({key: torch.rand(20, 40)}))
    base, _ = quantized.write(source, tmp_path)
    command("export", base, "--quantize=stored", "--output", OUT, "--shard-size=20KB")
    assert bits(OUT) == bits(base)
    command("export", base, "--quantize=nvfp4", "--output", OUT, "--overwrite")
    assert key.removesuffix(".weight") in quantization_of(OUT)["ignore"]
    assert tiny.tensors_in(OUT)[key].dtype == torch.float32


@pytest.mark.parametrize("family", tiny.MOE_FAMILIES)
def test_every_family_reads_its_packed_export(checkpoint, command, family):
    command("export", checkpoint(family), "--quantize=fp8", "--output", OUT)
    model, original = moezoo.from_pretrained(OUT, quantize="stored"), experts(checkpoint(family))
    assert model.metadata.packed == moezoo.from_pretrained(OUT, device="meta").metadata.packed
    assert 0 < (experts(OUT) - original).norm() < KINDS["fp8"] * original.norm()


def test_what_cannot_be_packed_is_refused(checkpoint, command):
    def refusal(source, *options):
        return " ".join(command("export", source, *options, "--output", OUT, status=2).err.split())

    assert "is not quantized" in refusal(checkpoint(), "--quantize=stored")
    assert "blocks of 32 inputs" in refusal(checkpoint(), "--quantize=mxfp4")
    assert "Add --merge" in refusal(adapter_for(checkpoint()), "--quantize=fp8")
    assert "is not the base" in refusal(checkpoint(), "--quantize=fp8", f"--set=model.name={checkpoint('llama')}")
