"""Grouped-query attention.  T tokens, D hidden size, H query heads, G key-value heads, S head size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.nn.linear import Linear, RMSNorm, project_all
from moezoo.nn.mixers.attention import Attention
from moezoo.nn.roles import Role
from moezoo.nn.sublayer import Conditions, Memory
from moezoo.ops.rotary import rotate
from moezoo.spec import GroupedQuerySpec, ModelSpec


class GroupedQueryAttention(Attention):
    spec: GroupedQuerySpec

    def __init__(self, model: ModelSpec, spec: GroupedQuerySpec) -> None:
        super().__init__(spec.rotary or model.rotary)
        self.spec, self.eps, hidden = spec, model.norm_eps, model.hidden_size
        self.q_proj = Linear(hidden, (1 + spec.output_gate) * spec.heads * spec.head_size, spec.qkv_bias)
        self.k_proj = Linear(hidden, spec.kv_heads * spec.head_size, spec.qkv_bias)
        if not spec.keys_are_values:
            self.v_proj = Linear(hidden, spec.kv_heads * spec.head_size, spec.qkv_bias)
        self.o_proj = Linear(spec.heads * spec.head_size, hidden, spec.out_bias)
        if spec.qk_norm:
            heads = (1, 1) if spec.qk_norm == "head" else (spec.heads, spec.kv_heads)
            self.q_norm, self.k_norm = (RMSNorm(n * spec.head_size, self.eps, model.norm_offset) for n in heads)
        self.sinks = nn.Parameter(torch.empty(spec.heads)) if spec.sinks else None
        self.roles = {"sinks": Role.SCALAR}

    def begin(self, x_TD: Tensor, *tables: Tensor) -> tuple[Tensor, ...]:
        spec, gates = self.spec, []
        projected = project_all(x_TD, self.q_proj, self.k_proj, *(() if spec.keys_are_values else (self.v_proj,)))
        q, k, v = projected[0], projected[1], projected[-1]
        if spec.output_gate:
            q, *gates = (x.flatten(1) for x in q.unflatten(-1, (spec.heads, 2, -1)).unbind(2))
        if spec.qk_norm == "all":
            q, k = self.q_norm(q), self.k_norm(k)
        if spec.clip is not None:
            q, k, v = (x.clamp(-spec.clip, spec.clip) for x in (q, k, v))
        q_THS, k_TGS, v_TGS = (x.unflatten(-1, (-1, spec.head_size)) for x in (q, k, v))
        if spec.qk_norm == "head":
            q_THS, k_TGS = self.q_norm(q_THS), self.k_norm(k_TGS)
        if spec.value_norm:
            v_TGS = F.rms_norm(v_TGS.float(), (spec.head_size,), eps=self.eps).to(v_TGS.dtype)
        if len(tables) > 0:
            q_THS, k_TGS = rotate(q_THS, *tables), rotate(k_TGS, *tables)
        return q_THS, k_TGS, v_TGS, *gates

    def forward(self, heads_THS: Tensor, gate: Tensor | None = None) -> Tensor:
        return super().forward(heads_THS if gate is None else heads_THS.flatten(1) * gate.sigmoid())

    def memory(self, conditions: Conditions) -> Memory:
        spec, saved = self.spec, super().memory(conditions).saved
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        if spec.qk_norm:
            saved += (queries + keys) * (conditions.itemsize + self.q_norm.saved_bytes(conditions))
        if spec.value_norm and not (spec.keys_are_values and spec.qk_norm):
            saved += keys * (conditions.itemsize if conditions.compiled else 4)
        if spec.output_gate:
            saved += 2 * queries * conditions.itemsize
        return Memory(saved)
