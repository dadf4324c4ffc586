"""Turns a tiny checkpoint into a quantized one, and gives the float32 values that it then stands for."""

import json
import re
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests import tiny

_PROJECTION = re.compile(r"_proj|(ffn|attn)\..*\bw([123]|q_[ab]|kv|o_[ab])\.")  # DeepSeek-V4 has the short names
LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def block_fp8(weight, block, scale_dtype=torch.float32):
    (rows, columns), (height, width) = weight.shape[-2:], block
    padded = F.pad(weight.float(), (0, -columns % width, 0, -rows % height))
    largest = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).abs().amax(dim=(-3, -1))
    scales = (largest / 440).to(scale_dtype)
    each = scales.float().repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {"": codes, "_scale_inv": scales}, codes.float() * each


def mxfp4(weight):
    """Draws the codes and the scales for a stack of [experts, inputs, outputs]."""
    (experts, inputs, outputs), generator = weight.shape, torch.Generator().manual_seed(int(weight.abs().sum() * 100))
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator)
    scales = torch.randint(121, 125, blocks.shape[:-1], generator=generator)
    values = LEVELS[torch.stack([blocks % 16, blocks // 16], dim=-1).flatten(-2)] * 2.0 ** (scales[..., None] - 127)
    return {"_blocks": blocks.byte(), "_scales": scales.byte()}, values.flatten(-2).mT.contiguous()


def words(codes, order=range(8)):
    """Packs each 8 codes of a row into an int32."""
    eights = F.pad(codes, (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(dim=-1).int().contiguous()


class Draw:
    """Draws codes and scales for a matrix, in each scheme. A method returns the parts and the values."""

    def __init__(self, weight):
        self.weight, (self.outputs, self.inputs) = weight, weight.shape
        self.generator = torch.Generator().manual_seed(int(weight.abs().sum() * 100))
        self.codes = self.integers(0, 16, self.inputs)

    def integers(self, low, high, columns):
        return torch.randint(low, high, (self.outputs, columns), generator=self.generator)

    def int4(self, group, dtype, *, zeros=None, shuffled=False):
        scales = (self.integers(200, 500, self.inputs // group) / 1e4).to(dtype)
        zeros = self.integers(*zeros or (8, 9), self.inputs // group)
        order = torch.randperm(self.inputs, generator=self.generator) if shuffled else torch.arange(self.inputs)
        return (
            scales,
            zeros,
            order // group,
            (self.codes - zeros[:, order // group]) * scales.float()[:, order // group],
        )

    def compressed(self, group, dtype, is_symmetric):
        scales, zeros, _, values = self.int4(group or self.inputs, dtype, zeros=None if is_symmetric else (5, 11))
        parts = {"_packed": words(self.codes), "_scale": scales, "_shape": torch.tensor(values.shape).int()}
        return parts | ({} if is_symmetric else {"_zero_point": words(zeros.T).T}), values

    def gptq(self, offset, shuffled):
        scales, zeros, groups, values = self.int4(16, torch.float16, zeros=(5, 11), shuffled=shuffled)
        parts = {".qweight": words(self.codes).T, ".qzeros": words(zeros.T - offset), ".scales": scales.T}
        return parts | {".g_idx": groups.int(), ".bias": torch.zeros(self.outputs).half()}, values

    def awq(self):
        (scales, zeros, _, values), order = self.int4(32, torch.float16, zeros=(5, 11)), [0, 2, 4, 6, 1, 3, 5, 7]
        return {".qweight": words(self.codes.T, order), ".qzeros": words(zeros.T, order), ".scales": scales.T}, values

    def fp4(self, scales):
        return words(self.codes).view(torch.uint8), LEVELS[self.codes] * scales.repeat_interleave(
            self.inputs // scales.shape[1], 1
        )

    def nvfp4(self, is_modelopt):
        scales, own = (
            self.integers(100, 400, self.inputs // 16).to(torch.float8_e4m3fn),
            self.integers(3000, 4000, 1)[0].float(),
        )
        if is_modelopt:
            pairs, values = self.fp4(scales.float() * (1 / own))
            return {"": pairs, "_scale": scales, "_scale_2": 1 / own[0], ".input_scale": own[0]}, values
        pairs, values = self.fp4(scales.float() / own)
        return {"_packed": pairs, "_scale": scales, "_global_scale": own, ".input_global_scale": own + 1}, values

    def deepseek_v4(self, key):
        if ".experts." not in key:
            scales = torch.full((-(-self.outputs // 32), self.inputs // 32), 2.0**-8).to(torch.float8_e8m0fnu)
            codes = (self.weight * 2**8).to(torch.float8_e4m3fn)
            return {"": codes, ".scale": scales}, codes.float() / 2**8
        exponents = self.integers(122, 125, self.inputs // 32)
        pairs, values = self.fp4(2.0 ** (exponents - 127))
        return {"": pairs.view(torch.int8), ".scale": exponents.byte().view(torch.float8_e8m0fnu)}, values


def compressed(form, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


SIZES = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "head_dim": 8}
# How each draws a matrix, and its quantization_config.
SCHEMES = {
    "int4": (
        lambda draw, _: draw.compressed(32, torch.bfloat16, True),
        compressed("pack-quantized", type="int", strategy="group", group_size=32, symmetric=True),
    ),
    "int4-rows": (
        lambda draw, _: draw.compressed(None, torch.float32, False),
        compressed("pack-quantized", type="int", strategy="channel", symmetric=False),
    ),
    "gptq": (
        lambda draw, _: draw.gptq(1, True),
        {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True},
    ),
    "gptq-v2": (
        lambda draw, _: draw.gptq(0, False),
        {"quant_method": "gptq", "bits": 4, "group_size": 16, "checkpoint_format": "gptq_v2"},
    ),
    "awq": (lambda draw, _: draw.awq(), {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}),
    "nvfp4": (lambda draw, _: draw.nvfp4(False), compressed("nvfp4-pack-quantized", type="float", group_size=16)),
    "modelopt": (lambda draw, _: draw.nvfp4(True), {"quant_algo": "NVFP4"}),
    "deepseek-v4": (Draw.deepseek_v4, {"quant_method": "fp8", "weight_block_size": [32, 32], "expert_dtype": "fp4"}),
}


def write(source, folder, scheme=None, *, block=(16, 32), scale_dtype=torch.float32, spared=(), scales_apart=False):
    """Returns a quantized copy of `source`, and a twin with the same values unquantized.

    Without a `scheme`, it is MXFP4 for gpt-oss and block FP8 for others.
    """
    packed, twin = (shutil.copytree(source, folder / name) for name in ("packed", "twin"))
    is_mxfp4 = json.loads((source / "config.json").read_text())["model_type"] == "gpt_oss"
    tensors, values = tiny.tensors_in(source), tiny.tensors_in(source)
    for key in [key for key in tensors if _PROJECTION.search(key) and "bias" not in key and tensors[key].ndim > 1]:
        if any(name in key for name in spared) or (is_mxfp4 and "experts" not in key):
            continue
        weight = tensors.pop(key)
        if scheme:
            parts, values[key] = SCHEMES[scheme][0](Draw(weight), key)
        else:
            parts, values[key] = mxfp4(weight) if is_mxfp4 else block_fp8(weight, block, scale_dtype)
        for suffix, part in parts.items():
            tensors[key.removesuffix(".weight" * suffix.startswith(".")) + suffix] = part.contiguous()
    save_file(values, twin / "model.safetensors", metadata={"format": "pt"})
    save_file(tensors, packed / "model.safetensors", metadata={"format": "pt"})
    config = {"quant_method": "mxfp4"} if is_mxfp4 else {"quant_method": "fp8", "weight_block_size": block}
    config = (SCHEMES[scheme][1] if scheme else config) | {"modules_to_not_convert": spared}
    if scheme == "modelopt":
        (packed / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    else:
        tiny.edit_json(packed / "config.json", quantization_config=config)
    if scales_apart:
        split(packed, lambda key: key.endswith(("_scale_inv", "scales", "scale")))
    return packed, twin


def split(folder, is_second):
    """Divides a checkpoint of one file between two shards."""
    tensors = {key: tensor.clone() for key, tensor in tiny.tensors_in(folder).items()}
    places = {key: f"model-0000{1 + is_second(key)}-of-00002.safetensors" for key in tensors}
    for file in set(places.values()):
        save_file({key: tensors[key] for key in tensors if places[key] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
