"""One decoder layer, cut into three regions that compile whole.

Between the regions sit what cannot be traced, or must not be recomputed: attention over documents of any length, and
the choice of experts.  T tokens, D hidden size, H heads, V value size, E experts, K experts per token.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moezoo.nn.attention import GroupedQueryAttention, LatentAttention
from moezoo.nn.feed_forward import Mlp, Moe
from moezoo.nn.linear import RMSNorm
from moezoo.ops.attention import Attend
from moezoo.ops.compiled import compile_by_row
from moezoo.spec import LatentSpec, LayerSpec, ModelSpec, MoeSpec


class Routing(NamedTuple):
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
            else GroupedQueryAttention(hidden, attention)
        )
        self.post_attention_layernorm = RMSNorm(hidden, model.norm_eps)
        self.mlp = Moe(hidden, feed_forward) if isinstance(feed_forward, MoeSpec) else Mlp(hidden, feed_forward)
        self.residual_scale = model.residual_scale
        self.recompute = "none"
        self.training_regions: Regions = EAGER

    def forward(
        self, x_TD: Tensor, cos: Tensor, sin: Tensor, attend: Attend, strategy: str
    ) -> tuple[Tensor, Routing | None]:
        # Only passes that train are compiled: another set of graphs would cost evaluation more than it gains.
        regions, recompute = (self.training_regions, self.recompute) if torch.is_grad_enabled() else (EAGER, "none")
        choice: list[Tensor] = []  # outlives the first pass, as recomputed scores may break a tie another way

        def run(x_TD: Tensor) -> tuple[Tensor, Routing | None]:
            q, k, v = regions.before_attention(self, x_TD, cos, sin)
            heads_THV = attend(q, k, v, self.self_attn.spec.scale)
            x_TD, normed_TD, scores_TE = regions.after_attention(self, x_TD, heads_THV)
            routing = None
            if isinstance(self.mlp, Moe):
                if not choice:
                    choice.append(self.mlp.router.choose(scores_TE))
                routing = Routing(scores_TE, choice[0])
            inputs = (self, x_TD, normed_TD, *((*routing, strategy) if routing else ()))
            return _call(regions.feed_forward, *inputs, again=recompute == "selective"), routing

        return _call(run, x_TD, again=recompute == "full")

    def before_attention(self, x_TD: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.self_attn(self.input_layernorm(x_TD), cos, sin)

    def after_attention(self, x_TD: Tensor, heads_THV: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x_TD = self._onto_residual(x_TD, self.self_attn.o_proj(heads_THV.flatten(1)))
        normed_TD = self.post_attention_layernorm(x_TD)
        return x_TD, normed_TD, self.mlp.router(normed_TD) if isinstance(self.mlp, Moe) else None

    def feed_forward(self, x_TD: Tensor, normed_TD: Tensor, *routing: Any) -> Tensor:
        return self._onto_residual(x_TD, self.mlp(normed_TD, *routing))

    def _onto_residual(self, x_TD: Tensor, y_TD: Tensor) -> Tensor:
        # Not add(alpha=...): when the compiler folds that into the GEMM before it, it drops the alpha.
        return x_TD + (y_TD if self.residual_scale == 1 else y_TD * self.residual_scale)


class Regions(NamedTuple):
    """Functions of a block and of tensors whose first dimension is the tokens."""

    before_attention: Callable[..., Any]
    after_attention: Callable[..., Any]
    feed_forward: Callable[..., Any]


EAGER = Regions(Block.before_attention, Block.after_attention, Block.feed_forward)


def compile_blocks(blocks: Iterable[Block]) -> None:
    """Each region compiles once, for all the layers of one kind and any number of tokens."""
    regions = Regions(*map(compile_by_row, EAGER))
    for block in blocks:
        block.training_regions = regions


def _call(function: Callable[..., Any], *inputs: Any, again: bool) -> Any:
    """With `again`, backward calls the function once more instead of keeping its activations."""
    return checkpoint(function, *inputs, use_reentrant=False) if again else function(*inputs)
