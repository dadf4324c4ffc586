"""Decoding, one token at a time.  B rows, L the prompt's length, R rows still growing, V vocab."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from moezoo.errors import UsageError
from moezoo.nn.batch import Batch, unpad
from moezoo.nn.decoder import Decoder, unwrap
from moezoo.ops.attention import KeyValueCache
from moezoo.ops.gemm import linear
from moezoo.weights.stopping import generation_config, stop_tokens


@torch.no_grad()
def generate(
    model: nn.Module,
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None = None,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
) -> Tensor:
    """The prompt followed by new tokens, greedy at temperature 0. A row ends at the checkpoint's stop tokens.

    Rows that end early are filled with the padding token.
    """
    decoder = unwrap(model)
    if not (isinstance(max_new_tokens, int) and max_new_tokens >= 0 and temperature >= 0):
        raise UsageError("max_new_tokens must be a whole number, and neither it nor temperature can be negative.")
    if any(isinstance(module, FSDPModule) for module in decoder.modules()):
        raise UsageError("A sharded model cannot generate. Save it, and load the result in one process.")
    batch, _ = unpad(decoder.spec.vocab_size, input_ids, attention_mask)
    if len(batch.lengths) < len(input_ids):
        raise UsageError("A prompt is empty. Each row needs at least one token.")
    was_training = decoder.training
    try:
        steps = _decode(decoder.eval(), batch, temperature)
        columns = [column.to(input_ids) for _, column in zip(range(max_new_tokens), steps, strict=False)]
    finally:
        decoder.train(was_training)
    return torch.column_stack([input_ids, *columns])


def _decode(model: Decoder, batch: Batch, temperature: float) -> Iterator[Tensor]:
    """Yields the next token of every row, until all have ended."""
    settings = generation_config(model.origin.files, model.origin.config)
    stops_S = torch.tensor(stop_tokens(settings), dtype=torch.long)
    padding = settings.get("pad_token_id")
    if padding is None:
        padding = int(stops_S[0]) if len(stops_S) else 0
    caches = [KeyValueCache(layer.attention.window) for layer in model.spec.layers]
    lengths_B = torch.tensor(batch.lengths)
    growing_R = torch.arange(len(lengths_B))
    while len(growing_R):
        new_lengths = dict(zip(growing_R.tolist(), batch.lengths, strict=True))
        hidden, _ = model.hidden_states(batch.to(model.device), [cache.extend(new_lengths) for cache in caches])
        logits_RV = linear(hidden[torch.tensor(batch.lengths).cumsum(dim=0) - 1], model.head_VD).float()
        if temperature:
            chosen_R = (logits_RV / temperature).softmax(dim=-1).multinomial(1).flatten().cpu()
        else:
            chosen_R = logits_RV.argmax(dim=-1).cpu()
        yield torch.full_like(lengths_B, padding).index_put_((growing_R,), chosen_R)
        goes_on_R = ~torch.isin(chosen_R, stops_S)
        growing_R = growing_R[goes_on_R]
        batch = replace(Batch.pack(chosen_R[goes_on_R], None, [1] * len(growing_R)), positions_T=lengths_B[growing_R])
        lengths_B += 1
