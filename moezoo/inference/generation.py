"""Decoding, one token at a time.  B rows, L the prompt's length, R rows still growing, V vocab."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from moezoo.errors import UsageError
from moezoo.nn.batch import Batch, unpad
from moezoo.nn.decoder import Decoder, unwrap
from moezoo.nn.sublayer import Decoding
from moezoo.ops.gemm import linear
from moezoo.ops.loss import capped
from moezoo.weights.stopping import generation_config, stop_tokens


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, int | float) and 0 <= self.temperature < float("inf")):
            raise UsageError(f"temperature must be a number that is not negative, not {self.temperature!r}.")
        if not (isinstance(self.top_p, int | float) and 0 < self.top_p <= 1):
            raise UsageError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        if not (self.seed is None or (isinstance(self.seed, int) and 0 <= self.seed < 2**63)):
            raise UsageError(f"seed must be a whole number that is not negative, not {self.seed!r}.")

    def choose(self, logits_RV: Tensor, generator: torch.Generator | None) -> Tensor:
        if not self.temperature:
            return logits_RV.argmax(dim=-1)
        chances_RV = (logits_RV / self.temperature).softmax(dim=-1)
        if self.top_p < 1:
            sorted_RV, order_RV = chances_RV.sort(descending=True)
            chances_RV.scatter_(1, order_RV, sorted_RV * (sorted_RV.cumsum(dim=-1) - sorted_RV < self.top_p))
        return chances_RV.multinomial(1, generator=generator).flatten()


@torch.no_grad()
def generate(
    model: nn.Module,
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None = None,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
) -> Tensor:
    """Returns the prompt and new tokens, greedy at temperature 0. A row ends at the checkpoint's stop tokens.

    Sampling draws from the likeliest tokens that together reach `top_p`, with torch's global generator unless given a
    `seed`. Rows that end early are filled with the padding token.
    """
    decoder, sampling = unwrap(model), Sampling(temperature, top_p, seed)
    if not (isinstance(max_new_tokens, int) and max_new_tokens >= 0):
        raise UsageError("max_new_tokens must be a whole number that is not negative.")
    if any(isinstance(module, FSDPModule) for module in decoder.modules()):
        raise UsageError("A sharded model cannot generate. Save it, and load the result in one process.")
    batch, was_training = prompts(decoder, input_ids, attention_mask), decoder.training
    try:
        columns = [column.to(input_ids) for column in islice(decode(decoder.eval(), batch, sampling), max_new_tokens)]
    finally:
        decoder.train(was_training)
    return torch.column_stack([input_ids, *columns])


def prompts(model: Decoder, input_ids: Tensor, attention_mask: Tensor | None = None) -> Batch:
    batch, _ = unpad(model.spec.vocab_size, input_ids, attention_mask)
    if len(batch.lengths) < len(input_ids):
        raise UsageError("A prompt is empty. Each row needs at least one token.")
    return batch


@torch.inference_mode()
def decode(model: Decoder, batch: Batch, sampling: Sampling) -> Iterator[Tensor]:
    """Yields the next token of every row, until all have ended."""
    settings = generation_config(model.metadata.files, model.metadata.config)
    stops_S = torch.tensor(stop_tokens(settings), dtype=torch.long)
    padding = settings.get("pad_token_id")
    if padding is None:
        padding = int(stops_S[0]) if len(stops_S) else 0
    generator = None if sampling.seed is None else torch.Generator(model.device).manual_seed(sampling.seed)
    lengths_B, head_VD, caches = torch.tensor(batch.lengths), model.patched_head(), model.new_caches()
    growing_R = torch.arange(len(lengths_B))
    while len(growing_R):
        hidden, _ = model.hidden_states(batch.to(model.device), Decoding(caches, growing_R.tolist()))
        logits_RV = linear(hidden[torch.tensor(batch.lengths).cumsum(dim=0) - 1], head_VD).float()
        chosen_R = sampling.choose(capped(logits_RV, model.spec.logit_cap), generator).cpu()
        yield torch.full_like(lengths_B, padding).index_put_((growing_R,), chosen_R)
        goes_on_R = ~torch.isin(chosen_R, stops_S)
        growing_R = growing_R[goes_on_R]
        batch = replace(Batch.pack(chosen_R[goes_on_R], None, [1] * len(growing_R)), positions_T=lengths_B[growing_R])
        lengths_B += 1
