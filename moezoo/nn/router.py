"""Top-k routing.  T tokens, D hidden size, E experts, K experts per token, N groups of experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.nn.linear import Lora
from moezoo.nn.roles import Role
from moezoo.spec import RouterSpec


class Router(nn.Module):
    """Logits, scores, choice and weights are separate steps, so that recomputation can keep the choice."""

    def __init__(self, hidden: int, spec: RouterSpec) -> None:
        super().__init__()
        self.spec = spec
        self.weight = nn.Parameter(torch.empty(spec.experts, hidden))
        self.bias = nn.Buffer(torch.empty(spec.experts)) if spec.sigmoid else None
        self.logit_bias = nn.Parameter(torch.empty(spec.experts)) if spec.logit_bias else None
        self.roles = {"weight": Role.ROUTER, "bias": Role.STATE, "logit_bias": Role.BIAS}
        self.per_expert_scale: nn.Parameter | None = None
        self.lora: Lora | None = None

    def forward(self, x_TD: Tensor) -> Tensor:
        # In bfloat16, close scores tie and the choice of expert flips.
        if x_TD.is_cuda and x_TD.dtype == self.weight.dtype == torch.bfloat16:
            logits_TE = _WideLinear.apply(x_TD, self.weight)
        else:
            logits_TE = F.linear(x_TD.float(), self.weight.float())
        if self.logit_bias is not None:
            logits_TE = logits_TE + self.logit_bias.float()
        return logits_TE if self.lora is None else logits_TE + self.lora(x_TD.float())

    def score(self, logits_TE: Tensor) -> Tensor:
        return logits_TE.sigmoid() if self.spec.sigmoid else logits_TE.softmax(dim=-1)

    def choose(self, scores_TE: Tensor) -> Tensor:
        scores_TE = scores_TE.detach() if self.bias is None else scores_TE.detach() + self.bias
        if self.spec.top_groups < self.spec.groups:
            grouped = scores_TE.unflatten(-1, (self.spec.groups, -1))
            best_TN = grouped.topk(2 if self.spec.sigmoid else 1).values.sum(dim=-1)
            best_groups = best_TN.topk(self.spec.top_groups).indices
            closed_TN = torch.ones_like(best_TN, dtype=torch.bool).scatter(1, best_groups, False)
            scores_TE = grouped.masked_fill(closed_TN[..., None], -torch.inf).flatten(1)
        return scores_TE.topk(self.spec.top_k).indices

    def weigh(self, scores_TE: Tensor, experts_TK: Tensor) -> Tensor:
        weights_TK = self.weigh_by_score(scores_TE, experts_TK)
        if self.per_expert_scale is None:
            return weights_TK
        # An index's gradient would add with atomics, and so not be repeatable. This gather reads no place twice.
        return weights_TK * self.per_expert_scale.float().expand_as(scores_TE).gather(1, experts_TK)

    def weigh_by_score(self, scores_TE: Tensor, experts_TK: Tensor) -> Tensor:
        weights_TK = scores_TE.gather(1, experts_TK)
        if self.spec.normalize:
            weights_TK = weights_TK / weights_TK.sum(dim=-1, keepdim=True).clamp(min=1e-20)  # sigmoids can all be 0
        return weights_TK * self.spec.scale


class _WideLinear(torch.autograd.Function):
    """Keeps the float32 sums of a bfloat16 GEMM. Its products are exact, so widening the operands would add nothing."""

    @staticmethod
    def forward(ctx: Any, x_TD: Tensor, weight_ED: Tensor) -> Tensor:
        ctx.save_for_backward(x_TD, weight_ED)
        return torch.mm(x_TD, weight_ED.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad_TE: Tensor) -> tuple[Tensor, Tensor | None]:
        x_TD, weight_ED = ctx.saved_tensors
        grad_TE = grad_TE.to(x_TD.dtype)
        return grad_TE @ weight_ED, grad_TE.T @ x_TD if ctx.needs_input_grad[1] else None
