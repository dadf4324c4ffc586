"""Decoding many prompts at once.  R rows still growing, V vocab."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moezoo.errors import UsageError
from moezoo.experts.decode import MAX_ON_GPU
from moezoo.inference.cache import CachedModel, split_in_order, split_shared
from moezoo.nn.decoder import Decoder

FIRST_ROOM = 256  # new tokens in each row, after which the caches grow
_EPSILON = 1e-30  # for a temperature or a top-p, which must not round to zero in float32
_REFILL_SHARE = 8  # a pass over prompts costs more than a step, so it waits until one in this many rows is free


class Token(NamedTuple):
    prompt: int  # the number of the prompt that it continues
    id: int
    log_probability: float = math.nan  # at the temperature, and known only with `draws`
    experts: Tensor | None = None  # if kept, with an MoE's last token: [tokens before it, layers, experts per token]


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
        return self._probabilities(logits_RV).multinomial(1, generator=generator).flatten()

    def _probabilities(self, logits_RV: Tensor) -> Tensor:
        """Returns the probabilities at the temperature, and zeros outside the top p."""
        behind_RV = logits_RV - logits_RV.amax(dim=-1, keepdim=True)
        probs_RV = (behind_RV / max(self.temperature, _EPSILON)).softmax(dim=-1)
        if self.top_p < 1:
            sorted_RV, order_RV = probs_RV.sort(descending=True)
            is_kept_RV = sorted_RV.cumsum(dim=-1) - sorted_RV < max(self.top_p, _EPSILON)
            probs_RV.scatter_(1, order_RV, sorted_RV * is_kept_RV)
        return probs_RV

    def at(self, logits_RV: Tensor, draws_R: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tokens at these quantiles of the distribution, and their log-probabilities."""
        probs_RV = self._probabilities(logits_RV)
        below_RV = probs_RV.cumsum(dim=-1, dtype=torch.float64)
        wanted_R1 = draws_R.to(below_RV.device)[:, None] * below_RV[:, -1:]
        ids_R1 = torch.searchsorted(below_RV, wanted_R1, right=True).clamp(max=below_RV.shape[1] - 1)
        return ids_R1.flatten(), probs_RV.gather(1, ids_R1).log().flatten()


@torch.no_grad()
def decode(
    model: Decoder,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    *,
    max_new_tokens: int,
    stops: Collection[int],
    rows: int = MAX_ON_GPU,
    draws: Tensor | None = None,
    keeps_experts: bool = False,
    in_order: bool = False,
    adjust: Callable[[Tensor, list[int]], Tensor] = lambda logits_RV, numbers: logits_RV,
) -> Iterator[Token]:
    """Yields each new token as it is chosen. At most `rows` prompts grow at once, and others follow as those end.

    `draws`, [prompts, max_new_tokens], are uniform numbers that decide the tokens in place of a generator, so that an
    answer does not depend on the prompts beside it. Unless `in_order`, prompts that start alike go together.
    `adjust` may change the logits, given the number of each row's prompt, once all earlier tokens have been yielded.
    Every rank of a sharded model takes this to its end.
    """
    generator = None if sampling.seed is None else torch.Generator(model.device).manual_seed(sampling.seed)
    rows, parts = min(rows, len(prompts), MAX_ON_GPU), (split_in_order if in_order else split_shared)(prompts)
    longest = max(map(len, prompts), default=1)
    first_length, max_length = longest + min(max_new_tokens, FIRST_ROOM), longest + max_new_tokens
    cached = CachedModel(model, rows, first_length, max_length, keeps_experts=keeps_experts)
    waiting = list(range(len(prompts))) if max_new_tokens else []
    if not in_order:
        waiting.sort(key=prompts.__getitem__)  # so that a shared part is not kept for long
    growing: list[int] = []  # the prompt in each row
    while waiting or growing:
        if waiting and (free := rows - len(growing)) * _REFILL_SHARE >= rows:
            cached.add([parts[prompt] for prompt in waiting[:free]])
            growing, waiting = growing + waiting[:free], waiting[free:]
        by_prompt = sorted(range(len(growing)), key=growing.__getitem__)  # a draw must not depend on a prompt's row
        logits_RV = adjust(cached.logits(by_prompt), numbers := sorted(growing))
        if draws is None:
            columns = [sampling.choose(logits_RV, generator).tolist()]
        else:
            places = [cached.lengths[row] - len(prompts[growing[row]]) for row in by_prompt]
            columns = [each.tolist() for each in sampling.at(logits_RV, draws[numbers, places])]
        tokens = {values[0]: Token(*values) for values in zip(numbers, *columns, strict=True)}
        for row, prompt in reversed(list(enumerate(growing))):
            if tokens[prompt].id in stops or cached.lengths[row] + 1 == len(prompts[prompt]) + max_new_tokens:
                tokens[prompt] = tokens[prompt]._replace(experts=cached.experts(row))
                cached.remove(row)
                growing[row] = growing[-1]
                growing.pop()
        yield from tokens.values()
        if growing:
            cached.append([tokens[prompt].id for prompt in growing])
    cached.finish()
