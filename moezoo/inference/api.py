"""`generate` for a caller in Python: padded tensors in and out."""

import torch
from torch import Tensor, nn

from moezoo.errors import UsageError
from moezoo.hf.source import generation_config, stop_tokens
from moezoo.inference.generate import Sampling, decode
from moezoo.nn.batch import unpad
from moezoo.nn.decoder import Decoder, unwrap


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
    `seed`. Rows that end early are filled with the padding token. Every rank of a sharded model calls it, with
    prompts of its own.
    """
    decoder, sampling = unwrap(model), Sampling(temperature, top_p, seed)
    if not (isinstance(max_new_tokens, int) and max_new_tokens >= 0):
        raise UsageError("max_new_tokens must be a whole number that is not negative.")
    settings = generation_config(decoder.metadata.files, decoder.metadata.config)
    prompts, stops = unpadded(decoder, input_ids, attention_mask), stop_tokens(settings)
    answers, was_training = [list[int]() for _ in prompts], decoder.training
    try:
        for token in decode(decoder.eval(), prompts, sampling, max_new_tokens=max_new_tokens, stops=stops):
            answers[token.prompt].append(token.id)
    finally:
        decoder.train(was_training)
    padding = next(token for token in (settings.get("pad_token_id"), *stops, 0) if token is not None)
    width = max(map(len, answers), default=0)
    filled = input_ids.new_tensor([answer + [padding] * (width - len(answer)) for answer in answers])
    return torch.cat([input_ids, filled.view(len(answers), width)], dim=1)


def unpadded(model: Decoder, input_ids: Tensor, attention_mask: Tensor | None = None) -> list[list[int]]:
    """Checks a caller's prompts, and returns the tokens of each."""
    batch, _ = unpad(model.spec.vocab_size, input_ids, attention_mask)
    if len(batch.lengths) < len(input_ids):
        raise UsageError("A prompt is empty. Each row needs at least one token.")
    return [ids.tolist() for ids in batch.input_ids_T[: batch.tokens].split(list(batch.lengths))]
