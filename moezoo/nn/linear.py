"""Projections, MLPs, embeddings and norms. Each computes in its input's dtype, however its weights are stored.

T tokens, D hidden size, I inputs, O outputs, A LoRA's rank.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.kernels.activations import ACTIVATIONS
from moezoo.kernels.compile import not_kept
from moezoo.kernels.gemm import linear
from moezoo.nn.batch import Context, Sublayer
from moezoo.nn.roles import Role
from moezoo.quant import DENSE, FORMATS
from moezoo.spec import MlpSpec, ModelSpec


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

    def forward(self, x_TI: Tensor, lora_hidden_TA: Tensor | None = None) -> Tensor:
        assert self.a is not None
        if lora_hidden_TA is None:
            lora_hidden_TA = linear(F.dropout(x_TI, self.dropout, self.training) if self.dropout else x_TI, self.a)
        return linear(lora_hidden_TA, scaled(self.b, self.scale))  # compiled, the scale joins the cast of B


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False, *, role: Role = Role.PROJECTION) -> None:
        super().__init__()
        self.inputs, self.storage = inputs, DENSE
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.roles = {"weight": role, "bias": Role.BIAS}
        self.lora: Lora | None = None

    def forward(self, x_TI: Tensor, lora_hidden_TA: Tensor | None = None) -> Tensor:
        """`lora_hidden_TA` is LoRA's `x @ A.T`, if the caller has it."""
        y_TO = FORMATS[self.storage].linear(x_TI, self.weight)
        if self.bias is not None:
            y_TO = y_TO + self.bias.to(y_TO.dtype)
        # In this order the compiler folds the sum into the large GEMM, which hides its read.
        return y_TO if self.lora is None else self.lora(x_TI, lora_hidden_TA) + y_TO

    def extra_repr(self) -> str:
        return f"{self.inputs} -> {self.weight.shape[0]}, bias={self.bias is not None}"


def project_all(x_TI: Tensor, *projections: Linear) -> list[Tensor]:
    """Applies each projection to the same input. Compiled, one GEMM serves all their LoRA's A, in both passes."""
    factors = [a for a in map(_joinable_a, projections) if a is not None] if torch.compiler.is_compiling() else []
    if not 1 < len(factors) == len(projections):
        return [projection(x_TI) for projection in projections]
    parts = linear(x_TI, torch.cat([a.to(x_TI.dtype) for a in factors])).split([a.shape[0] for a in factors], dim=-1)
    return [projection(x_TI, lora_hidden_TA) for projection, lora_hidden_TA in zip(projections, parts, strict=True)]


def _joinable_a(projection: Linear) -> Tensor | None:
    """Returns LoRA's A, unless dropout or a hook changes its input, or FSDP has yet to gather it."""
    lora = projection.lora
    if lora is None or lora.dropout or len(projection._forward_pre_hooks) > 0 or type(lora.a) is not nn.Parameter:
        return None
    return lora.a


class Mlp(Sublayer):
    """A dense feed-forward layer, which also serves as a shared expert."""

    GROUP = "mlp"

    def __init__(self, model: ModelSpec, spec: MlpSpec) -> None:
        super().__init__()
        self.spec, hidden, inputs = spec, model.hidden_size, ACTIVATIONS[spec.activation].inputs
        self._first = ("gate_up_proj",) if spec.joined else ("gate_proj", "up_proj")[-inputs:]
        for name in self._first:
            self.add_module(name, Linear(hidden, inputs * spec.width // len(self._first), spec.bias))
        self.down_proj = Linear(spec.width, hidden, spec.bias)

    def prepare(self, context: Context) -> None:
        return None

    def forward(self, x_TD: Tensor, inputs: None = None) -> Tensor:
        projected = project_all(x_TD, *[getattr(self, name) for name in self._first])
        return self.down_proj(not_kept(_activate, self.spec.activation, self.spec.constants, *projected))


def _activate(name: str, constants: tuple[float, ...], *projected: Tensor) -> Tensor:
    function, inputs = ACTIVATIONS[name]
    return function(*(projected if len(projected) == inputs else projected[0].chunk(inputs, dim=-1)), *constants)[0]


class Embedding(nn.Embedding):
    """Returns what `transformers` calls `inputs_embeds`. Those have Gemma's scale, but not yet Granite's."""

    def __init__(self, model: ModelSpec, patches: nn.ModuleDict) -> None:
        super().__init__(model.vocab_size, model.hidden_size, model.pad_token)
        self.roles = {"weight": Role.EMBEDDING}
        self.scale = model.embedding_scale if model.rounds_embedding_scale else 1
        vars(self)["patches"] = patches  # and no child, as they are the decoder's

    def forward(self, input_ids: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
        x_TD = super().forward(input_ids.flatten()).to(dtype or self.weight.dtype)
        if (patch := getattr(self.patches, "embed_tokens", None)) is not None:
            x_TD = patch.over_lookup(x_TD, input_ids.flatten())
        x_TD = x_TD if self.scale == 1 else x_TD * x_TD.new_full((), self.scale)
        return x_TD.view(*input_ids.shape, self.embedding_dim)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.roles = {"weight": Role.NORM}
        self.eps, self.offset = eps, offset
        self.initial = {"weight": 1 - offset}

    def forward(self, x_TI: Tensor) -> Tensor:
        return not_kept(_rms_norm, x_TI, self.weight, self.eps, self.offset)


def _rms_norm(x_TI: Tensor, weight_I: Tensor, eps: float, offset: float) -> Tensor:
    gain_I = weight_I.float() + offset if offset else weight_I.float()
    return F.rms_norm(x_TI.float(), weight_I.shape, gain_I, eps).to(x_TI.dtype)
