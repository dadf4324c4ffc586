"""The gated delta rule.  T tokens, D hidden size, G key heads, H value heads, K key size, V value size, W channels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.nn.linear import Linear, RMSNorm
from moezoo.nn.mixers.recurrent import Convolution, Recurrent
from moezoo.ops import recurrence
from moezoo.spec import DeltaRuleSpec, ModelSpec


class DeltaRule(Recurrent):
    def __init__(self, model: ModelSpec, spec: DeltaRuleSpec) -> None:
        hidden, keys, values = model.hidden_size, spec.key_heads * spec.key_size, spec.value_heads * spec.value_size
        convolution = Convolution(2 * keys + values, spec.taps, bias=False)
        super().__init__((spec.value_heads, spec.key_size, spec.value_size), convolution)
        self.spec = spec
        if spec.joined:
            self.in_proj_qkvz = Linear(hidden, 2 * keys + 2 * values)
            self.in_proj_ba = Linear(hidden, 2 * spec.value_heads)
        else:
            self.in_proj_qkv = Linear(hidden, 2 * keys + values)
            self.in_proj_z = Linear(hidden, values)
            self.in_proj_b = Linear(hidden, spec.value_heads)
            self.in_proj_a = Linear(hidden, spec.value_heads)
        self.norm = RMSNorm(spec.value_size, model.norm_eps)
        self.out_proj = Linear(values, hidden)

    def begin(self, x_TD: Tensor) -> tuple[Tensor, ...]:
        qkv_TW, z, b_TH, a_TH = self._project(x_TD)
        decay_TH = -self.A_log.float().exp() * F.softplus(a_TH.float() + self.dt_bias.float())
        return qkv_TW, torch.stack([decay_TH, b_TH.float().sigmoid()], dim=1), z

    def forward(self, y_THV: Tensor, z: Tensor) -> Tensor:
        return self.out_proj(self.norm(y_THV).flatten(1) * F.silu(z))

    def _project(self, x_TD: Tensor) -> tuple[Tensor, ...]:
        spec = self.spec
        if not spec.joined:
            return self.in_proj_qkv(x_TD), self.in_proj_z(x_TD), self.in_proj_b(x_TD), self.in_proj_a(x_TD)
        values = spec.value_heads // spec.key_heads * spec.value_size
        by_head = self.in_proj_qkvz(x_TD).unflatten(1, (spec.key_heads, -1))
        q, k, v, z = (x.flatten(1) for x in by_head.split([spec.key_size, spec.key_size, values, values], dim=2))
        b, a = self.in_proj_ba(x_TD).unflatten(1, (spec.key_heads, 2, -1)).unbind(2)
        return torch.cat([q, k, v], dim=1), z, b.flatten(1), a.flatten(1)

    def _mix(self, x_TW: Tensor, gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        spec = self.spec
        keys = spec.key_heads * spec.key_size
        q, k = (x_TW[:, start : start + keys].unflatten(1, (spec.key_heads, -1)) for start in (0, keys))
        q, k = (x * (x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        v_THV = x_TW[:, 2 * keys :].unflatten(1, (spec.value_heads, -1))
        return recurrence.scan(q * spec.key_size**-0.5, k, v_THV, gates[:, 0], gates[:, 1], state)
