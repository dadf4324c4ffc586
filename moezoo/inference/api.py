"""Generating for a caller in Python: padded tensors in and out.  B prompts, R those still growing, V vocab."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from moezoo.arguments import is_neutral, refuse_others
from moezoo.console import warn
from moezoo.errors import UsageError
from moezoo.hf.source import generation_config, stop_tokens
from moezoo.inference.generate import Sampling, decode
from moezoo.nn.decoder import Decoder, unwrap
from moezoo.nn.padded import unpad

# Settings of `transformers` that change the result and are not implemented, each with the value that turns it off.
_OFF: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_p", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("return_dict_in_generate", "token_healing"), False),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "max_time")),
    **dict.fromkeys(("top_h", "penalty_alpha", "dola_layers", "force_words_ids", "watermarking_config")),
}
_WITHOUT_EFFECT = ("use_cache", "bos_token_id")  # on the tokens that follow a prompt
_USUAL_TOP_K, _USUAL_NEW_TOKENS = 50, 20  # in `transformers`


@dataclass(frozen=True)
class _Settings:
    """How the answers are chosen and ended, beside `Sampling`."""

    max_new_tokens: int
    min_new_tokens: int = 0
    top_k: int = 0
    repetition_penalty: float = 1.0
    num_return_sequences: int = 1
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        for name, least in {"max_new_tokens": 0, "min_new_tokens": 0, "top_k": 0, "num_return_sequences": 1}.items():
            if not (isinstance(value := getattr(self, name), int) and value >= least):
                raise UsageError(f"{name} must be a whole number that is at least {least}, not {value!r}.")
        if not (isinstance(self.repetition_penalty, int | float) and 0 < self.repetition_penalty < math.inf):
            raise UsageError(f"repetition_penalty must be a number above 0, not {self.repetition_penalty!r}.")
        if not isinstance(self.pad_token_id, int | None):
            raise UsageError(f"pad_token_id must be a token id, not {self.pad_token_id!r}.")

    @property
    def stops(self) -> list[int]:
        return stop_tokens(vars(self))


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
    decoder = unwrap(model)
    stored = generation_config(decoder.metadata.files, decoder.metadata.config)
    settings = _Settings(max_new_tokens, eos_token_id=stop_tokens(stored), pad_token_id=stored.get("pad_token_id"))
    return _generate(decoder, input_ids, attention_mask, Sampling(temperature, top_p, seed), settings)


def generate_as_configured(
    model: Decoder, input_ids: Tensor, *, attention_mask: Tensor | None = None, seed: int | None = None, **given: Any
) -> Tensor:
    """Generates as `transformers` does: an argument overrules generation_config.json, and None turns a setting off."""
    own = [field.name for field in fields(_Settings)]
    taken = (*own, "do_sample", "temperature", "top_p", "max_length", *_WITHOUT_EFFECT)
    refuse_others("generate", {name: value for name, value in given.items() if name not in taken}, _OFF)
    unpad(model.spec.vocab_size, input_ids, attention_mask)
    chosen = _over_stored(model, given)
    if "max_new_tokens" not in chosen:
        chosen["max_new_tokens"] = _new_tokens(chosen.get("max_length"), input_ids.shape[1])
    elif given.get("max_length") is not None:
        warn(f"max_new_tokens is {chosen['max_new_tokens']}, so max_length will not apply.")
    sampling = Sampling(chosen.get("temperature", 1.0), chosen.get("top_p", 1.0), seed)
    if not chosen.get("do_sample"):
        sampling, chosen["top_k"] = Sampling(), 0
        if chosen.get("num_return_sequences", 1) != 1:
            raise UsageError("num_return_sequences needs do_sample=True, as greedy answers would all be the same.")
        unused = [name for name in ("temperature", "top_p", "top_k") if given.get(name)]
        if unused and "do_sample" not in given:
            warn(f"generate is greedy without do_sample=True, so {' and '.join(unused)} will not apply.")
    settings = _Settings(**{name: chosen[name] for name in own if name in chosen})
    if attention_mask is None and (padding := settings.pad_token_id) is not None and padding not in settings.stops:
        attention_mask = input_ids != padding
    return _generate(model, input_ids, attention_mask, sampling, settings)


def _over_stored(model: Decoder, given: Mapping[str, Any]) -> dict[str, Any]:
    stored = generation_config(model.metadata.files, model.metadata.config)
    for name, off in _OFF.items():
        if name not in given and not is_neutral(stored.get(name), off):
            raise UsageError(
                f"The model's generation_config.json sets {name} = {stored[name]!r}, which is not implemented. "
                f"Pass {name}=None to generate without it."
            )
    chosen = {"top_k": _USUAL_TOP_K} | {name: value for name, value in stored.items() if value is not None}
    chosen = {name: value for name, value in {**chosen, **given}.items() if value is not None}
    if isinstance(stops := chosen.get("eos_token_id"), tuple | Tensor):
        chosen["eos_token_id"] = torch.as_tensor(stops).tolist()
    return chosen


def _new_tokens(max_length: int | None, prompt_length: int) -> int:
    if not (max_length is None or (isinstance(max_length, int) and max_length > prompt_length)):
        raise UsageError(f"max_length is {max_length!r}, and the prompts have {prompt_length}. Give max_new_tokens.")
    return _USUAL_NEW_TOKENS if max_length is None else max_length - prompt_length


@torch.no_grad()
def _generate(
    model: Decoder, input_ids: Tensor, attention_mask: Tensor | None, sampling: Sampling, settings: _Settings
) -> Tensor:
    copies, stops, penalty = settings.num_return_sequences, settings.stops, settings.repetition_penalty
    prompts = [prompt for prompt in unpadded(model, input_ids, attention_mask) for _ in range(copies)]
    input_ids, vocab_size = input_ids.repeat_interleave(copies, dim=0), model.spec.vocab_size
    answers, was_training, seen_BV = [list[int]() for _ in prompts], model.training, None
    if penalty != 1:  # as in `transformers`, the padding counts as seen
        seen_BV = torch.zeros(len(prompts), vocab_size, dtype=torch.bool, device=model.device)
        seen_BV.scatter_(1, input_ids.to(model.device, torch.long).clamp(0, vocab_size - 1), True)

    def adjust(logits_RV: Tensor, numbers: list[int]) -> Tensor:
        if seen_BV is not None:
            seen_BV[numbers, [(answers[number] or prompts[number])[-1] for number in numbers]] = True
            lower_RV = torch.where(logits_RV < 0, logits_RV * penalty, logits_RV / penalty)
            logits_RV = lower_RV.where(seen_BV[numbers], logits_RV)
        if short := [row for row, number in enumerate(numbers) if len(answers[number]) < settings.min_new_tokens]:
            for stop in (stop for stop in stops if 0 <= stop < vocab_size):
                logits_RV[short, stop] = -math.inf
        if 0 < settings.top_k < vocab_size:
            logits_RV = logits_RV.masked_fill(logits_RV < logits_RV.topk(settings.top_k).values[:, -1:], -math.inf)
        return logits_RV

    try:
        most = settings.max_new_tokens
        for token in decode(model.eval(), prompts, sampling, max_new_tokens=most, stops=stops, adjust=adjust):
            answers[token.prompt].append(token.id)
    finally:
        model.train(was_training)
    padding = next(token for token in (settings.pad_token_id, *stops, 0) if token is not None)
    width = max(map(len, answers), default=0)
    filled = input_ids.new_tensor([answer + [padding] * (width - len(answer)) for answer in answers])
    return torch.cat([input_ids, filled.view(len(answers), width)], dim=1)


def unpadded(model: Decoder, input_ids: Tensor, attention_mask: Tensor | None = None) -> list[list[int]]:
    """Checks a caller's prompts, and returns the tokens of each."""
    batch, _ = unpad(model.spec.vocab_size, input_ids, attention_mask)
    if len(batch.lengths) < len(input_ids):
        raise UsageError("A prompt is empty. Each row needs at least one token.")
    return [ids.tolist() for ids in batch.input_ids_T[: batch.tokens].split(list(batch.lengths))]
