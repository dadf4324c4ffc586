"""Mamba-2.  T tokens, D hidden size, G groups, H heads, K state size, V head size, W channels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.nn.linear import Linear, RMSNorm
from moezoo.nn.mixers.recurrent import Convolution, Recurrent
from moezoo.nn.roles import Role
from moezoo.ops import recurrence
from moezoo.spec import MambaSpec, ModelSpec


class Mamba(Recurrent):
    def __init__(self, model: ModelSpec, spec: MambaSpec) -> None:
        values = spec.heads * spec.head_size
        channels = values + 2 * spec.groups * spec.state_size
        convolution = Convolution(channels, spec.taps, spec.convolution_bias)
        super().__init__((spec.heads, spec.state_size, spec.head_size), convolution)
        self.spec, self.widths = spec, [values, channels, spec.heads]
        self.in_proj = Linear(model.hidden_size, sum(self.widths), spec.bias)
        self.D = nn.Parameter(torch.empty(spec.heads))
        self.roles["D"], self.initial["D"] = Role.SCALAR, 1.0
        self.norm = RMSNorm(values, model.norm_eps)
        self.out_proj = Linear(values, model.hidden_size, spec.bias)

    def begin(self, x_TD: Tensor) -> tuple[Tensor, ...]:
        z, x_TW, step_TH = self.in_proj(x_TD).split(self.widths, dim=1)
        step_TH = F.softplus(step_TH.float() + self.dt_bias.float()).clamp(*self.spec.step_limits)
        return x_TW, torch.stack([-self.A_log.float().exp() * step_TH, step_TH], dim=1), z

    def forward(self, y_THV: Tensor, z: Tensor) -> Tensor:
        gated = (y_THV.flatten(1).float() * F.silu(z.float())).unflatten(1, (self.spec.norm_groups, -1))
        normed = F.rms_norm(gated, gated.shape[-1:], eps=self.norm.eps).flatten(1)
        return self.out_proj((normed * self.norm.weight.float()).to(z.dtype))

    def _mix(self, x_TW: Tensor, gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        spec = self.spec
        x_THV = x_TW[:, : self.widths[0]].unflatten(1, (spec.heads, -1))
        k, q = x_TW[:, self.widths[0] :].unflatten(1, (2, spec.groups, -1)).unbind(1)
        y_THV, state = recurrence.scan(q, k, x_THV * gates[:, 1, :, None], gates[:, 0], None, state)
        return y_THV + self.D.float()[:, None] * x_THV, state
