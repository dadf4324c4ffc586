"""Granite 4: Granite MoE with Mamba-2 in most layers and a shared MLP. The smallest models have no experts."""

import math
from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from moezoo.families.config import StepLimits
from moezoo.families.granitemoe import GraniteMoe
from moezoo.spec import LayerSpec, MambaSpec, MlpSpec, ModelSpec, MoeSpec, usual_layer

_RENAMED = tuple(
    (f"{module}.{ours}.", f"shared_mlp.{theirs}.")
    for module in ("mlp", "mlp.shared")
    for ours, theirs in (("gate_up_proj", "input_linear"), ("down_proj", "output_linear"))
)
_OLD_KINDS = {"linear_attention": "mamba", "full_attention": "attention"}


class GraniteMoeHybrid(GraniteMoe):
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
            taps=self.mamba_d_conv,
            norm_groups=self.mamba_n_groups,
            bias=self.mamba_proj_bias,
            convolution_bias=self.mamba_conv_bias,
            step_limits=self.time_step_limit,
        )
