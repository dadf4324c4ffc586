"""A mixture of experts: route, dispatch, run the experts, and combine.

T tokens, D hidden size, E experts, K experts per token, N groups of experts.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.kernels.compile import EXPERTS
from moezoo.kernels.gemm import wide_linear
from moezoo.nn import backends
from moezoo.nn.batch import Context, Sublayer
from moezoo.nn.experts import Experts, Run, TunedExperts, run_experts
from moezoo.nn.linear import Linear, Lora, Mlp, RMSNorm
from moezoo.nn.roles import Role
from moezoo.quant import FORMATS
from moezoo.spec import ModelSpec, MoeSpec, NormedMoeSpec, RouterSpec


class Routing(NamedTuple):
    logits_TE: Tensor
    scores_TE: Tensor
    experts_TK: Tensor
    dispatcher: Any = None  # that took the tokens to other ranks, if any did


class MoeInputs(NamedTuple):
    backend: str  # of the experts' GEMMs
    replay_TK: Tensor | None = None  # the experts to use in place of the router's, or -1
    dispatcher: Any = None  # of the pass that this one recomputes


class Moe(Sublayer):
    GROUP, PROFILE_LABEL = "mlp", EXPERTS  # the group is that of its shared expert

    def __init__(self, model: ModelSpec, spec: MoeSpec) -> None:
        super().__init__()
        self.spec, is_normed = spec, isinstance(spec, NormedMoeSpec)
        self.hidden_size = spec.latent_size or model.hidden_size  # of the tokens that the routed experts take
        self.router = Router(model.hidden_size, spec.router, model.norm_eps if is_normed else None, model.vocab_size)
        self.experts = Experts(self.hidden_size, spec)
        self.fc1_latent_proj = Linear(model.hidden_size, spec.latent_size) if spec.latent_size else None
        self.fc2_latent_proj = Linear(spec.latent_size, model.hidden_size) if spec.latent_size else None
        self.tuned: TunedExperts | None = None  # the experts that ESFT trains
        self.shared = Mlp(model, spec.shared) if spec.shared else None
        self.shared_gate = Linear(model.hidden_size, 1, role=Role.GATE) if spec.shared_gate else None
        self.shared_norm, self.shared_norm_after, self.experts_norm, self.experts_norm_after = (
            RMSNorm(model.hidden_size, model.norm_eps, model.norm_offset) if is_normed else None for _ in range(4)
        )
        self.run_experts: Run = run_experts
        self.make_dispatcher: Callable[[Tensor], Any] | None = None  # set by distributed/experts.py

    def forward(self, x_TD: Tensor, inputs: MoeInputs | None = None) -> tuple[Tensor, Routing]:
        inputs = inputs or self.prepare(Context.of_one_document(x_TD))
        weights_TK, routing = self.router(x_TD, inputs.replay_TK)
        tokens_TD, run = normed(self.experts_norm or self.fc1_latent_proj, x_TD), self.tuned or self.run_experts
        if self.make_dispatcher is None:
            routed_TD = self.experts(tokens_TD, weights_TK, routing.experts_TK, inputs.backend, run)
            shared_TD = self.shared_output(x_TD)
        else:  # the shared expert runs while the tokens travel
            routing = routing._replace(dispatcher=inputs.dispatcher or self.make_dispatcher(routing.experts_TK))
            shared = partial(self.shared_output, x_TD)
            routed_TD, shared_TD = routing.dispatcher(tokens_TD, weights_TK, self.experts, inputs.backend, run, shared)
        routed_TD = normed(self.after_experts, routed_TD)
        return routed_TD if shared_TD is None else routed_TD + shared_TD, routing

    def shared_output(self, x_TD: Tensor) -> Tensor | None:
        if self.shared is None:
            return None
        shared_TD = normed(self.shared_norm_after, self.shared(normed(self.shared_norm, x_TD)))
        return shared_TD if self.shared_gate is None else shared_TD * self.shared_gate(x_TD).sigmoid()

    def prepare(self, context: Context) -> MoeInputs:
        backend = context.cached(self.spec, partial(self.paths, context))["experts"]
        if self.router.tid2eid is not None:
            return MoeInputs(backend, self.router.tid2eid[context.input_ids_T])
        if self in context.replayed:
            return MoeInputs(backend, context.replayed[self].to(torch.long, copy=True))
        if not torch.is_grad_enabled():
            return MoeInputs(backend)
        # -1 replays nothing. It is a tensor, so that recomputation, which does replay, runs the same graph.
        shape = len(context.positions_T), self.spec.router.top_k
        return MoeInputs(backend, context.cached(shape, partial(torch.full, shape, -1, device=context.device)))

    def paths(self, context: Context) -> dict[str, str]:
        rounds = context.may_compile and torch.is_grad_enabled() and FORMATS[self.experts.storage].has_own_gemm
        tokens, rank = len(context.positions_T), lora.rank if (lora := self.experts.any_lora) else 0
        place = context.device, context.dtype, self.hidden_size
        return {"experts": backends.pick_experts(*place, self.spec, tokens, rank, context.backend, rounds)}

    @property
    def after_experts(self) -> nn.Module | None:
        return self.experts_norm_after or self.fc2_latent_proj

    @property
    def waits_for_sizes(self) -> bool:
        """Whether the host must read how many rows go to each rank or stack, which no compiled region can do."""
        return self.make_dispatcher is not None or self.tuned is not None


def normed(norm: nn.Module | None, x_TD: Tensor) -> Tensor:
    return x_TD if norm is None else norm(x_TD)


class Router(nn.Module):
    def __init__(self, hidden: int, spec: RouterSpec, norm_eps: float | None = None, vocab_size: int = 0) -> None:
        """With `norm_eps` it is Gemma 4's, which norms its input and has a trained scale for each expert."""
        super().__init__()
        self.spec, self.norm_eps = spec, norm_eps
        self.weight = nn.Parameter(torch.empty(spec.experts, hidden))
        self.bias = nn.Buffer(torch.empty(spec.experts)) if spec.sigmoid and not spec.by_token else None
        self.tid2eid = nn.Buffer(torch.empty(vocab_size, spec.top_k, dtype=torch.long)) if spec.by_token else None
        self.logit_bias = nn.Parameter(torch.empty(spec.experts)) if spec.logit_bias else None
        self.scale = None if norm_eps is None else nn.Parameter(torch.empty(hidden))
        self.per_expert_scale = None if norm_eps is None else nn.Parameter(torch.empty(spec.experts))
        self.roles = {"weight": Role.ROUTER, "bias": Role.STATE, "logit_bias": Role.BIAS, "tid2eid": Role.STATE}
        self.roles |= dict.fromkeys(("scale", "per_expert_scale"), Role.SCALAR)
        self.lora: Lora | None = None

    @property
    def initial(self) -> dict[str, Any]:
        """A new table takes the experts in turn."""
        shape = (0,) if self.tid2eid is None else self.tid2eid.shape
        table = torch.arange(math.prod(shape), device="cpu").view(shape) % self.spec.experts
        return {"scale": 1.0, "per_expert_scale": 1.0, "tid2eid": table}

    def forward(self, x_TD: Tensor, replay_TK: Tensor | None = None) -> tuple[Tensor, Routing]:
        """Returns the weights of each token's experts, and how they were chosen."""
        logits_TE = self.logits(x_TD)
        if self.spec.softplus:
            scores_TE = F.softplus(logits_TE).clamp(min=1e-30).sqrt()  # whose gradient at 0 is infinite
        else:
            scores_TE = logits_TE.sigmoid() if self.spec.sigmoid else logits_TE.softmax(dim=-1)
        experts_TK = self.choose(scores_TE)
        if replay_TK is not None:
            experts_TK = experts_TK.where(replay_TK < 0, replay_TK)
        weights_TK = self.weigh(scores_TE, experts_TK)
        if self.per_expert_scale is not None:
            # An index's gradient would add with atomics, and so not be repeatable. This gather reads no place twice.
            weights_TK = weights_TK * self.per_expert_scale.float().expand_as(scores_TE).gather(1, experts_TK)
        return weights_TK, Routing(logits_TE, scores_TE, experts_TK)

    def logits(self, x_TD: Tensor) -> Tensor:
        if self.scale is not None:
            x_TD = F.rms_norm(x_TD.float(), self.scale.shape, self.scale.float() * x_TD.shape[1] ** -0.5, self.norm_eps)
        logits_TE = wide_linear(x_TD, self.weight)  # in bfloat16, close scores tie and the choice of expert flips
        if self.logit_bias is not None:
            logits_TE = logits_TE + self.logit_bias.float()
        return logits_TE if self.lora is None else logits_TE + self.lora(x_TD.float())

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
        weights_TK = scores_TE.gather(1, experts_TK)
        if self.spec.normalize:
            weights_TK = weights_TK / weights_TK.sum(dim=-1, keepdim=True).clamp(min=1e-20)  # sigmoids can all be 0
        return weights_TK * self.spec.scale
