"""The gated delta rule.

T tokens, D hidden size, N chunks, C tokens in a chunk, H value heads, V value size, W channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.nn.linear import Linear, RMSNorm, project_all
from moezoo.nn.recurrent import Recurrent
from moezoo.spec import DeltaRuleSpec, ModelSpec

LENGTH_EPS = 1e-6  # fixed by Qwen's code, whatever the config says


class DeltaRule(Recurrent):
    IS_DELTA = True

    def __init__(self, model: ModelSpec, spec: DeltaRuleSpec) -> None:
        super().__init__(spec.key_heads, spec.value_heads, spec.key_size, spec.value_size, spec.kernel_size, bias=False)
        self.spec, hidden = spec, model.hidden_size
        if spec.joined:
            self.in_proj_qkvz = Linear(hidden, self.conv1d.channels + self.values)
            self.in_proj_ba = Linear(hidden, 2 * spec.value_heads)
        else:
            self.in_proj_qkv = Linear(hidden, self.conv1d.channels)
            self.in_proj_z = Linear(hidden, self.values)
            self.in_proj_b = Linear(hidden, spec.value_heads)
            self.in_proj_a = Linear(hidden, spec.value_heads)
        self.norm = RMSNorm(spec.value_size, model.norm_eps)
        self.out_proj = Linear(self.values, hidden)

    def project(self, x_TD: Tensor) -> tuple[Tensor, ...]:
        qkv_TW, z, b_TH, a_TH = self._project(x_TD)
        decay_TH = -self.A_log.float().exp() * F.softplus(a_TH.float() + self.dt_bias.float())
        return qkv_TW, torch.stack([decay_TH, b_TH.float().sigmoid()], dim=1), z

    def heads(self, x_NCW: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return unit_heads(x_NCW, self.keys, self.spec.key_size)

    def gated(self, y_THV: Tensor, z: Tensor) -> Tensor:
        gate = torch.sigmoid if self.spec.sigmoid_gate else F.silu
        return (normed_heads(y_THV, self.norm) * gate(z.float())).to(z.dtype)

    def _project(self, x_TD: Tensor) -> tuple[Tensor, ...]:
        spec = self.spec
        if not spec.joined:
            return tuple(project_all(x_TD, self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a))
        widths = 2 * [spec.key_size] + 2 * [self.values // spec.key_heads]
        qkvz, ba = project_all(x_TD, self.in_proj_qkvz, self.in_proj_ba)
        by_head = qkvz.unflatten(1, (spec.key_heads, -1))
        q, k, v, z = (x.flatten(1) for x in by_head.split(widths, dim=2))
        b, a = ba.unflatten(1, (spec.key_heads, 2, -1)).unbind(2)
        return torch.cat([q, k, v], dim=1), z, b.flatten(1), a.flatten(1)


def unit_heads(x_NCW: Tensor, keys: int, key_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Activates a convolution's output, and scales each head of its queries and keys to a fixed length."""
    q, k, v = (F.silu(x.float()) for x in x_NCW.split([keys, keys, x_NCW.shape[-1] - 2 * keys], dim=-1))
    q, k = (x.unflatten(-1, (-1, key_size)) for x in (q, k))
    q, k = (x * (x.square().sum(dim=-1, keepdim=True) + LENGTH_EPS).rsqrt() for x in (q, k))
    return q * key_size**-0.5, k, v


def normed_heads(y_THV: Tensor, norm: RMSNorm) -> Tensor:
    return F.rms_norm(y_THV.float(), y_THV.shape[-1:], norm.weight.float(), norm.eps).flatten(1)
