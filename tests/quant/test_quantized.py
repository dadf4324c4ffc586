"""A quantized checkpoint = its values unquantized, whether it is widened or kept packed."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

import moezoo
from moezoo.hf.source import Source
from moezoo.load.meta_model import MetaModel, fetch_weights
from moezoo.plan.search import Plan
from moezoo.quant import FORMATS, SCHEMES
from moezoo.quant.block_fp8 import Fp8Blocks
from moezoo.quant.int4 import Int4
from moezoo.quant.mxfp4 import GptOssMxfp4
from tests import quantized, tiny

IDS = tiny.token_ids()
SAMPLES = Path(__file__).with_name("samples.safetensors")  # from write_samples.py
STACKED = {"save": {"save_original_format": False}}
# The family, how it is built, and how it is quantized. The blocks divide few of the sizes.
CASES = {
    "fp8": ("deepseek_v3", {}, {"spared": ["o_proj"]}),
    "fp8-stacked": ("qwen3_moe", STACKED, {"block": [12, 24], "scale_dtype": torch.bfloat16, "scales_apart": True}),
    "mxfp4": ("gpt_oss", {"hidden_size": 64, "intermediate_size": 96}, {"scales_apart": True}),
}
CASES |= {
    name: ("qwen3_moe", quantized.SIZES, {"scheme": name, "spared": ["o_proj"], "scales_apart": number % 2})
    for number, name in enumerate(quantized.SCHEMES)
}
QUICK = {"train__steps": 2, "optimizer__lr": 0.01, "optimizer__eps": 1e-3, "optimizer__schedule": "constant"}


@pytest.fixture
def pair(checkpoint, tmp_path):
    def write(case="fp8", **settings):
        family, built, how = CASES[case]
        return quantized.write(checkpoint(family, **built, **settings), tmp_path, **how)

    return write


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def widened(scheme, *parts):
    shape = scheme.shape(parts[0].shape)
    packed = scheme.read(lambda part, rows=...: parts[part][rows], shape, slice(0, shape[0]))
    return scheme.format.dequantize(packed, shape[-1], torch.float32)


def test_known_bytes():
    codes = torch.tensor([[0x38, 0xC0, 0x3C, 0x7E], [0x01, 0x30, 0xB8, 0x00]], dtype=torch.uint8)
    values = widened(Fp8Blocks(2, 2), codes, torch.tensor([[0.5, 0.25]]))
    assert values.tolist() == [[0.5, -1, 0.375, 112], [2**-10, 0.25, -0.25, 0]]
    codes = torch.tensor([[[[0x72, 0x9D] * 8]]], dtype=torch.uint8)
    values = widened(GptOssMxfp4(), codes, torch.tensor([[[125]]], dtype=torch.uint8))
    assert values.flatten().tolist() == [0.25, 1.5, -0.75, -0.125] * 8


def test_every_code_and_scale():
    codes = torch.arange(256, dtype=torch.uint8)[:, None].view(torch.float8_e4m3fn)
    values = widened(Fp8Blocks(128, 128), codes, torch.full((2, 1), 0.3))
    torch.testing.assert_close(values, codes.float() * 0.3, rtol=0, atol=0, equal_nan=True)
    blocks, scales = torch.arange(256).view(1, 1, 16, 16).repeat(1, 250, 1, 1), torch.arange(250).view(1, -1, 1)
    theirs = transformers.integrations.mxfp4.convert_moe_packed_tensors
    blocks, scales = blocks.byte(), scales.repeat(1, 1, 16).byte()
    assert_equal(widened(GptOssMxfp4(), blocks, scales).mT, theirs(blocks, scales, dtype=torch.float32))


@pytest.mark.parametrize("case", CASES)
def test_widened_and_packed_equal_the_unquantized_values(pair, case):
    packed, twin = pair(case)
    for options in ({}, {"dtype": "bfloat16"}, {"quantize": "nf4"}):
        assert_equal(*(moezoo.from_pretrained(each, **options).state_dict() for each in (packed, twin)))
    stored, plain = moezoo.from_pretrained(packed, quantize="stored"), moezoo.from_pretrained(twin)
    held = {slot.name: slot for slot in stored.quantizable() if slot.is_packed}
    assert held.keys() == {slot.name for slot in plain.quantizable() if slot.name in stored.metadata.packed}
    assert held.keys() == moezoo.from_pretrained(packed, device="meta").metadata.packed.keys() != set()
    for name, slot in held.items():
        assert slot.tensor.dtype == torch.uint8
        assert_equal(slot.storage.dequantize(slot.tensor, slot.shape[-1], torch.float32), plain.get_parameter(name))
    tiny.assert_close(stored(IDS).logits, tiny.peer(twin)(IDS).logits)
    assert_equal(*(moezoo.generate(model, IDS[:1], max_new_tokens=4) for model in (stored, plain)))


def test_transformers_reads_the_same_block_fp8_weights(checkpoint, tmp_path):
    """Where the blocks divide every size, as it guesses theirs from the shapes."""
    packed, _ = quantized.write(checkpoint("qwen3_moe"), tmp_path, block=[4, 8])
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True), "dtype": torch.float32}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(packed, experts_implementation="eager", **options)
    tiny.assert_close(moezoo.from_pretrained(packed)(IDS).logits, theirs(IDS).logits)


def test_the_files_decide_what_stays_packed(pair):
    packed, twin = pair()
    tiny.edit_json(packed / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 32]})
    model = moezoo.from_pretrained(packed, quantize="stored")
    assert_equal(
        model.layers[0].self_attn.o_proj.weight, moezoo.from_pretrained(twin).layers[0].self_attn.o_proj.weight
    )


@pytest.mark.parametrize(
    ("name", "error"),
    [("mxfp4", 0.13), ("block-fp8-128", 0.03), ("nvfp4", 0.1), (Int4(32, torch.float16, True, True).name, 0.1)],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_packed_product_keeps_no_unpacked_weight(name, error, compiled):
    torch.manual_seed(0)
    storage, weight, x, saved = FORMATS[name], torch.randn(24, 160), torch.randn(3, 160, requires_grad=True), []
    storage.quantize_into(held := torch.empty_like(storage.empty(weight.shape, weight.dtype), device="cpu"), weight)
    rounded = storage.dequantize(held, 160, x.dtype)
    assert (rounded - weight).norm() < error * weight.norm()
    run = torch.compile(lambda x: storage.linear(x, held), fullgraph=True, backend="aot_eager_decomp_partition")
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept):
        y = run(x) if compiled else storage.linear(x, held)
    assert all(kept.numel() < weight.numel() / 16 for kept in saved if kept.is_floating_point())
    tiny.assert_close((y, *torch.autograd.grad(y.sum(), x)), (x @ rounded.T, rounded.sum(dim=0).expand(3, -1)))


@pytest.mark.parametrize(
    ("recipe", "case"), [("lora", "fp8"), ("esft", "mxfp4"), ("esft", "gptq"), ("lora", "modelopt")]
)
def test_a_resumed_packed_run_equals_an_unquantized_one(pair, train, command, tmp_path, recipe, case):
    packed, twin = pair(case)
    settings = QUICK | {"model__name": packed, "model__quantize": "stored", "output__dir": "run"}
    train(recipe, **settings | {"train__steps": 1})
    run, expected = train(recipe, resume=True, **settings), train(recipe, model__name=twin, **QUICK)
    tiny.assert_close(tiny.outcome(run), tiny.outcome(expected))
    for source, output in ((run / "checkpoints/step-2", "out"), (expected, "expected")):
        command("export", source, "--merge", "--output", output)
    tiny.assert_close(tiny.tensors_in(tmp_path / "out"), tiny.tensors_in(tmp_path / "expected"))
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert not (tmp_path / "out/hf_quant_config.json").exists()


def test_a_bfloat16_checkpoint_is_widened_straight_to_the_dtype_asked_for(pair, train, command, tmp_path):
    packed, twin = pair(dtype=torch.bfloat16)
    for dtype in ("bfloat16", "float32"):
        command("export", packed, "--output", dtype, *["--dtype=float32"] * (dtype == "float32"))
        expected = {key: value for key, value in tiny.tensors_in(twin).items() if "_proj" in key}
        actual = {key: tiny.tensors_in(tmp_path / dtype)[key] for key in expected}
        assert_equal(actual, {key: value.to(getattr(torch, dtype)) for key, value in expected.items()})
    runs = (train("lora", model__name=packed, model__quantize=each, **QUICK) for each in ("none", "stored"))
    tiny.assert_close(*map(tiny.outcome, runs))


def test_a_changed_scale_is_another_base(pair, train, command):
    packed, _ = pair()
    run, key = train("lora", model__name=packed, train__steps=1), "model.layers.0.mlp.up_proj.weight_scale_inv"
    tiny.edit_tensors(packed / "model.safetensors", lambda tensors: tensors[key].mul_(2))
    assert "base has changed" in " ".join(command("export", run, "--merge", "--output=out", status=2).err.split())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, key: tensors.pop(f"{key}_scale_inv"), "up_proj.weight is stored as F8_E4M3"),
        (lambda tensors, key: tensors.pop(key), "is missing .*up_proj.weight"),
        (lambda tensors, key: tensors.update({f"{key}_scale_inv": torch.ones(2, 2)}), r"\(F32 \[2, 2\]\) do not fit"),
        (lambda tensors, key: tensors.update({key: tensors[key].float()}), r"\(F32 \[40, 48\]\) and .* do not fit"),
    ],
)
def test_codes_and_scales_that_do_not_fit_are_refused(pair, change, message):
    packed, _ = pair()
    tiny.edit_tensors(
        packed / "model.safetensors", lambda tensors: change(tensors, "model.layers.0.mlp.up_proj.weight")
    )
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.from_pretrained(packed)


@pytest.mark.parametrize("case", quantized.SCHEMES)
def test_any_rows_stream_from_the_files(pair, case):
    packed, twin = pair(case)
    files = fetch_weights(MetaModel(Source(packed), torch.device("cpu"))).files
    for model in (moezoo.from_pretrained(packed, quantize="stored"), moezoo.from_pretrained(twin)):
        for name, rows in (("self_attn.q_proj.weight", slice(3, 21)), ("mlp.experts.gate_up", slice(1, 3))):
            slot = model.slots()[f"layers.1.{name}"]
            files.copy_rows(slot.name, rows, slot.storage, target := torch.empty_like(slot.tensor[rows]))
            assert_equal(target, slot.tensor[rows])


def test_each_librarys_own_tensors_are_read_and_written_back():
    samples = load_file(SAMPLES)
    for name, config in json.loads(safe_open(SAMPLES, "pt").metadata()["configs"]).items():
        for scheme in SCHEMES[config["quant_method"]].from_config(config):
            parts = [samples[key] for key in scheme.keys(f"{name}.weight")]
            if parts[1].dtype in scheme.parts((32, 64))[scheme.suffixes[1]].dtypes:
                break
        assert_equal(widened(scheme, *parts), samples[f"{name}.values"])
        packed = scheme.read(lambda part, rows=..., parts=parts: parts[part][rows], (32, 64), slice(0, 32))
        for written, part in zip(scheme.write(packed, 64), parts, strict=True):
            assert_equal(written.double().view(part.shape), part.double())


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "NVFP4A16", "MXFP4A16"])
def test_a_model_that_compressed_tensors_wrote_has_its_values(checkpoint, tmp_path, preset):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, expected = tiny.peer(checkpoint("llama", hidden_size=128, intermediate_size=256, num_hidden_layers=1)), {}
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.model.named_modules():
        if arguments := getattr(module, "quantization_scheme", None) and module.quantization_scheme.weights:
            if (own := getattr(module, "weight_global_scale", None)) is not None:
                own.data = generate_gparam(*module.weight.data.aminmax())
            extremes = module.weight.data.unflatten(1, (-1, arguments.group_size)).aminmax(dim=-1)
            scales, zeros = calculate_qparams(*extremes, arguments, global_scale=own)
            module.weight_scale.data, module.weight_zero_point.data = scales, zeros
            rounded = quantization.fake_quantize(module.weight.data, scales, zeros, arguments, global_scale=own)
            expected[f"{name}.weight"] = rounded.detach()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    actual = moezoo.from_pretrained(tmp_path).state_dict()
    assert len(expected) == len(moezoo.from_pretrained(tmp_path, device="meta").metadata.packed) == 7
    tiny.assert_close({name: actual[name] for name in expected}, expected, 1e-6)


INT4, GPTQ, AWQ = (quantized.SCHEMES[name][1] for name in ("int4", "gptq", "awq"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "names bitsandbytes"),
        (GPTQ | {"bits": 8}, "bits = 8"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 3}}}, "bits = 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"group_size": 48}, "group_size = 48"),
        (AWQ | {"version": "gemv"}, "'gemv'"),
        (INT4 | {"format": "marlin-24"}, "'marlin-24'"),
        (INT4 | {"format": "float-quantized"}, "'float-quantized'"),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (INT4 | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (INT4 | {"ignore": ["re:("]}, "is not valid"),
        (INT4 | {"config_groups": [1]}, "is not valid"),
        (quantized.compressed("pack-quantized", num_bits=8), "num_bits = 8"),
        (quantized.compressed("pack-quantized", actorder="group"), "actorder = 'group'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ'"),
        (quantized.SCHEMES["deepseek-v4"][1] | {"expert_dtype": "int4"}, "expert_dtype = 'int4'"),
    ],
)
def test_a_variant_that_is_not_read_is_refused_from_its_config(checkpoint, tmp_path, config, message):
    shutil.copy(checkpoint() / "config.json", tmp_path)
    tiny.edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("g_idx", lambda groups: groups.flip(0), "g_idx that does not fit desc_act"),
        ("bias", lambda bias: bias + 1, r"has the extra \S*q_proj.bias"),
        ("qzeros", lambda zeros: zeros[:1].clone(), "do not fit"),
    ],
)
def test_gptq_tensors_that_belie_their_config_are_refused(checkpoint, tmp_path, suffix, change, message):
    packed, _ = quantized.write(checkpoint("qwen3_moe", **quantized.SIZES), tmp_path, "gptq-v2")
    key = f"model.layers.0.self_attn.q_proj.{suffix}"
    tiny.edit_tensors(packed / "model.safetensors", lambda tensors: tensors.update({key: change(tensors[key])}))
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.from_pretrained(packed)


def test_an_unquantized_checkpoint_has_nothing_to_keep_packed(checkpoint, pair):
    packed, twin = pair()
    tiny.edit_json(twin / "config.json", **json.loads((packed / "config.json").read_text()))
    for source, device in ((checkpoint(), "meta"), (twin, "cpu")):
        with pytest.raises(moezoo.MoezooError, match=r'"stored" keeps .* has none'):
            moezoo.from_pretrained(source, quantize="stored", device=device)


def test_a_run_that_fits_only_packed_says_so_and_may_resume_widened(pair, train, command, monkeypatch, capsys):
    packed, twin = pair("mxfp4")
    settings = QUICK | {"model__name": packed, "output__dir": "run"}
    with monkeypatch.context() as patched:
        patched.setattr(Plan, "fits", property(lambda plan: plan.settings.quantize == "stored"))
        run = train("lora", **settings | {"train__steps": 1})
        assert "MXFP4" in "".join(capsys.readouterr())
        assert moezoo.Recipe.load(run / "recipe.toml").model.quantize == "stored"
        command("eval", run, "--data=train.jsonl")
    resumed = train("lora", resume=True, **settings)
    tiny.assert_close(tiny.outcome(resumed), tiny.outcome(train("lora", model__name=twin, **QUICK)))
