"""Projections, embeddings and norms. Each computes in its input's dtype, whatever its weights are stored in.

T tokens, I inputs, O outputs, A LoRA's rank.
"""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.nn.roles import Role
from moezoo.nn.sublayer import Conditions
from moezoo.ops.compiled import not_kept
from moezoo.ops.gemm import linear
from moezoo.storage import DENSE, STORAGES


class Lora(nn.Module):
    """The factors of `scale * B @ A`, for one matrix or a stack. One without `a` shares its sibling's."""

    def __init__(self, a: Tensor | None, b: Tensor, scale: float, dropout: float = 0.0) -> None:
        super().__init__()
        self.a = None if a is None else nn.Parameter(a)
        self.b = nn.Parameter(b)
        self.scale = scale
        self.dropout = dropout
        self.roles = dict.fromkeys(("a", "b"), Role.LORA if b.ndim == 2 else Role.EXPERT_LORA)

    @property
    def rank(self) -> int:
        return self.b.shape[-1]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws from PEFT's initial distribution, on the CPU so that a seed gives the same values on any device."""
        self.b.zero_()
        if self.a is not None:
            bound = self.a.shape[-1] ** -0.5
            self.a.copy_(torch.empty(self.a.shape, dtype=torch.float32, device="cpu").uniform_(-bound, bound))

    def forward(self, x_TI: Tensor, thin_TA: Tensor | None = None) -> Tensor:
        assert self.a is not None
        if thin_TA is None:
            thin_TA = linear(F.dropout(x_TI, self.dropout, self.training) if self.dropout else x_TI, self.a)
        return linear(thin_TA, self.b * self.scale)  # compiled, the scale joins the cast of B


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False, *, role: Role = Role.PROJECTION) -> None:
        super().__init__()
        self.inputs, self.storage = inputs, DENSE
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.roles = {"weight": role, "bias": Role.BIAS}
        self.lora: Lora | None = None

    def forward(self, x_TI: Tensor, thin_TA: Tensor | None = None) -> Tensor:
        """`thin` is LoRA's `x @ A.T`, if the caller has it."""
        y_TO = STORAGES[self.storage].linear(x_TI, self.weight)
        if self.bias is not None:
            y_TO = y_TO + self.bias.to(y_TO.dtype)
        # In this order the compiler folds the sum into the large GEMM, which hides its read.
        return y_TO if self.lora is None else self.lora(x_TI, thin_TA) + y_TO

    def dropout_bytes(self, itemsize: int) -> int:
        """Returns what LoRA's dropout saves for each token: its result and its mask."""
        return self.inputs * (itemsize + 1) if self.lora and self.lora.dropout else 0

    def extra_repr(self) -> str:
        return f"{self.inputs} -> {self.weight.shape[0]}, bias={self.bias is not None}"


def project_all(x_TI: Tensor, *projections: Linear) -> list[Tensor]:
    """Applies each projection to the same input. Compiled, one GEMM serves all their LoRA's A, in both passes."""
    factors = [a for a in map(_joinable_a, projections) if a is not None] if torch.compiler.is_compiling() else []
    if not 1 < len(factors) == len(projections):
        return [projection(x_TI) for projection in projections]
    thins = linear(x_TI, torch.cat([a.to(x_TI.dtype) for a in factors])).split([a.shape[0] for a in factors], dim=-1)
    return [projection(x_TI, thin_TA) for projection, thin_TA in zip(projections, thins, strict=True)]


def _joinable_a(projection: Linear) -> Tensor | None:
    """Returns LoRA's A, unless dropout or a hook changes its input, or FSDP has yet to gather it."""
    lora = projection.lora
    if lora is None or lora.dropout or len(projection._forward_pre_hooks) > 0 or type(lora.a) is not nn.Parameter:
        return None
    return lora.a


class Embedding(nn.Embedding):
    roles: ClassVar = {"weight": Role.EMBEDDING}


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.roles = {"weight": Role.NORM}
        self.eps, self.offset = eps, offset
        self.initial = {"weight": 1 - offset}

    def forward(self, x_TI: Tensor) -> Tensor:
        return not_kept(_rms_norm, x_TI, self.weight, self.eps, self.offset)

    def saved_bytes(self, conditions: Conditions) -> int:
        """Returns what it saves for each value beside its input: a float32 copy, and on a CPU the normalised value."""
        copies = (conditions.itemsize < 4) + (self.weight.requires_grad and not conditions.is_gpu)
        return 0 if conditions.compiled else 4 * copies


def _rms_norm(x_TI: Tensor, weight_I: Tensor, eps: float, offset: float) -> Tensor:
    gain_I = weight_I.float() + offset if offset else weight_I.float()
    return F.rms_norm(x_TI.float(), weight_I.shape, gain_I, eps).to(x_TI.dtype)
