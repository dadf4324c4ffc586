"""One decoder layer, cut into regions that compile whole.

Between the regions sit what cannot be traced, or must not be recomputed: attention over documents of any length, the
choice of experts, and the way to experts on other ranks.

T tokens, D hidden size, H heads, V value size, E experts, K experts per token.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moezoo.nn.attention import GroupedQueryAttention, LatentAttention, OverLatents
from moezoo.nn.feed_forward import Mlp, Moe, run_experts
from moezoo.nn.linear import RMSNorm
from moezoo.ops.attention import Attend
from moezoo.ops.compiled import Compiler
from moezoo.spec import LatentSpec, LayerSpec, ModelSpec, MoeSpec


class Routing(NamedTuple):
    logits_TE: Tensor
    scores_TE: Tensor
    experts_TK: Tensor


class Block(nn.Module):
    def __init__(self, model: ModelSpec, spec: LayerSpec) -> None:
        super().__init__()
        hidden, attention, feed_forward = model.hidden_size, spec.attention, spec.feed_forward
        self.input_layernorm = RMSNorm(hidden, model.norm_eps)
        self.self_attn = (
            LatentAttention(hidden, attention)
            if isinstance(attention, LatentSpec)
            else GroupedQueryAttention(hidden, attention, model.norm_eps)
        )
        self.post_attention_layernorm = RMSNorm(hidden, model.norm_eps)
        self.mlp = Moe(hidden, feed_forward) if isinstance(feed_forward, MoeSpec) else Mlp(hidden, feed_forward)
        self.residual_scale = model.residual_scale
        self.recompute = "none"
        self.training_regions: Regions = EAGER

    def forward(
        self, x_TD: Tensor, cos: Tensor, sin: Tensor, attend: Attend | OverLatents, strategy: str
    ) -> tuple[Tensor, Routing | None]:
        # Only passes that train are compiled: another set of graphs would cost evaluation more than it gains.
        regions, recompute = (self.training_regions, self.recompute) if torch.is_grad_enabled() else (EAGER, "none")
        kept: list[Any] = []  # outlives the first pass, as recomputed scores may break a tie another way

        def feed_forward(x_TD: Tensor, normed_TD: Tensor, scores_TE: Tensor | None) -> Tensor:
            if not isinstance(self.mlp, Moe) or scores_TE is None:
                return regions.feed_forward(self, x_TD, normed_TD)
            experts_TK, route = kept
            if route is None and self.mlp.tuned is None:
                return regions.feed_forward(self, x_TD, normed_TD, scores_TE, experts_TK, strategy)
            weights_TK, run = self.mlp.router.weigh(scores_TE, experts_TK), self.mlp.tuned or regions.experts
            if route is None:
                routed_TD = self.mlp.experts(normed_TD, weights_TK, experts_TK, strategy, run)
            else:
                routed_TD = route(normed_TD, weights_TK, strategy, run)
            return regions.after_experts(self, x_TD, normed_TD, routed_TD)

        def run(x_TD: Tensor) -> tuple[Tensor, Routing | None]:
            if isinstance(attend, OverLatents):
                assert isinstance(self.self_attn, LatentAttention)
                heads_THV = self.self_attn.heads_from_latents(self.input_layernorm(x_TD), cos, sin, attend)
            else:
                q, k, v = regions.before_attention(self, x_TD, cos, sin)
                heads_THV = attend(q, k, v, self.self_attn.spec.scale)
            x_TD, normed_TD, logits_TE, scores_TE = regions.after_attention(self, x_TD, heads_THV)
            if isinstance(self.mlp, Moe) and not kept:
                experts_TK = self.mlp.router.choose(scores_TE)
                kept.extend([experts_TK, self.mlp.dispatcher(experts_TK) if self.mlp.dispatcher else None])
            x_TD = _call(feed_forward, x_TD, normed_TD, scores_TE, again=recompute == "selective")
            return x_TD, Routing(logits_TE, scores_TE, kept[0]) if kept else None

        return _call(run, x_TD, again=recompute == "full")

    def before_attention(self, x_TD: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.self_attn(self.input_layernorm(x_TD), cos, sin)

    def after_attention(self, x_TD: Tensor, heads_THV: Tensor) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        x_TD = self._onto_residual(x_TD, self.self_attn.o_proj(heads_THV.flatten(1)))
        normed_TD = self.post_attention_layernorm(x_TD)
        if not isinstance(self.mlp, Moe):
            return x_TD, normed_TD, None, None
        logits_TE = self.mlp.router(normed_TD)
        return x_TD, normed_TD, logits_TE, self.mlp.router.score(logits_TE)

    def feed_forward(self, x_TD: Tensor, normed_TD: Tensor, *routing: Any) -> Tensor:
        return self._onto_residual(x_TD, self.mlp(normed_TD, *routing))

    def after_experts(self, x_TD: Tensor, normed_TD: Tensor, routed_TD: Tensor) -> Tensor:
        assert isinstance(self.mlp, Moe)
        return self._onto_residual(x_TD, self.mlp.add_shared(normed_TD, routed_TD))

    def _onto_residual(self, x_TD: Tensor, y_TD: Tensor) -> Tensor:
        # Not add(alpha=...): when the compiler folds that into the GEMM before it, it drops the alpha.
        return x_TD + (y_TD if self.residual_scale == 1 else y_TD * self.residual_scale)


class Regions(NamedTuple):
    """Functions of tensors whose first dimension is the tokens."""

    before_attention: Callable[..., Any]
    after_attention: Callable[..., Any]
    feed_forward: Callable[..., Any]
    experts: Callable[..., Any]  # with an all-to-all or tuned experts, this and the next take the place of feed_forward
    after_experts: Callable[..., Any]


EAGER = Regions(Block.before_attention, Block.after_attention, Block.feed_forward, run_experts, Block.after_experts)


def compile_blocks(blocks: Iterable[Block], compiler: Compiler | None = None) -> None:
    """Each region compiles once, for all the layers of one kind and any number of tokens."""
    regions = Regions(*map((compiler or Compiler()).by_row, EAGER))
    for block in blocks:
        block.training_regions = regions


def _call(function: Callable[..., Any], *inputs: Any, again: bool) -> Any:
    """With `again`, backward calls the function once more instead of keeping its activations."""
    return checkpoint(function, *inputs, use_reentrant=False) if again else function(*inputs)
