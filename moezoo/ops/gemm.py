"""Matrix products in the activation's dtype, whatever the weight's, and never in an emulated one.

T tokens, I inputs, O outputs.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.ops import packing
from moezoo.ops.cards import card_of

FEW_ROWS_STEP, _MOST_FEW_ROWS = 8, 32


@cache
def cpu_has_native(dtype: torch.dtype) -> bool:
    """Tells whether this CPU multiplies a 16-bit dtype in hardware. Emulation is up to 150 times slower."""
    if dtype != torch.bfloat16 or not torch.backends.mkldnn.is_available():
        return False
    features = torch.cpu.get_capabilities()
    # oneDNN also says yes where it emulates with plain AVX-512, and no where ONEDNN_MAX_CPU_ISA holds it back.
    in_hardware = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return in_hardware and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def native_dtype(device: torch.device) -> torch.dtype:
    """Returns bfloat16 where the hardware has it, or else float32."""
    is_native = card.has_bfloat16 if (card := card_of(device)) else cpu_has_native(torch.bfloat16)
    return torch.bfloat16 if is_native else torch.float32


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def gemm_dtype(dtype: torch.dtype, device_type: str) -> torch.dtype:
    """Returns the dtype in which to multiply activations of `dtype`."""
    emulated = device_type == "cpu" and dtype.itemsize == 2 and not cpu_has_native(dtype)
    return torch.float32 if emulated else dtype


def padded_count(count: int) -> int:
    """Rounds a count of rows up to one of few values, as oneDNN generates a kernel for each new shape."""
    step = max(16, 2 ** (count.bit_length() - 5)) if count > 4 else 1
    return count + -count % step


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies in the dtype of `left`. It is for hand-written passes, as autograd would save the converted copies."""
    dtype = gemm_dtype(left.dtype, left.device.type)
    if left.dtype == right.dtype == dtype:
        return left @ right
    return (left.to(dtype) @ right.to(dtype)).to(left.dtype)


def few_rows(x_TI: Tensor, count: int, weight_OI: Tensor) -> Tensor:
    """Returns `x[:count] @ weight.T` on a CPU, in the time that it takes to read the weight.

    The CPU's GEMMs repack their right operand, so in float32 the weight goes on the left. For that, `x` must have
    further rows, up to a multiple of `FEW_ROWS_STEP`.
    """
    dtype = gemm_dtype(x_TI.dtype, "cpu")
    if x_TI.dtype == weight_OI.dtype == dtype == torch.bfloat16:
        return packing.linear(x_TI[:count], weight_OI)
    if not x_TI.dtype == weight_OI.dtype == dtype or count <= FEW_ROWS_STEP // 2:
        return matmul(x_TI[:count], weight_OI.T)
    return torch.mm(weight_OI, x_TI[: count + -count % FEW_ROWS_STEP].T).T[:count]


def linear(x_TI: Tensor, weight_OI: Tensor) -> Tensor:
    """Returns a differentiable `x @ weight.T` in the dtype of `x`."""
    is_eager_inference = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    if is_eager_inference and x_TI.is_cpu and x_TI.ndim == 2 and 0 < len(x_TI) <= _MOST_FEW_ROWS:
        return few_rows(F.pad(x_TI, (0, 0, 0, -len(x_TI) % FEW_ROWS_STEP)), len(x_TI), weight_OI).contiguous()
    if x_TI.device.type == "cpu" and not x_TI.dtype == weight_OI.dtype == gemm_dtype(x_TI.dtype, "cpu"):
        return _converting_matmul(x_TI, weight_OI.T)
    return F.linear(x_TI, weight_OI.to(x_TI.dtype))


# As one operator it saves its operands as they are stored. Autograd and the compiler would each save the converted
# weight, which for a frozen bfloat16 model in float32 is twice the model.
_converting_matmul = torch.library.custom_op("moezoo::matmul", matmul, mutates_args=())


@_converting_matmul.register_fake
def _(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    left, right = inputs
    ctx.save_for_backward(left if ctx.needs_input_grad[1] else None, right)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    left, right = ctx.saved_tensors
    return (
        _converting_matmul(grad, right.T) if ctx.needs_input_grad[0] else None,
        _converting_matmul(grad.T, left).T.to(right.dtype) if ctx.needs_input_grad[1] else None,
    )


_converting_matmul.register_autograd(_matmul_backward, setup_context=_save_operands)
