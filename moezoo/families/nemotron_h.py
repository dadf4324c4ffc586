"""Nemotron-H and Nemotron 3: a layer is Mamba-2, attention with no rotary, or an MoE or MLP with no gate."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from moezoo.families.config import Config, StepLimits
from moezoo.hf.layout import Layout, under
from moezoo.spec import LayerSpec, MambaSpec, MlpSpec, ModelSpec, MoeSpec, RouterSpec, SublayerSpec

_LETTERS = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
_RENAMED = (
    ("embed_tokens.", "embeddings."),
    ("norm.", "norm_f."),
    ("input_layernorm.", "norm."),
    ("self_attn.", "mixer."),
    ("mamba.", "mixer."),
    *((f"mlp.{name}_proj.", f"mixer.{name}_proj.") for name in ("up", "down", "fc1_latent", "fc2_latent")),
)
_STACKED = Layout("mixer", stacked=("experts.up_proj", "experts.down_proj"), renamed=_RENAMED)


class NemotronH(Config):
    LAYOUTS = (
        Layout("mixer", prefix="backbone.", renamed=_RENAMED, has_per_expert_adapters=False),
        *under(("model.", "backbone."), [_STACKED]),
    )
    RENAMED = (("layer_norm_epsilon", "rms_norm_eps"), ("layer_types", "layers_block_type"))
    CARRIED = ("mtp.",)
    IS_IN_TRANSFORMERS_4 = False

    vocab_size: PositiveInt = 131072
    intermediate_size: PositiveInt = 21504
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    hybrid_override_pattern: Annotated[str, Field(pattern=r"^[M*E-]{1,1024}$")] = "ME*-"
    layers_block_type: (
        Annotated[
            list[Literal["mamba", "linear_attention", "attention", "full_attention", "moe", "mlp"]],
            Field(min_length=1, max_length=1024),
        ]
        | None
    ) = None
    attention_bias: Literal[False] = False
    sliding_window: Literal[None] = None
    hidden_dropout: Literal[0] = 0
    residual_in_fp32: Literal[False] = False
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mlp_bias: bool = False

    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    ssm_state_size: PositiveInt = 128
    n_groups: PositiveInt = 8
    conv_kernel: PositiveInt = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    time_step_limit: StepLimits = (0.0, math.inf)

    n_routed_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    n_group: NonNegativeInt = 1
    topk_group: NonNegativeInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    def spec(self) -> ModelSpec:
        kinds: Iterable[str] = self.layers_block_type or map(_LETTERS.__getitem__, self.hybrid_override_pattern)
        layers = (LayerSpec((SublayerSpec(*self._sublayer(kind), "input_layernorm"),)) for kind in kinds)
        # PEFT refuses an adapter on out_proj here, because Mamba's fused kernel would skip it.
        spec = self.decoder(layers, rotary=None, unadapted=("out_proj",))
        return replace(spec, pad_token=None)  # its row trains as any other

    def _sublayer(self, kind: str) -> tuple[str, Any]:
        if kind in ("mamba", "linear_attention"):
            return "mamba", self._mamba()
        if kind in ("attention", "full_attention"):
            return "self_attn", self.grouped_query()
        return "mlp", self._moe() if kind == "moe" else MlpSpec(self.intermediate_size, self.mlp_bias, "relu2")

    def _mamba(self) -> MambaSpec:
        return MambaSpec(
            heads=self.mamba_num_heads,
            head_size=self.mamba_head_dim,
            state_size=self.ssm_state_size,
            groups=self.n_groups,
            kernel_size=self.conv_kernel,
            norm_groups=self.n_groups,
            bias=self.use_bias,
            convolution_bias=self.use_conv_bias,
            step_limits=self.time_step_limit,
        )

    def _moe(self) -> MoeSpec:
        choice = self.n_routed_experts, self.num_experts_per_tok, self.norm_topk_prob, self.routed_scaling_factor
        groups = (self.n_group, self.topk_group) if self.n_group else (1, 1)
        router = RouterSpec(*choice, *groups, sigmoid=True)
        shared = MlpSpec(self.moe_shared_expert_intermediate_size, self.mlp_bias, "relu2")
        if self.moe_latent_size and self.mlp_bias:
            raise ValueError("moe_latent_size with mlp_bias is not implemented")
        return MoeSpec(router, self.moe_intermediate_size, shared, activation="relu2", latent_size=self.moe_latent_size)
