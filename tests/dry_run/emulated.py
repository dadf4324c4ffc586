"""Takes a tiny model's CUDA step with values, and prints how far its loss and gradients are from the CPU's.

Triton's interpreter runs the kernels that Inductor generates for the card. Every other operator runs on the CPU, in
the stand-in's device memory. Arguments: a card, a dtype, a recipe and a config as JSON.
"""

import ctypes
import json
import os
import sys
from pathlib import Path

from no_gpu.cards import CARDS
from no_gpu.driver import Driver

CARD, DTYPE, RECIPE, CONFIG = sys.argv[1:]
os.environ["TRITON_INTERPRET"] = "1"
DRIVER = Driver(CARDS[CARD], Path.cwd(), Path.cwd() / "cache", holds_values=True)

import numpy as np  # noqa: E402  # torch must find the stand-in loaded
import torch  # noqa: E402
import triton.language as tl  # noqa: E402
from torch._decomp import get_decompositions  # noqa: E402
from torch._inductor import config  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

import moezoo  # noqa: E402
from moezoo.nn.batch import Batch  # noqa: E402
from moezoo.nn.transforms import compile_blocks  # noqa: E402
from moezoo.ops import loss  # noqa: E402
from moezoo.ops.compiled import Compiler  # noqa: E402

CUDA_ONLY = get_decompositions([torch.ops.aten._fused_rms_norm, torch.ops.aten._fused_rms_norm_backward])
CUDA_ONLY[torch.ops.aten.mm.dtype] = lambda left, right, dtype: left.to(dtype) @ right.to(dtype)
CUDA_ONLY[torch.ops.aten.mm.dtype_out] = lambda left, right, dtype, out: out.copy_(left.to(dtype) @ right.to(dtype))
LAUNCHED = []


def on_host(value):
    """A CPU tensor on the same memory."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    memory = torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=value.dtype)
    return memory.as_strided(value.shape, value.stride(), value.storage_offset())


class OnHost(TorchDispatchMode):
    """Torch's own CUDA kernels give a result its memory and its layout, and the CPU's fill it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if getattr(operator, "namespace", "") == "moezoo":
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        name = operator.__name__
        if getattr(operator, "namespace", "") != "aten" or operator.is_view or "empty" in name or "set_" in name:
            return operator(*args, **kwargs)
        if not any(on_host(each) is not each for each in tree_leaves((args, kwargs))):
            return operator(*args, **kwargs)
        values = CUDA_ONLY.get(operator, operator)(*tree_map(on_host, args), **tree_map(on_host, kwargs))
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        values = tree_map(lambda value: value.clone() if isinstance(value, torch.Tensor) else value, values)
        if not any(isinstance(value, torch.Tensor) for value in tree_leaves(values)):
            return values
        results = operator(*args, **kwargs)
        used = 1 if "embedding_bag" in name else None  # its other results serve backward, and differ by device
        for result, value in zip(tree_leaves(results)[:used], tree_leaves(values)[:used], strict=True):
            if result is not None:
                on_host(result).copy_(value)
        return results


def complete_the_interpreter():
    """It lacks libdevice, takes bfloat16 for integers in a dot product, and truncates where a GPU rounds."""
    for name in ("exp", "exp2", "log", "log2", "rsqrt", "sqrt"):
        setattr(libdevice, name, lambda x, name=name: getattr(tl.math, name)(x))
    builder, run = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__
    dot, cast = builder.create_dot, builder.cast_impl

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self, x, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(self, widened(x), dtype)
        narrow = torch.tensor(widened(x).data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(narrow, tl.bfloat16)

    def launch(self, *args, **kwargs):
        LAUNCHED.append(self.fn.__name__)
        with _disable_current_modes():
            return run(self, *map(on_host, args), **kwargs)

    builder.create_dot = lambda self, a, b, *others: dot(self, widened(a), widened(b), *others)
    builder.cast_impl, interpreter.GridExecutor.__call__ = rounding_cast, launch


def build(device, dtype):
    model = moezoo.from_config(Path.cwd(), device="cpu", dtype=torch.bfloat16, seed=0)
    torch.manual_seed(0)
    if RECIPE == "lora":
        moezoo.add_lora(model, rank=8)
    for name, parameter in model.named_parameters():
        if name.endswith(".b"):
            parameter.data.normal_(std=0.05)
    model.compute_dtype = dtype
    return model.to(device=device, dtype=dtype).train()


def step(model, batch):
    total, _ = model.loss_sums(batch.to(model.device))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [each.detach().cpu().float() for each in (total, *torch.autograd.grad(total, trained))]


def main():
    Path("config.json").write_text(CONFIG)
    complete_the_interpreter()
    ids = torch.randint(json.loads(CONFIG)["vocab_size"], (170,), generator=torch.Generator().manual_seed(0))
    batch = Batch.pack(ids, ids, [23, 140, 7], 192)
    expected = step(build("cpu", torch.float32), batch)
    # Inductor would fold constants by running torch's CUDA kernels, outside the mode.
    with OnHost(), config.patch(joint_graph_constant_folding=False):
        model, compiler = build("cuda", getattr(torch, DTYPE)), Compiler()
        compile_blocks(model.blocks, compiler)
        model.fused_softmax = compiler.for_any_length(loss.fused_softmax)
        actual, paths = step(model, batch), model.paths(getattr(torch, DTYPE), 192)
    errors = [float((a - e).norm() / e.norm()) for a, e in zip(actual, expected, strict=True)]
    print(json.dumps({"errors": errors, "paths": paths, "kernels": sorted(set(LAUNCHED))}))


main()
