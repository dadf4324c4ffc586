"""Decoding many prompts at once.  R rows still growing, V vocab."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moezoo.errors import UsageError
from moezoo.experts.decode import MAX_ON_GPU
from moezoo.inference.cache import CachedModel, Capacity, Part, split_in_order, split_shared
from moezoo.nn.decoder import Decoder

FIRST_ROOM = 256  # new tokens in each row, after which the caches grow
_EPSILON = 1e-30  # for a temperature or a top-p, which must not round to zero in float32
_REFILL_SHARE = 8  # a pass over prompts costs more than a step, so it waits until one in this many rows is free


class Token(NamedTuple):
    prompt: int  # the number of the prompt that it continues
    id: int
    log_probability: float = math.nan  # at the temperature, and known only with `draws`
    ends_turn: bool = False  # as a stop token, or the last that there is room for
    experts: Tensor | None = None  # if kept, with a turn's last token: [tokens before it, layers, experts per token]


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


@dataclass(eq=False)
class Continuations:
    """Continues prompts a step at a time. At most `rows` grow at once, and others follow as those end.

    Every rank of a sharded model steps until it is done, and then calls `finish`.
    """

    model: Decoder
    prompts: Sequence[list[int]]
    sampling: Sampling
    _: KW_ONLY
    max_new_tokens: int
    stops: Collection[int]
    rows: int = MAX_ON_GPU
    # Uniform numbers, [prompts, max_new_tokens], that decide the tokens in place of a generator. An answer then does
    # not depend on the prompts beside it.
    draws: Tensor | None = None
    keeps_experts: bool = False
    in_order: bool = False  # or else prompts that start alike go together
    adjust: Callable[[Tensor, list[int]], Tensor] | None = None  # changes the logits, given each row's prompt number
    # Give each sampling of a run the same list, and it holds the caches and their CUDA graphs from one to the next.
    kept: list[CachedModel] = field(default_factory=list)

    @torch.no_grad()
    def __post_init__(self) -> None:
        prompts, limit, seed = self.prompts, self.max_new_tokens, self.sampling.seed
        self._generator = None if seed is None else torch.Generator(self.model.device).manual_seed(seed)
        self.rows, longest = min(self.rows, len(prompts), MAX_ON_GPU), max(map(len, prompts), default=1)
        capacity = Capacity(self.rows, longest + min(limit, FIRST_ROOM), longest + limit, self.keeps_experts)
        if not (self.kept and self.kept[0].renew(capacity)):
            self.kept.clear()  # first, so that two never take memory at once
            self.kept.append(CachedModel(self.model, capacity))
        self._cached = self.kept[0]
        self._parts = (split_in_order if self.in_order else split_shared)(prompts)
        self._waiting = list(range(len(prompts))) if limit else []
        if not self.in_order:
            self._waiting.sort(key=prompts.__getitem__)  # so that a shared part is not kept for long
        self._growing: list[int] = []  # the prompt in each row
        self._last: dict[int, Token] = {}  # of each prompt. The model is given it in the next step
        self._lengths = list(map(len, prompts))  # with that token
        self._paused: dict[int, Part] = {}  # with a copy of each one's row
        self._resumed: list[int] = []

    @property
    def is_done(self) -> bool:
        is_growing = any(not self._last[prompt].ends_turn for prompt in self._growing)
        return not (is_growing or self._waiting or self._paused or self._resumed)

    def room(self, prompt: int) -> int:
        """Returns how many more tokens may follow a prompt."""
        return len(self.prompts[prompt]) + self.max_new_tokens - self._lengths[prompt]

    def pause(self, prompt: int) -> None:
        """Keeps the cache of a prompt whose turn the last step has ended, until `resume` or `drop`."""
        self._paused[prompt] = self._cached.set_aside(self._growing.index(prompt))

    def resume(self, prompt: int, ids: Sequence[int]) -> None:
        """Has a paused prompt go on after these tokens."""
        self._parts[prompt] = [
            self._paused.pop(prompt),
            Part(self._lengths[prompt] - 1, [self._last[prompt].id, *ids], 1),
        ]
        self._lengths[prompt] += len(ids)
        self._resumed.append(prompt)

    def drop(self, prompt: int) -> None:
        del self._paused[prompt]

    @torch.no_grad()
    def step(self) -> list[Token]:
        """Returns the next token of each growing prompt, which is none while all are paused."""
        cached, growing = self._cached, self._growing
        for row, prompt in reversed(list(enumerate(growing))):
            if self._last[prompt].ends_turn:
                cached.remove(row)
                growing[row] = growing[-1]
                growing.pop()
        if growing:
            cached.append([self._last[prompt].id for prompt in growing])
        self._refill()
        if not growing:
            cached.idle()
            return []
        by_prompt = sorted(range(len(growing)), key=growing.__getitem__)  # a draw must not depend on a prompt's row
        for row, (prompt, *chosen) in zip(
            by_prompt, self._choose(cached.logits(by_prompt), sorted(growing)), strict=True
        ):
            self._lengths[prompt] += 1
            token = Token(prompt, *chosen)
            is_last = token.id in self.stops or not self.room(prompt)
            self._last[prompt] = token._replace(ends_turn=True, experts=cached.experts(row)) if is_last else token
        return [self._last[prompt] for prompt in sorted(growing)]

    @torch.no_grad()
    def finish(self) -> None:
        self._cached.finish()

    def _refill(self) -> None:
        """Gives rows to the prompts that wait or have resumed. A paused one keeps its claim to a row."""
        growing = len(self._growing)
        new = self._waiting[: (free := self.rows - growing - len(self._paused) - len(self._resumed))]
        is_due = (new and free * _REFILL_SHARE >= self.rows) or len(self._resumed) * _REFILL_SHARE >= growing
        if is_due and (entering := self._resumed + new):
            self._cached.add([self._parts[prompt] for prompt in entering])
            self._growing += entering
            self._resumed, self._waiting = [], self._waiting[len(new) :]

    def _choose(self, logits_RV: Tensor, numbers: list[int]) -> Iterator[tuple[Any, ...]]:
        logits_RV = self.adjust(logits_RV, numbers) if self.adjust else logits_RV
        if self.draws is None:
            return zip(numbers, self.sampling.choose(logits_RV, self._generator).tolist(), strict=True)
        draws_R = self.draws[numbers, [self.max_new_tokens - self.room(prompt) for prompt in numbers]]
        return zip(numbers, *(each.tolist() for each in self.sampling.at(logits_RV, draws_R)), strict=True)


def decode(model: Decoder, prompts: Sequence[list[int]], sampling: Sampling, **settings: Any) -> Iterator[Token]:
    """Yields each new token as it is chosen, with the settings of `Continuations`. Every rank takes this to its end."""
    continuations = Continuations(model, prompts, sampling, **settings)
    while not continuations.is_done:
        yield from continuations.step()
    continuations.finish()
