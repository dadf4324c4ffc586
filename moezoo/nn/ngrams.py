"""Qwen4's hashed n-grams, which a gate lets into each residual stream. Their table stays on the host.

T tokens, U those with any earlier ones, M the longest n-gram, H heads, E a token's rows joined, N streams, D hidden
size, X = N * D, W tokens in the convolution's window.
"""

from collections.abc import Callable
from itertools import accumulate
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.nn.batch import Cache, CacheShape, Context, Sublayer
from moezoo.nn.linear import Linear
from moezoo.nn.past import Kept, Past, cache_for, past_of
from moezoo.nn.recurrent import Convolution
from moezoo.nn.roles import Role
from moezoo.nn.streams import StreamNorm
from moezoo.spec import ModelSpec, NGramSpec

_MIN_SCORE = 1e-6  # under its square root


class NGrams(Sublayer):
    """It reads all the streams, and adds to them."""

    GROUP, PARTS = "ngrams", ("gated", "output")

    def __init__(self, model: ModelSpec, spec: NGramSpec) -> None:
        super().__init__()
        self.spec, self.ple_embedding = spec, HashedEmbedding(model, spec)
        self.key_proj = Linear(spec.size, model.residual_size, role=Role.AUXILIARY)
        self.value_proj = Linear(spec.size, model.hidden_size, role=Role.AUXILIARY)
        self.norm_key, self.norm_query, self.norm_conv = (StreamNorm(model) for _ in range(3))
        self.conv1d = Convolution(model.residual_size, spec.kernel_size, bias=False)
        self.kept_ids = Kept(1, window=spec.longest, dtype=torch.long)
        self.kept_values = Kept(model.residual_size, window=(spec.kernel_size - 1) * spec.longest + 1)

    def prepare(self, context: Context) -> Past:
        return past_of(self, context)

    def new_cache(self, shape: CacheShape) -> Cache:
        return cache_for(self, shape)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # the lookup's shapes depend on the tokens
    def forward(self, x_TX: Tensor, inputs: Past | None = None) -> Tensor:
        past = inputs or self.prepare(Context.of_one_document(x_TX))
        ids_U1, places_TM = past.recent(self.kept_ids, past.context.input_ids_T[:, None])
        rows_TE = self.ple_embedding(ids_U1[places_TM, 0].where(places_TM >= 0, self.spec.stop_token))
        values_TX, normed_TX = self.gated(x_TX, rows_TE.to(x_TX.dtype))
        return self.output(values_TX, *past.recent(self.kept_values, normed_TX))

    def gated(self, x_TX: Tensor, rows_TE: Tensor) -> tuple[Tensor, Tensor]:
        values_TD = self.value_proj(rows_TE)
        products_TX = self.norm_key(self.key_proj(rows_TE)) * self.norm_query(x_TX)
        scores_TN1 = products_TX.unflatten(1, (-1, values_TD.shape[1])).sum(dim=-1, keepdim=True, dtype=torch.float32)
        scores_TN1 = scores_TN1 * values_TD.shape[1] ** -0.5
        gates_TN1 = (scores_TN1.sign() * scores_TN1.abs().clamp(min=_MIN_SCORE).sqrt()).sigmoid()
        values_TX = (gates_TN1.to(x_TX.dtype) * values_TD[:, None]).flatten(1)
        return values_TX, self.norm_conv(values_TX)

    def output(self, values_TX: Tensor, normed_UX: Tensor, places_TW: Tensor) -> Tensor:
        """Adds a convolution whose taps are as far apart as the longest n-gram."""
        taps = zip(places_TW[:, :: self.spec.longest].unbind(1), self.conv1d.by_lag(), strict=True)
        parts = [normed_UX.index_select(0, at.clamp(min=0)) * (at >= 0)[:, None] * tap_X for at, tap_X in taps]
        return values_TX + F.silu(sum(parts[1:], parts[0])).to(values_TX.dtype)


class HashedEmbedding(nn.Module):
    """Each head looks one row up, by the hash of one length of n-gram."""

    def __init__(self, model: ModelSpec, spec: NGramSpec) -> None:
        super().__init__()
        self.spec, draw = spec, Random(spec.head_rows[0])
        self.initial = {
            "layer_multipliers": [draw.randrange(1, 2**63 // model.vocab_size, 2) for _ in range(spec.longest)],
            "ngram_heads_vocab_sizes": list(spec.head_rows),
            "ngram_heads_offsets": list(accumulate(spec.head_rows[:-1], initial=0)),
        }
        self.roles = dict.fromkeys(self.initial, Role.STATE)
        for name, values in self.initial.items():
            self.register_buffer(name, torch.empty(len(values), dtype=torch.long))
        self.shard_rows, size = -(-spec.rows // spec.shards), spec.size // len(spec.head_rows)
        starts = enumerate(range(0, spec.rows, self.shard_rows))
        self.ngram_embedding = nn.ModuleDict(
            {f"shard_{n}": _Shard(min(self.shard_rows, spec.rows - start), size) for n, start in starts}
        )

    def forward(self, ids_TM: Tensor) -> Tensor:
        """Takes each token's id, its parent's and so on. Looking back stops at an earlier `stop_token`."""
        multipliers_M, sizes_H, offsets_H = map(self.get_buffer, self.initial)
        is_stopped_TM = F.pad((ids_TM[:, 1:] == self.spec.stop_token).cumsum(dim=1), (1, 0)) > 0
        terms = (ids_TM.masked_fill(is_stopped_TM, self.spec.stop_token) * multipliers_M).unbind(1)
        hashes = torch.stack(list(accumulate(terms, torch.bitwise_xor))[1:], dim=1)
        rows_TH = hashes.repeat_interleave(len(sizes_H) // hashes.shape[1], dim=1) % sizes_H + offsets_H
        found = self._look_up(rows_TH.flatten().cpu())
        return found.to(ids_TM.device, non_blocking=True).view(len(ids_TM), self.spec.size)

    def _look_up(self, rows: Tensor) -> Tensor:
        rows, order = rows.sort()
        counts = (rows // self.shard_rows).bincount(minlength=len(self.ngram_embedding)).tolist()
        parts = zip(self.ngram_embedding.values(), (rows % self.shard_rows).split(counts), strict=True)
        found = torch.cat([shard(part) for shard, part in parts])
        return found.index_select(0, order.argsort().to(found.device))


class _Shard(nn.Module):
    def __init__(self, rows: int, size: int) -> None:
        super().__init__()
        self.weight, self.roles = nn.Parameter(torch.empty(rows, size)), {"weight": Role.TABLE}
        self.check_file: Callable[[], None] | None = None  # if the weight is a mapping of one

    def forward(self, rows: Tensor) -> Tensor:
        if self.check_file and len(rows):
            self.check_file()
        return F.embedding(rows.to(self.weight.device), self.weight)
