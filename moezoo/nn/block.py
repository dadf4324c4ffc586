"""One decoder layer: residual sublayers, each with its norms.

A compiled region runs from the `forward` of one sublayer to the `begin` of the next. Between regions sits each
sublayer's `middle`, which cannot be traced or must not be repeated: attention over documents of any length, the choice
of experts, and the all-to-all.

T tokens, D hidden size.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moezoo.nn.linear import RMSNorm
from moezoo.nn.mixers.delta_rule import DeltaRule
from moezoo.nn.mixers.grouped_query import GroupedQueryAttention
from moezoo.nn.mixers.latent import LatentAttention
from moezoo.nn.mixers.mamba import Mamba
from moezoo.nn.mlp import Mlp
from moezoo.nn.moe import Moe
from moezoo.nn.normed_moe import NormedMoe
from moezoo.nn.roles import Role
from moezoo.nn.sublayer import Call, Conditions, Context, Memory, Routing, Sublayer
from moezoo.ops.compiled import Compiler
from moezoo.ops.marks import marked
from moezoo.spec import (
    DeltaRuleSpec,
    GroupedQuerySpec,
    LatentSpec,
    LayerSpec,
    MambaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    NormedMoeSpec,
)

SUBLAYERS: dict[type, Callable[[ModelSpec, Any], Sublayer]] = {
    GroupedQuerySpec: GroupedQueryAttention,
    LatentSpec: LatentAttention,
    DeltaRuleSpec: DeltaRule,
    MambaSpec: Mamba,
    MlpSpec: Mlp,
    MoeSpec: Moe,
    NormedMoeSpec: NormedMoe,
}

Values = tuple[Any, ...]
# A stage is a middle and the region after it. It returns the residual stream, the next inputs, and any routing.
Stage = tuple[Tensor, Values, Routing | None]


class Block(nn.Module):
    def __init__(self, model: ModelSpec, spec: LayerSpec) -> None:
        super().__init__()
        for each in spec.sublayers:
            if each.norm:
                self.add_module(each.norm, RMSNorm(model.hidden_size, model.norm_eps, model.norm_offset))
            self.add_module(each.name, SUBLAYERS[type(each.body)](model, each.body))
            if each.norm_after:
                self.add_module(each.norm_after, RMSNorm(model.hidden_size, model.norm_eps, model.norm_offset))
        self.layer_scalar = nn.Buffer(torch.empty(1)) if spec.scaled else None
        self.roles, self.initial = {"layer_scalar": Role.STATE}, {"layer_scalar": 1.0}
        self.names = tuple((each.norm, each.name, each.norm_after) for each in spec.sublayers)
        self.hidden_size, self.residual_scale = model.hidden_size, model.residual_scale
        self.recompute = "none"
        self.regions: Regions = EAGER

    @property
    def sublayers(self) -> dict[str, Sublayer]:
        return {name: getattr(self, name) for _, name, _ in self.names}

    def prepare(self, context: Context) -> list[Call]:
        return [sublayer.prepare(context) for sublayer in self.sublayers.values()]

    def forward(self, x_TD: Tensor, calls: Sequence[Call]) -> tuple[Tensor, list[Routing]]:
        choices: dict[int, Any] = {}  # by sublayer. They outlive the first pass, for recomputation
        return self._checkpointed(self._all_stages, self.recompute == "full")(x_TD, calls, choices)

    def _all_stages(self, x_TD: Tensor, calls: Sequence[Call], choices: dict[int, Any]) -> tuple[Tensor, list[Routing]]:
        sublayers, routings = list(self.sublayers.values()), []
        with marked(sublayers[0].PROFILE_LABEL):
            inputs = self.regions.first(self, x_TD, calls[0].arguments)
        for index, sublayer in enumerate(sublayers):
            stage = self._last_stage if index == len(calls) - 1 else self._inner_stage
            stage = self._checkpointed(stage, self.recompute == "selective" and sublayer.IS_RECOMPUTED)
            with marked(sublayer.PROFILE_LABEL):
                if (choose := calls[index].choose) is not None:
                    if index not in choices:
                        choices[index] = choose(*inputs)
                    inputs = (*inputs, choices[index])
                x_TD, inputs, routing = stage(index, calls, x_TD, *inputs)
            routings += [] if routing is None else [routing]
        return x_TD, routings

    def _checkpointed(self, function: Callable[..., Any], recompute: bool) -> Callable[..., Any]:
        """With `recompute`, backward calls the function again, instead of keeping its activations."""
        if not (recompute and torch.is_grad_enabled()):
            return function
        _, name, norm_after = self.names[-1]
        last = getattr(self, name)
        if norm_after or not isinstance(last, Sublayer) or torch.compiler.is_compiling():
            return partial(checkpoint, function, use_reentrant=False)
        return partial(
            checkpoint, function, use_reentrant=False, context_fn=lambda: (nullcontext(), last.recomputing())
        )

    def _inner_stage(self, index: int, calls: Sequence[Call], x_TD: Tensor, *inputs: Any) -> Stage:
        outputs, routing = calls[index].middle(*inputs)
        x_TD, inputs = self.regions.between(self, index, x_TD, outputs, calls[index + 1].arguments)
        return x_TD, inputs, routing

    def _last_stage(self, index: int, calls: Sequence[Call], x_TD: Tensor, *inputs: Any) -> Stage:
        outputs, routing = calls[index].middle(*inputs)
        return self.regions.last(self, x_TD, outputs), (), routing

    def _first(self, x_TD: Tensor, arguments: Values) -> Values:
        return self._begin(0, x_TD, arguments)

    def _between(self, index: int, x_TD: Tensor, inputs: Values, arguments: Values) -> tuple[Tensor, Values]:
        x_TD = self._finish(index, x_TD, inputs)
        return x_TD, self._begin(index + 1, x_TD, arguments)

    def _last(self, x_TD: Tensor, inputs: Values) -> Tensor:
        x_TD = self._finish(-1, x_TD, inputs)
        return x_TD if self.layer_scalar is None else x_TD * self.layer_scalar.to(x_TD.dtype)

    def _begin(self, index: int, x_TD: Tensor, arguments: Values) -> Values:
        norm, name, _ = self.names[index]
        return getattr(self, name).begin(getattr(self, norm)(x_TD) if norm else x_TD, *arguments)

    def _finish(self, index: int, x_TD: Tensor, inputs: Values) -> Tensor:
        _, name, norm_after = self.names[index]
        y_TD = getattr(self, name)(*inputs)
        if norm_after:
            y_TD = getattr(self, norm_after)(y_TD)
        # Not add(alpha=...): when the compiler folds that into the GEMM before it, it drops the alpha.
        return x_TD + (y_TD if self.residual_scale == 1 else y_TD * self.residual_scale)

    def memory(self, conditions: Conditions, recompute: str) -> Memory:
        """Returns the bytes that a token leaves for backward, and those that the block needs for a moment."""
        state, each = conditions.itemsize * self.hidden_size, {s: s.memory(conditions) for s in self.sublayers.values()}
        norms = [child for child in self.children() if isinstance(child, RMSNorm)]
        # It saves the input of each norm and of each sublayer. Compiled, the first sublayer's is recomputed.
        own = state * (len(norms) - 1 + len(each) - conditions.compiled)
        own += self.hidden_size * sum(norm.saved_bytes(conditions) for norm in norms)
        everything = own + sum(memory.saved for memory in each.values())
        selective = everything - sum(memory.saved for sublayer, memory in each.items() if sublayer.IS_RECOMPUTED)
        saved = {"none": everything, "selective": selective, "full": 0}[recompute]
        working = everything - saved + max(memory.working for memory in each.values())
        return Memory(saved, working, state + sum(memory.held for memory in each.values()))


class Regions(NamedTuple):
    """The functions of a block that compile whole. The first dimension of each tensor argument is the tokens."""

    first: Callable[..., Any]
    between: Callable[..., Any]
    last: Callable[..., Any]


EAGER = Regions(Block._first, Block._between, Block._last)


def compile_blocks(blocks: Iterable[Block], compiler: Compiler | None = None) -> None:
    """Compiles each region once, for all the layers of one kind and any number of tokens."""
    compiler = compiler or Compiler()
    for block in blocks:
        block.regions = Regions(*map(compiler.for_training, EAGER))
        for sublayer in block.sublayers.values():
            sublayer.compile_middle(compiler)
