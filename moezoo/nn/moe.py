"""A mixture of experts: route, dispatch, run the experts, and combine.

T tokens, D hidden size, E experts, K experts per token.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from torch import Tensor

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
from moezoo.spec import ModelSpec, MoeSpec

_FLOAT, _INDEX = 4, 8  # bytes


class Route(Protocol):
    """Takes one micro-batch's tokens to their experts, and the results back."""

    experts_TK: Tensor

    def __call__(self, x_TD: Tensor, weights_TK: Tensor, experts: Experts, strategy: str, run: Run) -> Tensor: ...


class LocalRoute:
    """The route when this process holds all the experts. `parallel.experts.AllToAllRoute` is the other."""

    def __init__(self, experts_TK: Tensor) -> None:
        self.experts_TK = experts_TK

    def __call__(self, x_TD: Tensor, weights_TK: Tensor, experts: Experts, strategy: str, run: Run) -> Tensor:
        return experts(x_TD, weights_TK, self.experts_TK, strategy, run)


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

    @property
    def waits_for_sizes(self) -> bool:
        """Whether the host must read how many rows go to each rank or stack, which no compiled region can do."""
        return self.dispatch is not LocalRoute or self.tuned is not None

    def prepare(self, context: Context) -> Call:
        strategy = context.shared(self.spec, partial(self.paths, context))["experts"]
        return Call(middle=partial(self._middle, strategy), choose=self._choose)

    def begin(self, x_TD: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits_TE = self.router(x_TD)
        return x_TD, logits_TE, self.router.score(logits_TE)

    def _choose(self, x_TD: Tensor, logits_TE: Tensor, scores_TE: Tensor) -> Route:
        """Chooses the experts. Recomputed scores could break a tie another way."""
        return self.dispatch(self.router.choose(scores_TE))

    def _middle(
        self, strategy: str, x_TD: Tensor, logits_TE: Tensor, scores_TE: Tensor, route: Route
    ) -> tuple[tuple[Any, ...], Routing]:
        routed_TD = None
        if self.waits_for_sizes:
            weights_TK = self.router.weigh(scores_TE, route.experts_TK)
            routed_TD = route(
                self._for_experts(x_TD), weights_TK, self.experts, strategy, self.tuned or self._run_experts
            )
        return (x_TD, scores_TE, route.experts_TK, strategy, routed_TD), Routing(logits_TE, scores_TE, route.experts_TK)

    def forward(
        self, x_TD: Tensor, scores_TE: Tensor, experts_TK: Tensor, strategy: str, routed_TD: Tensor | None = None
    ) -> Tensor:
        """Runs the chosen experts, unless the middle has had to and gives their output, and adds the shared one."""
        if routed_TD is None:
            weights_TK = self.router.weigh(scores_TE, experts_TK)
            routed_TD = self.experts(self._for_experts(x_TD), weights_TK, experts_TK, strategy)
        return self._add_shared(routed_TD, x_TD)

    def _for_experts(self, x_TD: Tensor) -> Tensor:
        return x_TD

    def _add_shared(self, routed_TD: Tensor, x_TD: Tensor) -> Tensor:
        if self.shared is None:
            return routed_TD
        shared_TD = self.shared(x_TD)
        return routed_TD + (shared_TD if self.shared_gate is None else shared_TD * self.shared_gate(x_TD).sigmoid())

    def paths(self, context: Context) -> dict[str, str]:
        tokens, rank = len(context.batch.positions_T), lora.rank if (lora := self.experts.any_lora) else 0
        place = context.device, context.dtype, self.hidden_size
        return {"experts": paths.pick_experts(*place, self.spec, tokens, rank, context.strategy)}

    def compile_middle(self, compiler: Compiler) -> None:
        self._run_experts = compiler.for_training(run_experts)

    def memory(self, conditions: Conditions) -> Memory:
        size, hidden, width, router = conditions.itemsize, self.hidden_size, self.spec.width, self.spec.router
        received = size * hidden * conditions.all_to_all
        projected = ACTIVATIONS[self.spec.activation].inputs * width
        row = size * projected + received + 4 * _INDEX
        if lora := self.experts.any_lora:  # its x @ A.T, and its dropout's masks
            row += size * 2 * lora.rank + (hidden + width) * bool(lora.dropout)
        shared = (self.shared.memory(conditions).saved if self.shared else 0) + size * hidden * self.spec.shared_gate
        # A GPU's backward pass has all rows' inputs, outputs and gradients at once. A CPU takes an expert at a time.
        working = size * (3 * hidden + 2 * projected + 3 * width if conditions.is_gpu else hidden) + 2 * received
        for_balance_loss = 3 * _FLOAT * router.experts + 2 * _INDEX * router.top_k
        return Memory(router.top_k * row + shared, max(router.top_k * working, 1.5 * shared), for_balance_loss)

    def weight_flops(self) -> float:
        """Counts the active experts. A tuned one replaces a frozen one, and adds only its weights' gradients."""
        routed = matrix_flops(self.experts) + (matrix_flops(self.tuned) / 3 if self.tuned else 0)
        dense = sum(matrix_flops(each) for each in (self.router, self.shared, self.shared_gate) if each)
        return dense + routed * self.spec.router.top_k / self.spec.router.experts
