"""Grouped-query attention.  T tokens, D hidden size, H query heads, G key-value heads, S head size."""

from torch import Tensor

from moezoo.nn.linear import Linear, RMSNorm
from moezoo.nn.mixers.attention import Attention
from moezoo.nn.sublayer import Conditions, Memory
from moezoo.ops.rotary import rotate
from moezoo.spec import GroupedQuerySpec, ModelSpec


class GroupedQueryAttention(Attention):
    spec: GroupedQuerySpec

    def __init__(self, model: ModelSpec, spec: GroupedQuerySpec) -> None:
        super().__init__(model)
        self.spec, hidden = spec, model.hidden_size
        self.q_proj = Linear(hidden, spec.heads * spec.head_size, spec.qkv_bias)
        self.k_proj = Linear(hidden, spec.kv_heads * spec.head_size, spec.qkv_bias)
        self.v_proj = Linear(hidden, spec.kv_heads * spec.head_size, spec.qkv_bias)
        self.o_proj = Linear(spec.heads * spec.head_size, hidden, spec.out_bias)
        if spec.qk_norm:
            heads = (1, 1) if spec.qk_norm == "head" else (spec.heads, spec.kv_heads)
            self.q_norm, self.k_norm = (RMSNorm(count * spec.head_size, model.norm_eps) for count in heads)

    def begin(self, x_TD: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        spec, q, k, v = self.spec, self.q_proj(x_TD), self.k_proj(x_TD), self.v_proj(x_TD)
        if spec.qk_norm == "all":
            q, k = self.q_norm(q), self.k_norm(k)
        if spec.clip is not None:
            q, k, v = (x.clamp(-spec.clip, spec.clip) for x in (q, k, v))
        q_THS, k_TGS, v_TGS = (x.unflatten(-1, (-1, spec.head_size)) for x in (q, k, v))
        if spec.qk_norm == "head":
            q_THS, k_TGS = self.q_norm(q_THS), self.k_norm(k_TGS)
        return rotate(q_THS, cos, sin), rotate(k_TGS, cos, sin), v_TGS

    def memory(self, conditions: Conditions) -> Memory:
        saved = super().memory(conditions).saved
        if self.spec.qk_norm:
            normed = (self.spec.heads + self.spec.kv_heads) * self.spec.head_size
            saved += normed * (conditions.itemsize + self.q_norm.saved_bytes(conditions))
        return Memory(saved)
