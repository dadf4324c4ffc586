"""An indexer picks the blocks of tokens that each query may see. It gets no gradient, and never trains.

T tokens, N finished blocks, W tokens in a block, K picked blocks, D hidden size, C a query latent's size, H heads,
S head size.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.errors import UsageError
from moezoo.kernels import sparse
from moezoo.kernels.gemm import linear
from moezoo.nn.attention import rotate
from moezoo.nn.linear import Linear, RMSNorm
from moezoo.nn.past import Kept, Past
from moezoo.nn.roles import Role
from moezoo.spec import IndexerSpec, ModelSpec, RotarySpec

KEY_NORM_EPS = 1e-6  # fixed by DeepSeek's code, whatever the config says

auxiliary = partial(Linear, role=Role.AUXILIARY)


def pooled(values_NWS: Tensor, gates_NWS: Tensor) -> Tensor:
    """Weights each channel by its own softmax over a block's tokens."""
    return (values_NWS * gates_NWS.softmax(dim=1)).sum(dim=1).to(values_NWS.dtype)


def picked(indexer: "Indexer | None", number: int, x_TD: Tensor, latent_TC: Tensor | None, past: Past) -> Tensor:
    """Returns the choice that the layer of this number makes, which later layers and recomputation only read."""
    choices = past.context.choices
    if number not in choices:
        if indexer is None:
            raise UsageError(f"This layer sees the keys that layer {number} picks, so it cannot be called by itself.")
        if not torch.is_grad_enabled():
            choices.clear()
        with torch.no_grad():
            blocks_TK = indexer(x_TD, latent_TC, past)
        is_small = past.longest // indexer.spec.ratio <= 2**15
        choices[number] = blocks_TK.short() if is_small else blocks_TK  # as it is held until backward
    return choices[number]


class Indexer(nn.Module):
    """A block's score is the sum of `weight * relu(q . k)` over the heads."""

    def __init__(self, spec: IndexerSpec, rotary: RotarySpec | None) -> None:
        super().__init__()
        self.spec, self.rotary, self.kept_keys = spec, rotary, Kept(spec.head_size, ratio=spec.ratio)

    def forward(self, x_TD: Tensor, latent_TC: Tensor | None, past: Past) -> Tensor:
        """Returns the numbers of each token's blocks, [T, K], with -1 for none."""
        q_THS, weights_TH, k_NS = self.project(x_TD, latent_TC, past)
        choose = partial(sparse.choose, top=self.spec.blocks_seen(past.longest), compiled=past.compiled)
        parts = past.candidates(self.kept_keys, past.blocks(self.kept_keys, k_NS))
        return torch.cat([choose(q_THS[rows], weights_TH[rows], keys, blocks) for rows, keys, blocks in parts])

    def project(self, x_TD: Tensor, latent_TC: Tensor | None, past: Past) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries, the heads' weights in float32, and the key of each finished block."""
        raise NotImplementedError

    def rotated(self, q_THS: Tensor, k_NS: Tensor, past: Past) -> tuple[Tensor, Tensor]:
        if self.rotary is None:
            return q_THS, k_NS
        turn = partial(rotate, adjacent=self.spec.adjacent)
        return turn(q_THS, *past.rope(self.rotary)), turn(k_NS[:, None], *past.rope(self.rotary, self.spec.ratio))[:, 0]


class LatentIndexer(Indexer):
    """DeepSeek-V3.2's has queries from attention's own latent. GLM-5.3-Flash also pools its keys."""

    def __init__(self, model: ModelSpec, spec: IndexerSpec, query_rank: int) -> None:
        super().__init__(spec, model.rotary)
        hidden, size = model.hidden_size, spec.head_size
        self.wq_b, self.weights_proj = auxiliary(query_rank, spec.heads * size), auxiliary(hidden, spec.heads)
        self.wk, self.k_norm = auxiliary(hidden, size), _LayerNorm(size, KEY_NORM_EPS)
        if spec.pools:
            self.index_kpool_compress_gate = nn.Parameter(torch.empty(size, hidden))
            self.index_kpool_compress_ape = nn.Parameter(torch.empty(spec.ratio, size))
            self.roles = dict.fromkeys(("index_kpool_compress_gate", "index_kpool_compress_ape"), Role.AUXILIARY)
            self.kept_tokens = Kept(2 * size, window=spec.ratio)

    def project(self, x_TD: Tensor, latent_TC: Tensor | None, past: Past) -> tuple[Tensor, Tensor, Tensor]:
        k = self.k_norm(self.wk(x_TD))
        if self.spec.pools:
            both = torch.cat([k, linear(x_TD, self.index_kpool_compress_gate)], dim=-1)
            k_NWS, gates_NWS = past.members(self.kept_tokens, both, self.spec.ratio)[0].chunk(2, dim=-1)
            k = pooled(k_NWS, gates_NWS.float() + self.index_kpool_compress_ape)
        q_THS, k_NS = self.rotated(self.wq_b(latent_TC).unflatten(1, (self.spec.heads, -1)), k, past)
        return q_THS, self.weights_proj(x_TD).float(), k_NS


class MeanIndexer(Indexer):
    """Qwen4's has heads that count alike, and the mean of a block's keys."""

    def __init__(self, model: ModelSpec, spec: IndexerSpec) -> None:
        super().__init__(spec, model.rotary)
        self.index_qk_proj = auxiliary(model.hidden_size, (spec.heads + 1) * spec.head_size)
        self.q_layernorm, self.k_layernorm = (RMSNorm(spec.head_size, model.norm_eps, model.norm_offset) for _ in "qk")
        self.kept_tokens = Kept(spec.head_size, window=spec.ratio)

    def project(self, x_TD: Tensor, latent_TC: Tensor | None, past: Past) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.index_qk_proj(x_TD).unflatten(1, (-1, self.spec.head_size))
        k_NS = past.members(self.kept_tokens, heads[:, -1], self.spec.ratio)[0].mean(dim=1)
        q_THS, k_NS = self.rotated(self.q_layernorm(heads[:, :-1]), self.k_layernorm(k_NS), past)
        return q_THS, q_THS.new_ones(q_THS.shape[:2], dtype=torch.float32), k_NS


class _LayerNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = nn.Parameter(torch.empty(size)), nn.Parameter(torch.empty(size)), eps
        self.roles, self.initial = dict.fromkeys(("weight", "bias"), Role.NORM), {"weight": 1.0}

    def forward(self, x_TS: Tensor) -> Tensor:
        return F.layer_norm(x_TS.float(), x_TS.shape[1:], self.weight.float(), self.bias.float(), self.eps).to(
            x_TS.dtype
        )
