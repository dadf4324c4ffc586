"""OLMoE: a norm over all query heads and one over all key heads, and many small experts in every layer."""

from pydantic import PositiveFloat, PositiveInt

from moezoo.families.config import Config
from moezoo.hf.layout import TRANSFORMERS_5_STACKS, Layout
from moezoo.spec import BalanceSpec, ModelSpec, MoeSpec, RouterSpec, usual_layer


class Olmoe(Config):
    LAYOUTS = (Layout(), Layout(stacked=TRANSFORMERS_5_STACKS))
    RENAMED = (("num_local_experts", "num_experts"),)

    vocab_size: PositiveInt = 50304
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 16
    num_attention_heads: PositiveInt = 16
    max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    pad_token_id: int | None = 1
    attention_bias: bool = False
    clip_qkv: PositiveFloat | None = None

    num_experts: PositiveInt = 64
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False
    router_aux_loss_coef: float = 0.01

    def spec(self) -> ModelSpec:
        bias = self.attention_bias
        attention = self.grouped_query(qkv_bias=bias, out_bias=bias, qk_norm="all", clip=self.clip_qkv)
        router = RouterSpec(self.num_experts, self.num_experts_per_tok, normalize=self.norm_topk_prob)
        layer = usual_layer(attention, MoeSpec(router, self.intermediate_size))
        return self.decoder([layer] * self.num_hidden_layers, balance=BalanceSpec("model", self.router_aux_loss_coef))
