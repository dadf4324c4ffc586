"""Granite 3's MoE, and Granite 4's hybrid with Mamba-2."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from moezoo.families.config import Config, StepLimits
from moezoo.hf.layout import TRANSFORMERS_5_STACKS, Layout
from moezoo.spec import (
    BalanceSpec,
    GroupedQuerySpec,
    LayerSpec,
    MambaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    RouterSpec,
    usual_layer,
)


class GraniteMoe(Config):
    LAYOUTS: ClassVar[tuple[Layout, ...]] = (
        Layout("block_sparse_moe", "router.layer.weight", stacked=("input_linear.weight", "output_linear.weight")),
        Layout("block_sparse_moe", "router.weight", stacked=TRANSFORMERS_5_STACKS),
    )

    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    router_aux_loss_coef: float = 0.001
    attention_bias: bool = False
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0

    def spec(self) -> ModelSpec:
        return self.decoder(
            self._layers(),
            balance=BalanceSpec("model", self.router_aux_loss_coef),
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )

    def _layers(self) -> list[LayerSpec]:
        return [usual_layer(self._attention(), self._moe())] * self.num_hidden_layers

    def _attention(self) -> GroupedQuerySpec:
        bias = self.attention_bias
        return self.grouped_query(scale=self.attention_multiplier, qkv_bias=bias, out_bias=bias)

    def _moe(self) -> MoeSpec:
        # A softmax over the chosen experts equals a softmax over all, renormalised.
        router = RouterSpec(self.num_local_experts, self.num_experts_per_tok, normalize=True)
        return MoeSpec(router, self.intermediate_size)


_RENAMED = tuple(
    (f"{module}.{ours}.", f"shared_mlp.{theirs}.")
    for module in ("mlp", "mlp.shared")
    for ours, theirs in (("gate_up_proj", "input_linear"), ("down_proj", "output_linear"))
)
_OLD_KINDS = {"linear_attention": "mamba", "full_attention": "attention"}


class GraniteMoeHybrid(GraniteMoe):
    """Granite 4 is Granite MoE with Mamba-2 in most layers and a shared MLP. The smallest models have no experts."""

    LAYOUTS = tuple(replace(layout, renamed=_RENAMED) for layout in GraniteMoe.LAYOUTS)
    RENAMED = (("layers_block_type", "layer_types"),)

    layer_types: list[Literal["mamba", "attention"]] | None = None
    position_embedding_type: Literal["rope", "nope", None] = None
    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2
    shared_intermediate_size: PositiveInt = 1024

    mamba_n_heads: PositiveInt = 128
    mamba_expand: PositiveInt = 2
    mamba_d_head: PositiveInt | Literal["auto"] = "auto"
    mamba_d_state: PositiveInt = 256
    mamba_n_groups: PositiveInt = 1
    mamba_d_conv: PositiveInt = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: StepLimits = (0.0, math.inf)

    @classmethod
    def settings(cls, raw: dict[str, Any]) -> dict[str, Any]:
        config = super().settings(raw)
        if isinstance(kinds := config.get("layer_types"), list):
            config["layer_types"] = [_OLD_KINDS.get(str(kind), kind) for kind in kinds]
        return config

    def spec(self) -> ModelSpec:
        spec = super().spec()
        return spec if self.position_embedding_type == "rope" else replace(spec, rotary=None)

    def _layers(self) -> list[LayerSpec]:
        shared = MlpSpec(self.shared_intermediate_size, joined=True)
        body: MlpSpec | MoeSpec = replace(self._moe(), shared=shared) if self.num_local_experts else shared
        return [
            usual_layer(self._mamba(), body, "mamba") if kind == "mamba" else usual_layer(self._attention(), body)
            for kind in self.each_layer("layer_types", self.layer_types, ["mamba"])
        ]

    def _mamba(self) -> MambaSpec:
        head_size, rest = divmod(self.mamba_expand * self.hidden_size, self.mamba_n_heads)
        if rest or self.mamba_d_head not in ("auto", head_size):
            raise ValueError("mamba_n_heads * mamba_d_head must be mamba_expand * hidden_size")
        return MambaSpec(
            heads=self.mamba_n_heads,
            head_size=head_size,
            state_size=self.mamba_d_state,
            groups=self.mamba_n_groups,
            kernel_size=self.mamba_d_conv,
            norm_groups=self.mamba_n_groups,
            bias=self.mamba_proj_bias,
            convolution_bias=self.mamba_conv_bias,
            step_limits=self.time_step_limit,
        )
