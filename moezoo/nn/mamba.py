"""Mamba-2, whose C, B and x are the queries, keys and values of a recurrent mixer.

T tokens, D hidden size, N chunks, C tokens in a chunk, G groups, R heads in each, H = G * R, V head size, W channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.kernels.compile import force_save
from moezoo.nn.linear import Linear, RMSNorm
from moezoo.nn.recurrent import Recurrent
from moezoo.nn.roles import Role
from moezoo.spec import MambaSpec, ModelSpec


class Mamba(Recurrent):
    IS_DELTA = False

    def __init__(self, model: ModelSpec, spec: MambaSpec) -> None:
        super().__init__(
            spec.groups, spec.heads, spec.state_size, spec.head_size, spec.kernel_size, spec.convolution_bias
        )
        self.spec, self.widths = spec, [self.values, self.conv1d.channels, spec.heads]
        self.in_proj = Linear(model.hidden_size, sum(self.widths), spec.bias)
        self.D = nn.Parameter(torch.empty(spec.heads))
        self.roles["D"], self.initial["D"] = Role.SCALAR, 1.0
        self.norm = RMSNorm(self.values, model.norm_eps)
        self.out_proj = Linear(self.values, model.hidden_size, spec.bias)

    def project(self, x_TD: Tensor) -> tuple[Tensor, ...]:
        z, x_TW, step_TH = self.in_proj(x_TD).split(self.widths, dim=1)
        # Backward keeps the steps and z, and a view of either would keep the whole projection.
        step_TH = F.softplus(force_save(step_TH.float() + self.dt_bias.float())).clamp(*self.spec.step_limits)
        return x_TW, torch.stack([-self.A_log.float().exp() * step_TH, step_TH], dim=1), z.contiguous()

    def heads(self, x_NCW: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        v, k, q = (F.silu(x) for x in x_NCW.split([self.values, self.keys, self.keys], dim=-1))
        return q.unflatten(-1, (self.spec.groups, -1)), k.unflatten(-1, (self.spec.groups, -1)), v

    def with_skip(self, y_NGRVC: Tensor, v_NGRVC: Tensor) -> Tensor:
        return y_NGRVC.addcmul(v_NGRVC, self.D.to(y_NGRVC.dtype).view(self.spec.groups, -1, 1, 1))

    def gated(self, y_THV: Tensor, z: Tensor) -> Tensor:
        gated = (y_THV.flatten(1).float() * F.silu(z.float())).unflatten(1, (self.spec.norm_groups, -1))
        normed = F.rms_norm(gated, gated.shape[-1:], eps=self.norm.eps).flatten(1)
        return (normed * self.norm.weight.float()).to(z.dtype)
