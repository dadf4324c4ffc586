"""Writes samples.safetensors: one random matrix as each library packs it, and as that library unpacks it again.

It needs auto-gptq, autoawq and nvidia-modelopt, which are too heavy for the tests. The file is from versions 0.7.1,
0.2.9 and 0.49.0.
"""

import json
from pathlib import Path

import torch
from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor
from safetensors.torch import save_file

torch.manual_seed(0)
scales, zeros = (torch.rand(32, 4) / 20 + 0.02).half().float(), torch.randint(1, 16, (32, 4)).float()


def layer(groups):
    linear = torch.nn.Linear(64, 32, bias=False)
    linear.weight.data = (torch.randint(16, (32, 64)) - zeros[:, groups]) * scales[:, groups]
    return linear


def gptq(groups):
    packed = QuantLinear(4, 16, 64, 32, bias=False)
    packed.pack(layer(groups), scales, zeros, groups.int())
    return packed.state_dict() | {"values": packed(torch.eye(64)).T}


def awq():
    packed = WQLinear_GEMM.from_linear(layer(torch.arange(64) // 16), 4, 16, scales=scales.T, zeros=zeros.T)
    return packed.state_dict() | {"values": dequantize_gemm(packed.qweight, packed.qzeros, scales.T, 4, 16).T}


def modelopt():
    packed, scale, scale_2 = NVFP4QTensor.quantize(torch.randn(32, 64), 16)
    values = packed.dequantize(torch.float32, scale=scale, double_scale=scale_2, block_sizes={-1: 16})
    return {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": scale_2, "values": values}


int4 = {"bits": 4, "group_size": 16}
samples = {
    "gptq": (gptq(torch.arange(64) // 16), int4 | {"quant_method": "gptq"}),
    "desc_act": (gptq(torch.randperm(64) // 16), int4 | {"quant_method": "gptq", "desc_act": True}),
    "awq": (awq(), int4 | {"quant_method": "awq"}),
    "modelopt": (modelopt(), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}
tensors = {f"{name}.{key}": each.contiguous() for name, (own, _) in samples.items() for key, each in own.items()}
configs = json.dumps({name: config for name, (_, config) in samples.items()})
save_file(tensors, Path(__file__).with_name("samples.safetensors"), {"configs": configs})
