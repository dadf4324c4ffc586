"""Turns a tiny checkpoint into a quantized one, and gives the float32 values that it then stands for."""

import json
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests import tiny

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


def write(source, folder, *, block=(16, 32), scale_dtype=torch.float32, spared=(), scales_apart=False):
    """Returns a quantized copy of `source`, MXFP4 if it is gpt-oss, and a twin with the same values unquantized."""
    packed, twin = (shutil.copytree(source, folder / name) for name in ("packed", "twin"))
    is_mxfp4 = json.loads((source / "config.json").read_text())["model_type"] == "gpt_oss"
    tensors, values = tiny.tensors_in(source), tiny.tensors_in(source)
    for key in [key for key in tensors if "_proj" in key and "bias" not in key and tensors[key].ndim > 1]:
        if any(name in key for name in spared) or (is_mxfp4 and "experts" not in key):
            continue
        parts, values[key] = mxfp4(tensors.pop(key)) if is_mxfp4 else block_fp8(tensors.pop(key), block, scale_dtype)
        tensors |= {key + suffix: part for suffix, part in parts.items()}
    save_file(values, twin / "model.safetensors", metadata={"format": "pt"})
    save_file(tensors, packed / "model.safetensors", metadata={"format": "pt"})
    config = {"quant_method": "mxfp4"} if is_mxfp4 else {"quant_method": "fp8", "weight_block_size": block}
    tiny.edit_json(packed / "config.json", quantization_config=config | {"modules_to_not_convert": spared})
    if scales_apart:
        split(packed, lambda key: key.endswith(("_scale_inv", "_scales")))
    return packed, twin


def split(folder, is_second):
    """Divides a checkpoint of one file between two shards."""
    tensors = {key: tensor.clone() for key, tensor in tiny.tensors_in(folder).items()}
    places = {key: f"model-0000{1 + is_second(key)}-of-00002.safetensors" for key in tensors}
    for file in set(places.values()):
        save_file({key: tensors[key] for key in tensors if places[key] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
