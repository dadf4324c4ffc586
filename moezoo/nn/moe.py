"""A mixture of experts: route, dispatch, run the experts, and combine.

T tokens, D hidden size, E experts, K experts per token.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from moezoo.experts import by_token
from moezoo.nn import paths
from moezoo.nn.experts import Experts, Run, run_experts
from moezoo.nn.linear import Linear
from moezoo.nn.mlp import Mlp
from moezoo.nn.patch import TunedExperts
from moezoo.nn.roles import Role
from moezoo.nn.router import Router
from moezoo.nn.sublayer import Call, Conditions, Context, Memory, Routing, Sublayer, matrix_flops
from moezoo.ops.activations import ACTIVATIONS
from moezoo.ops.compiled import Compiler
from moezoo.ops.marks import EXPERTS
from moezoo.ops.recomputing import output_unwanted
from moezoo.spec import ModelSpec, MoeSpec
from moezoo.storage import MULTIPLIED

_FLOAT, _INDEX = 4, 8  # bytes
RECEIVED_SHARE = 0.75  # tokens that arrive for each row. 8 ranks and top 6 give this; fewer ranks or a larger K less

Meanwhile = Callable[[], Tensor | None]


class Route(Protocol):
    """Takes one micro-batch's tokens to their experts, and the results back."""

    experts_TK: Tensor

    def __call__(
        self, x_TD: Tensor, weights_TK: Tensor, experts: Experts, strategy: str, run: Run, meanwhile: Meanwhile
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the experts' output, and the result of `meanwhile`, which runs while the tokens travel."""


class LocalRoute:
    """The route when this process holds all the experts. `parallel.experts.AllToAllRoute` is the other."""

    def __init__(self, experts_TK: Tensor) -> None:
        self.experts_TK = experts_TK

    def __call__(
        self, x_TD: Tensor, weights_TK: Tensor, experts: Experts, strategy: str, run: Run, meanwhile: Meanwhile
    ) -> tuple[Tensor, Tensor | None]:
        return experts(x_TD, weights_TK, self.experts_TK, strategy, run), meanwhile()


class Moe(Sublayer):
    GROUP, PROFILE_LABEL, IS_RECOMPUTED = "mlp", EXPERTS, True  # the group is that of its shared expert

    def __init__(self, model: ModelSpec, spec: MoeSpec) -> None:
        super().__init__()
        self.spec, self.hidden_size = spec, model.hidden_size
        self.router = Router(model.hidden_size, spec.router)
        self.experts = Experts(model.hidden_size, spec)
        self.tuned: TunedExperts | None = None
        self.shared = Mlp(model, spec.shared) if spec.shared else None
        self.shared_gate = Linear(model.hidden_size, 1, role=Role.GATE) if spec.shared_gate else None
        self.dispatch: Callable[[Tensor], Route] = LocalRoute
        self._run_experts: Run = run_experts
        self._run_shared: Callable[..., Tensor] = type(self)._shared_output

    @property
    def waits_for_sizes(self) -> bool:
        """Whether the host must read how many rows go to each rank or stack, which no compiled region can do."""
        return self.dispatch is not LocalRoute or self.tuned is not None

    def prepare(self, context: Context) -> Call:
        strategy = context.shared(self.spec, partial(self.paths, context))["experts"]
        return Call(middle=partial(self._middle, strategy), choose=partial(self._choose, context.replayed.get(self)))

    def begin(self, x_TD: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits_TE = self.router(x_TD)
        return x_TD, logits_TE, self.router.score(logits_TE)

    def _choose(self, given_TK: Tensor | None, x_TD: Tensor, logits_TE: Tensor, scores_TE: Tensor) -> Route:
        """Chooses the experts. Recomputed scores could break a tie another way."""
        experts_TK = self.router.choose(scores_TE)
        return self.dispatch(experts_TK if given_TK is None else experts_TK.where(given_TK < 0, given_TK))

    def _middle(
        self, strategy: str, x_TD: Tensor, logits_TE: Tensor, scores_TE: Tensor, route: Route
    ) -> tuple[tuple[Any, ...], Routing]:
        outputs: tuple[Tensor | None, ...] = ()
        if self.waits_for_sizes:
            weights_TK, run = self.router.weigh(scores_TE, route.experts_TK), self.tuned or self._run_experts
            shared = partial(self._run_shared, self, x_TD) if self.shared else lambda: None
            outputs = route(self._for_experts(x_TD), weights_TK, self.experts, strategy, run, shared)
        return (x_TD, scores_TE, route.experts_TK, strategy, *outputs), Routing(logits_TE, scores_TE, route.experts_TK)

    def forward(
        self,
        x_TD: Tensor,
        scores_TE: Tensor,
        experts_TK: Tensor,
        strategy: str,
        routed_TD: Tensor | None = None,
        shared_TD: Tensor | None = None,
    ) -> Tensor:
        """Runs the chosen experts and the shared one, unless the middle has had to and gives their outputs."""
        if routed_TD is None:
            weights_TK = self.router.weigh(scores_TE, experts_TK)
            routed_TD = self.experts(self._for_experts(x_TD), weights_TK, experts_TK, strategy)
            shared_TD = None if self.shared is None else self._shared_output(x_TD)
        routed_TD = self._from_experts(routed_TD)
        return routed_TD if shared_TD is None else routed_TD + shared_TD

    def _for_experts(self, x_TD: Tensor) -> Tensor:
        return x_TD

    def _from_experts(self, routed_TD: Tensor) -> Tensor:
        return routed_TD

    def _shared_output(self, x_TD: Tensor) -> Tensor:
        assert self.shared is not None
        shared_TD = self.shared(x_TD)
        return shared_TD if self.shared_gate is None else shared_TD * self.shared_gate(x_TD).sigmoid()

    def recomputing(self) -> AbstractContextManager[None]:
        """Skips the down projection, unless a user's hook could make the gradient depend on its output."""
        is_hooked = self._forward_hooks or (self.experts._forward_hooks and not self.waits_for_sizes)
        return nullcontext() if is_hooked else output_unwanted()

    def paths(self, context: Context) -> dict[str, str]:
        rounds = context.may_compile and torch.is_grad_enabled() and self.experts.storage in MULTIPLIED
        tokens, rank = len(context.batch.positions_T), lora.rank if (lora := self.experts.any_lora) else 0
        place = context.device, context.dtype, self.hidden_size
        return {"experts": paths.pick_experts(*place, self.spec, tokens, rank, context.strategy, rounds)}

    def compile_middle(self, compiler: Compiler) -> None:
        self._run_experts = compiler.for_training(run_experts)
        self._run_shared = compiler.for_training(type(self)._shared_output)

    def memory(self, conditions: Conditions) -> Memory:
        size, hidden, width, router = conditions.itemsize, self.hidden_size, self.spec.width, self.spec.router
        received = size * hidden * conditions.all_to_all * RECEIVED_SHARE
        projected = ACTIVATIONS[self.spec.activation].inputs * width
        row = size * projected + received + 4 * _INDEX
        if lora := self.experts.any_lora:  # its x @ A.T, and its dropout's masks
            row += size * 2 * lora.rank + (hidden + width) * bool(lora.dropout)
            if conditions.is_gpu and not lora.dropout and by_token.pays(router.experts, lora.rank, router.top_k, size):
                row += size * router.experts * lora.rank / router.top_k * (not conditions.all_to_all)
        shared = (self.shared.memory(conditions).saved if self.shared else 0) + size * hidden * self.spec.shared_gate
        # A backward pass has all rows' inputs, outputs and gradients at once, unless it takes an expert at a time.
        at_once = conditions.is_gpu or self.experts.storage in MULTIPLIED
        working = size * (3 * hidden + 2 * projected + 3 * width if at_once else hidden) + 2 * received
        for_balance_loss = 3 * _FLOAT * router.experts + 2 * _INDEX * router.top_k
        return Memory(router.top_k * row + shared, max(router.top_k * working, 1.5 * shared), for_balance_loss)

    def weight_flops(self) -> float:
        """Counts the active experts. A tuned one replaces a frozen one, and adds only its weights' gradients."""
        routed = matrix_flops(self.experts) + (matrix_flops(self.tuned) / 3 if self.tuned else 0)
        dense = sum(matrix_flops(each) for each in (self.router, self.shared, self.shared_gate) if each)
        return dense + routed * self.spec.router.top_k / self.spec.router.experts
