"""Matrix products in the activation's dtype, whatever the weight's, and never in an emulated one.

What suits a device follows from a description of it, so a test needs no GPU.

T tokens, I inputs, O outputs.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.kernels.compile import set_within

FEW_ROWS_STEP, _MAX_FEW_ROWS = 8, 32
IS_MEMORY_SHORT = ContextVar("is_memory_short", default=False)  # then half as many shapes keep 250 MB less of kernels
MIN_ONEDNN_COST = 2**22  # multiply-adds in a float32 product that repay oneDNN's longer call
_SMALL_SHARED = 100 * 2**10  # bytes a multiprocessor, on every card since Ampere but those built for data centres


class Card(NamedTuple):
    capability: tuple[int, int]
    shared_bytes: int  # of shared memory in a multiprocessor

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_grouped_gemm(self) -> bool:
        """Whether one launch multiplies all the experts in bfloat16. Elsewhere `grouped_mm` is a loop."""
        return self.capability[0] in (9, 10)

    @property
    def has_grouped_fp8(self) -> bool:
        return self.capability[0] == 9

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_int8(self) -> bool:
        """Whether int8 GEMMs are fast. A B300 lacks Blackwell's instructions for them (pytorch#188209)."""
        return self.capability >= (8, 0) and self.capability != (10, 3)

    def flex_tiles(self, head_size: int, dtype: torch.dtype) -> dict[str, int]:
        """Returns FlexAttention's `kernel_options`, where Inductor's own tiles would overflow the shared memory."""
        row_bytes = (1 << (head_size - 1).bit_length()) * dtype.itemsize  # the kernel pads a head to a power of two
        if self.shared_bytes > _SMALL_SHARED or row_bytes <= 256:
            return {}
        rows = 32 if row_bytes <= 512 else 16
        blocks = ("fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2")
        return dict.fromkeys(blocks, rows) | {"fwd_num_stages": 2, "bwd_num_stages": 2}


def card_of(device: torch.device) -> Card | None:
    return _described(device) if device.type == "cuda" else None


@cache
def _described(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card((properties.major, properties.minor), properties.shared_memory_per_multiprocessor)


@cache
def cpu_has_native(dtype: torch.dtype) -> bool:
    """Tells whether this CPU multiplies a 16-bit dtype in hardware. Emulation is up to 150 times slower."""
    if dtype != torch.bfloat16 or not torch.backends.mkldnn.is_available():
        return False
    features = torch.cpu.get_capabilities()
    # oneDNN also says yes where it emulates with plain AVX-512, and no where ONEDNN_MAX_CPU_ISA holds it back.
    in_hardware = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return in_hardware and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@cache
def _has_slow_mkl() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_amd = str(torch.cpu.get_capabilities().get("cpu_name")).startswith("AMD")
    return has_both and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def mkl_is_slow() -> bool:
    """Tells whether this CPU is one of AMD's with AVX-512, where oneDNN's float32 GEMMs beat torch's own."""
    return _has_slow_mkl()


def prefers_onednn(values: int) -> bool:
    """Tells whether a CPU's float32 products with a matrix of so many values are worth keeping from MKL."""
    return values >= MIN_VALUES and mkl_is_slow()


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
    step = max(16, 2 ** (count.bit_length() - 5)) << IS_MEMORY_SHORT.get() if count > 4 else 1
    return count + -count % step


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies in the dtype of `left`. It is for hand-written passes, as autograd would save the converted copies."""
    dtype = gemm_dtype(left.dtype, left.device.type)
    if avoids_mkl(left, right):
        return torch.ops.mkldnn._linear_pointwise(left.float(), right.float().T, None, "none", [], "").to(left.dtype)
    if left.dtype == right.dtype == dtype:
        return left @ right
    return (left.to(dtype) @ right.to(dtype)).to(left.dtype)


def avoids_mkl(left: Tensor, right: Tensor) -> bool:
    """Tells whether `matmul` gives a float32 product to oneDNN, whose operator has no gradient and no `out`."""
    if not (left.is_cpu and mkl_is_slow()) or torch.compiler.is_compiling() or not left.ndim == right.ndim == 2:
        return False
    is_large = len(left) > _MAX_FEW_ROWS and len(left) * right.numel() >= MIN_ONEDNN_COST
    is_tracked = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    is_dense = right.is_contiguous() or right.T.is_contiguous()  # or oneDNN takes a kernel 1,000 times slower
    return is_large and is_dense and not is_tracked and gemm_dtype(left.dtype, "cpu") == torch.float32


def wide_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies two like batches of matrices, and keeps the float32 sums. It is for hand-written passes."""
    if not left.is_cuda or left.dtype == torch.float32:
        return left.float() @ right.float()
    product = torch.bmm(left.flatten(0, -3), right.flatten(0, -3), out_dtype=torch.float32)
    return product.unflatten(0, left.shape[:-2]).float()  # a GEMM that Inductor writes itself ignores `out_dtype`


def few_rows(x_TI: Tensor, count: int, weight_OI: Tensor) -> Tensor:
    """Returns `x[:count] @ weight.T` on a CPU, in the time that it takes to read the weight.

    The CPU's GEMMs repack their right operand, so in float32 the weight goes on the left. For that, `x` must have
    further rows, up to a multiple of `FEW_ROWS_STEP`.
    """
    dtype = gemm_dtype(x_TI.dtype, "cpu")
    if x_TI.dtype == weight_OI.dtype == dtype == torch.bfloat16:
        return packed_linear(x_TI[:count], weight_OI)
    if not x_TI.dtype == weight_OI.dtype == dtype or count <= FEW_ROWS_STEP // 2:
        return matmul(x_TI[:count], weight_OI.T)
    return torch.mm(weight_OI, x_TI[: count + -count % FEW_ROWS_STEP].T).T[:count]


def linear(x_TI: Tensor, weight_OI: Tensor) -> Tensor:
    """Returns a differentiable `x @ weight.T` in the dtype of `x`."""
    is_eager_inference = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    if is_eager_inference and x_TI.is_cpu and x_TI.ndim == 2 and 0 < len(x_TI) <= _MAX_FEW_ROWS:
        return few_rows(F.pad(x_TI, (0, 0, 0, -len(x_TI) % FEW_ROWS_STEP)), len(x_TI), weight_OI).contiguous()
    converts = not x_TI.dtype == weight_OI.dtype == gemm_dtype(x_TI.dtype, "cpu")
    is_wide = x_TI.dtype == torch.float32 and x_TI.ndim == 2
    if x_TI.is_cpu and (converts or (is_wide and prefers_onednn(weight_OI.numel()))):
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


def wide_linear(x_TI: Tensor, weight_OI: Tensor) -> Tensor:
    """Returns a differentiable `x @ weight.T` in float32."""
    if x_TI.is_cuda and x_TI.dtype == weight_OI.dtype == torch.bfloat16:
        return _WideLinear.apply(x_TI, weight_OI)
    return F.linear(x_TI.float(), weight_OI.float())


class _WideLinear(torch.autograd.Function):
    """Keeps the float32 sums of a bfloat16 GEMM. Its products are exact, so widening the operands would add nothing."""

    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, weight_OI: Tensor) -> Tensor:
        ctx.save_for_backward(x_TI, weight_OI)
        return torch.mm(x_TI, weight_OI.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad_TO: Tensor) -> tuple[Tensor, Tensor | None]:
        x_TI, weight_OI = ctx.saved_tensors
        grad_TO = grad_TO.to(x_TI.dtype)
        return grad_TO @ weight_OI, grad_TO.T @ x_TI if ctx.needs_input_grad[1] else None


USES_BEFORE_PACKING = 8  # packing costs about what it saves in this many
MIN_VALUES = 2**17  # of a matrix that is worth packing, or keeping from MKL


class Packer:
    """Copies the matrices of weights that do not change into oneDNN's own layout, once each has been used a few times.

    That halves the time of a CPU's bfloat16 GEMM on a few rows, which otherwise rearranges its weight at every call.
    """

    def __init__(self, weights: Iterable[Tensor], max_bytes: int) -> None:
        self._free_bytes, self._packed = max_bytes, dict[tuple[int, ...], Tensor]()
        # An address names a matrix only while its memory is held.
        self._weights = [each.detach() for each in weights if each.dtype == torch.bfloat16 and each.ndim in (2, 3)]
        matrices = (matrix for each in self._weights for matrix in (each if each.ndim == 3 else [each]))
        self._uses = {_key(matrix): 0 for matrix in matrices if matrix.numel() >= MIN_VALUES}

    def in_use(self) -> AbstractContextManager[None]:
        return set_within(_CURRENT, self)

    def find(self, weight_OI: Tensor) -> Tensor | None:
        if (key := _key(weight_OI)) in self._uses:
            self._uses[key] += 1
            if self._uses[key] == USES_BEFORE_PACKING and weight_OI.nbytes <= self._free_bytes:
                self._free_bytes -= weight_OI.nbytes
                self._packed[key] = torch.ops.mkldnn._reorder_linear_weight(weight_OI.contiguous(), 16)
        return self._packed.get(key)


_CURRENT = ContextVar[Packer | None]("packer", default=None)


def _key(weight_OI: Tensor) -> tuple[int, ...]:
    return weight_OI.data_ptr(), *weight_OI.shape, *weight_OI.stride()


def packed_linear(x_TI: Tensor, weight_OI: Tensor) -> Tensor:
    """Returns `x @ weight.T`, from the weight's packed copy if a packer is in use and has one."""
    if (packer := _CURRENT.get()) is None or (packed := packer.find(weight_OI)) is None:
        return F.linear(x_TI, weight_OI)
    return torch.ops.mkldnn._linear_pointwise(x_TI, packed, None, "none", [], "")
