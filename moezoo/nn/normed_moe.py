"""Gemma 4's mixture of experts, in which the router, the experts and the shared MLP each norm the residual stream.

T tokens, D hidden size, E experts, K experts per token.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.nn.linear import RMSNorm
from moezoo.nn.moe import Moe
from moezoo.nn.roles import Role
from moezoo.nn.router import Router
from moezoo.nn.sublayer import Conditions, Memory
from moezoo.spec import ModelSpec, NormedMoeSpec, RouterSpec


class NormedRouter(Router):
    def __init__(self, hidden: int, spec: RouterSpec, eps: float) -> None:
        super().__init__(hidden, spec)
        self.eps = eps
        self.scale = nn.Parameter(torch.empty(hidden))
        self.per_expert_scale = nn.Parameter(torch.empty(spec.experts))
        self.initial = {"scale": 1.0, "per_expert_scale": 1.0}
        self.roles |= dict.fromkeys(self.initial, Role.SCALAR)

    def forward(self, x_TD: Tensor) -> Tensor:
        gain_D = self.scale.float() * x_TD.shape[1] ** -0.5
        return super().forward(F.rms_norm(x_TD.float(), gain_D.shape, gain_D, self.eps))


class NormedMoe(Moe):
    def __init__(self, model: ModelSpec, spec: NormedMoeSpec) -> None:
        super().__init__(model, spec)
        self.router = NormedRouter(model.hidden_size, spec.router, model.norm_eps)
        self.shared_norm, self.shared_norm_after, self.experts_norm, self.experts_norm_after = (
            RMSNorm(model.hidden_size, model.norm_eps, model.norm_offset) for _ in range(4)
        )

    def _for_experts(self, x_TD: Tensor) -> Tensor:
        return self.experts_norm(x_TD)

    def _from_experts(self, routed_TD: Tensor) -> Tensor:
        return self.experts_norm_after(routed_TD)

    def _shared_output(self, x_TD: Tensor) -> Tensor:
        assert self.shared is not None
        return self.shared_norm_after(self.shared(self.shared_norm(x_TD)))

    def recomputing(self) -> AbstractContextManager[None]:
        return nullcontext()  # the gradient of the norm after the experts needs their output

    def memory(self, conditions: Conditions) -> Memory:
        """Adds the outputs of the two norms before, the inputs of the two after, and the router's normed input."""
        usual = super().memory(conditions)
        per_value = 4 * (conditions.itemsize + self.experts_norm.saved_bytes(conditions)) + 4
        return usual._replace(saved=usual.saved + self.hidden_size * per_value)
