"""Streams a stored model's answers, to one prompt or in a conversation."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property

import torch

from moezoo.console import warn
from moezoo.data.answers import shows
from moezoo.data.encoder import Encoder
from moezoo.inference.generation import Sampling, decode, unpadded
from moezoo.job.stored import load, open_model, plan_for
from moezoo.loading.blueprint import Blueprint
from moezoo.loading.building import make_encoder
from moezoo.nn.decoder import Decoder
from moezoo.parallel.devices import pick_device
from moezoo.parallel.world import World
from moezoo.recipe import ParallelSettings, Recipe
from moezoo.weights.capacity import explain_out_of_memory
from moezoo.weights.repository import CONFIG
from moezoo.weights.stopping import GENERATION_CONFIG, generation_config, stop_tokens

Turn = dict[str, str]

_CHAT_TOKENS = 2048  # that memory is planned for. A conversation may grow past them


def answer(
    name: str,
    adapter: str | None,
    prompt: str,
    recipe: Recipe,
    sampling: Sampling,
    *,
    max_new_tokens: int,
    raw: bool,
    system: str | None,
) -> Iterator[str]:
    """Yields a model's answer to a prompt, a piece at a time."""
    speaker = _Speaker(name, adapter, recipe, sampling, max_new_tokens, is_chat=not raw)
    ids = speaker.encode(prompt if raw else speaker.render([*speaker.opening(system), _asked(prompt)]))
    yield from speaker.stream(speaker.load(len(ids)), ids)


def converse(
    name: str,
    adapter: str | None,
    questions: Iterable[str],
    recipe: Recipe,
    sampling: Sampling,
    *,
    max_new_tokens: int,
    system: str | None,
) -> Iterator[str | None]:
    """Yields each answer a piece at a time, and then None. It takes a question only when it is ready for one."""
    speaker = _Speaker(name, adapter, recipe, sampling, max_new_tokens, is_chat=True)
    turns = speaker.opening(system)
    model = speaker.load(max(_CHAT_TOKENS, len(speaker.encode(speaker.render([*turns, _asked("Hello")])))))
    for question in questions:
        turns.append(_asked(question))
        text = ""
        for piece in speaker.stream(model, speaker.encode(speaker.render(turns))):
            text += piece
            yield piece
        turns.append({"role": "assistant", "content": text})
        yield None
        if speaker.was_cut:
            warn(f"The answer was cut at {max_new_tokens:,} tokens. Raise --max-new-tokens for longer ones.")


def stops_of(blueprint: Blueprint, encoder: Encoder, *, is_chat: bool) -> list[int]:
    stops = stop_tokens(generation_config(blueprint.files, blueprint.source.base.json(CONFIG)))
    if is_chat and GENERATION_CONFIG not in blueprint.files and (end := encoder.chat.end_of_turn) is not None:
        stops.append(end)  # config.json often names only the end of a document, or no token at all
    return stops


def _asked(question: str) -> Turn:
    return {"role": "user", "content": question}


class _Speaker:
    """Checks a prompt with no weights, and answers it once they are loaded."""

    def __init__(
        self, name: str, adapter: str | None, recipe: Recipe, sampling: Sampling, max_new_tokens: int, *, is_chat: bool
    ) -> None:
        self._world = World(pick_device(recipe.model.device))
        self._recipe = recipe.model_copy(update={"parallel": ParallelSettings()})
        self._blueprint = open_model(name, adapter, self._recipe, self._world)
        self._encoder = make_encoder(self._blueprint, self._recipe)
        self._sampling, self._max_new_tokens, self._is_chat = sampling, max_new_tokens, is_chat
        self.was_cut = False  # whether the last answer reached the limit

    @cached_property
    def _stops(self) -> list[int]:
        return stops_of(self._blueprint, self._encoder, is_chat=self._is_chat)

    def opening(self, system: str | None) -> list[Turn]:
        if system is None:
            return []
        turns = [{"role": "system", "content": system}]
        if not shows(self.render([*turns, _asked("Hello")]), system):
            warn("The chat template leaves out or changes the system prompt. Put it in your first message instead.")
        return turns

    def render(self, turns: Sequence[Turn]) -> str:
        return self._encoder.tokenizer.apply_chat_template(list(turns), add_generation_prompt=True)

    def encode(self, text: str) -> list[int]:
        ids = self._encoder.tokenizer.encode(text, add_special_tokens=not self._is_chat)
        if len(ids) > self._encoder.context:
            warn(f"The prompt has {len(ids):,} tokens, and the model was made for {self._encoder.context:,}.")
        return unpadded(self._blueprint.model, torch.tensor([ids], dtype=torch.long))[0]

    def load(self, tokens: int) -> Decoder:
        plan = plan_for(self._blueprint, self._recipe, self._world, tokens, is_alone=True)
        with _explaining():
            return load(self._blueprint, self._recipe, self._world, plan)

    def stream(self, model: Decoder, prompt: list[int]) -> Iterator[str]:
        tokenizer, ids, shown = self._encoder.tokenizer, [], 0
        with _explaining():
            for token in decode(
                model, [prompt], self._sampling, max_new_tokens=self._max_new_tokens, stops=self._stops
            ):
                if token.id not in self._stops:
                    ids.append(token.id)
                text = tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd")  # a character may take several
                yield text[shown:]
                shown = max(shown, len(text))
        self.was_cut = len(ids) == self._max_new_tokens
        yield tokenizer.decode(ids, skip_special_tokens=True)[shown:]


def _explaining() -> AbstractContextManager[None]:
    return explain_out_of_memory(lambda: "Try --set model.quantize=nf4, a shorter prompt, or fewer --max-new-tokens.")
