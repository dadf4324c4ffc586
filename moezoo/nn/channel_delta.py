"""The delta rule of GLM-5.3-Flash, in which each channel of a key has its own decay.

T tokens, D hidden size, N chunks, C tokens in a chunk, H heads, K head size, W channels.
"""

import torch
from torch import Tensor, nn

from moezoo.nn.delta_rule import normed_heads, unit_heads
from moezoo.nn.linear import Linear, RMSNorm, project_all
from moezoo.nn.recurrent import Convolution, Recurrent, recomputed
from moezoo.spec import ChannelDeltaSpec, ModelSpec


class ChannelDeltaRule(Recurrent):
    IS_DELTA = True

    def __init__(self, model: ModelSpec, spec: ChannelDeltaSpec) -> None:
        super().__init__(spec.heads, spec.heads, spec.head_size, spec.head_size, spec.kernel_size, bias=False)
        self.spec, hidden, width = spec, model.hidden_size, self.values
        self.q_proj, self.k_proj, self.v_proj = (Linear(hidden, width) for _ in "qkv")
        self.conv1d = _ThreeConvolutions(width, spec.kernel_size)
        self.f_a_proj, self.f_b_proj = Linear(hidden, spec.head_size), Linear(spec.head_size, width)
        self.dt_bias, self.initial["dt_bias"] = nn.Parameter(torch.empty(width)), -1.2
        self.b_proj = Linear(hidden, spec.heads)
        self.g_a_proj, self.g_b_proj = Linear(hidden, spec.head_size), Linear(spec.head_size, width)
        self.o_norm, self.o_proj = RMSNorm(spec.head_size, model.norm_eps), Linear(width, hidden)

    def project(self, x_TD: Tensor) -> tuple[Tensor, ...]:
        projections = self.q_proj, self.k_proj, self.v_proj, self.f_a_proj, self.b_proj, self.g_a_proj
        *qkv, f, b_TH, g = project_all(x_TD, *projections)
        forget_THK = (self.f_b_proj(f).float() + self.dt_bias.float()).unflatten(1, (self.spec.heads, -1))
        decay_THK = self.spec.lower_bound * (self.A_log.float().exp()[:, None] * forget_THK).sigmoid()
        return torch.cat(qkv, dim=1), torch.cat([decay_THK, b_TH.float().sigmoid()[..., None]], dim=2), self.g_b_proj(g)

    def decay_and_beta(self, gates: Tensor) -> tuple[Tensor, Tensor]:
        decay_NH1CK, beta = gates.transpose(1, 2)[:, :, None].split([self.spec.head_size, 1], dim=-1)
        return decay_NH1CK.cumsum(dim=-2), beta[..., 0]

    def heads(self, x_NCW: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return unit_heads(x_NCW, self.keys, self.spec.head_size)

    def gated(self, y_THK: Tensor, z: Tensor) -> Tensor:
        return (normed_heads(y_THK, self.o_norm) * z.float().sigmoid()).to(z.dtype)

    def output(self, y_THK: Tensor, z: Tensor) -> Tensor:
        return self.o_proj(recomputed(self.gated, y_THK, z))


class _ThreeConvolutions(Convolution):
    """Has the weights of the queries, the keys and the values apart, as they are stored."""

    def __init__(self, width: int, kernel_size: int) -> None:
        nn.Module.__init__(self)
        self.channels, self.kernel_size, self.bias = 3 * width, kernel_size, None
        self.q, self.k, self.v = (Convolution(width, kernel_size, bias=False) for _ in "qkv")

    def by_lag(self) -> list[Tensor]:
        return list(map(torch.cat, zip(self.q.by_lag(), self.k.by_lag(), self.v.by_lag(), strict=True)))
