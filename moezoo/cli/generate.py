"""Streams a stored model's answers, to one prompt or in a conversation."""

import json
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from importlib import import_module
from typing import Any, NamedTuple

import click
import torch

from moezoo.cli.sources import load, open_stored, plan_for
from moezoo.console import printable, say, warn
from moezoo.data.calls import check_shows_tools
from moezoo.data.chat import shows
from moezoo.data.encoder import Encoder
from moezoo.data.messages import Message
from moezoo.data.replies import Parser, Reply
from moezoo.distributed.memory import explain_out_of_memory, limited
from moezoo.distributed.world import World, pick_device
from moezoo.hf.hub import CONFIG, GENERATION_CONFIG
from moezoo.hf.source import generation_config, stop_tokens
from moezoo.inference.api import unpadded
from moezoo.inference.generate import Sampling, decode
from moezoo.load.api import make_encoder
from moezoo.load.meta_model import MetaModel
from moezoo.nn.decoder import Decoder
from moezoo.recipe import ParallelSettings, Recipe

_CHAT_TOKENS = 2048  # that memory is planned for. A conversation or an answer may grow past them


def stops_of(meta_model: MetaModel, encoder: Encoder, *, is_chat: bool) -> list[int]:
    stops = stop_tokens(generation_config(meta_model.files, meta_model.source.base.json(CONFIG)))
    # config.json often names only the end of a document, and no file knows how another template ends a turn.
    may_lack_end = GENERATION_CONFIG not in meta_model.files or encoder.settings.template != "auto"
    if is_chat and may_lack_end and (end := encoder.chat.end_of_turn) is not None:
        stops.append(end)
    return stops


class Piece(NamedTuple):
    """Holds what an answer has gained. Its calls come with the last piece."""

    reply: Reply
    is_last: bool


class Responder:
    """Answers prompts with a stored model. It checks the first prompt before it loads the weights."""

    def __init__(
        self,
        name: str,
        adapter: str | None,
        recipe: Recipe,
        sampling: Sampling,
        max_new_tokens: int,
        *,
        is_chat: bool,
        tools: list[dict[str, Any]] | None = None,
    ) -> None:
        self._world = World(pick_device(recipe.model.device))
        self._stored = open_stored(name, adapter, recipe, self._world)
        self._recipe = self._stored.recipe.model_copy(update={"parallel": ParallelSettings()})
        self._meta_model, self._tools = self._stored.meta_model, tools
        self._encoder = make_encoder(self._meta_model, self._recipe)
        if tools:
            check_shows_tools(self._encoder, tools)
        self._sampling, self._max_new_tokens, self._is_chat = sampling, max_new_tokens, is_chat
        self._tokenizer = self._encoder.tokenizer
        self._stops = stops_of(self._meta_model, self._encoder, is_chat=is_chat)
        self._parser = Parser(self._tokenizer, self._encoder.files, self._stops)

    def answer(self, prompt: str, system: str | None) -> Iterator[Piece]:
        """Yields the answer to one prompt, a piece at a time."""
        ids = self._ask(self._opening(system), prompt) if self._is_chat else self._tokenizer.encode(prompt)
        ids = self._checked(ids)
        yield from self._stream(self._load(len(ids)), ids)

    def converse(self, questions: Iterable[str], system: str | None) -> Iterator[Piece]:
        """Yields each answer a piece at a time. It takes a question only when it is ready for one."""
        turns = self._opening(system)
        model = self._load(max(_CHAT_TOKENS, len(self._checked(self._ask(turns, "Hello")))))
        waiting = 0  # calls, whose replies are the next lines
        for line in questions:
            role, waiting = "tool" if waiting else "user", max(0, waiting - 1)
            if waiting:
                turns.append({"role": role, "content": line})
                continue
            reply = yield from self._stream(model, self._checked(self._ask(turns, line, role)))
            turns += [{"role": role, "content": line}, reply.message()]
            waiting = len(reply.tool_calls) if self._tools else 0

    def _opening(self, system: str | None) -> list[Message]:
        if system is None:
            return []
        turns = [{"role": "system", "content": system}]
        if not shows(self._tokenizer.decode(self._ask(turns, "Hello")), system):
            warn("The chat template leaves out or changes the system prompt. Put it in your first message instead.")
        return turns

    def _ask(self, turns: Sequence[Message], question: str, role: str = "user") -> list[int]:
        """Returns the prompt that training would put before the answer."""
        self._tokenizer.encode(question)  # which refuses an argument that is not Unicode
        return self._encoder.chat.prompt([*turns, {"role": role, "content": question}], self._tools, None, {})

    def _checked(self, ids: list[int]) -> list[int]:
        if len(ids) > self._encoder.context:
            warn(f"The prompt has {len(ids):,} tokens, and the model was made for {self._encoder.context:,}.")
        return unpadded(self._meta_model.model, torch.tensor([ids], dtype=torch.long))[0]

    def _load(self, tokens: int) -> Decoder:
        place, room = (self._meta_model, self._recipe, self._world), min(self._max_new_tokens, _CHAT_TOKENS)
        plan = plan_for(*place, tokens, tokens, answer_tokens=room, is_alone=True)
        with _explaining():
            return load(self._meta_model, self._recipe, self._world, plan, self._stored.fetch())

    def _stream(self, model: Decoder, prompt: list[int]) -> Generator[Piece, None, Reply]:
        ids, shown, limit = list[int](), Reply(""), self._max_new_tokens
        with _explaining(), limited(self._world.device, self._recipe.train.max_memory_gib):
            for token in decode(model, [prompt], self._sampling, max_new_tokens=limit, stops=self._stops):
                ids.append(token.id)
                is_last = token.id in self._stops or len(ids) == limit
                reply = self._read(prompt, ids, is_last)
                gained = _gain(shown.content, reply.content), _gain(shown.reasoning, reply.reasoning)
                yield Piece(Reply(*gained, reply.tool_calls if is_last else ()), is_last)
                shown = Reply(
                    reply.content if gained[0] else shown.content, reply.reasoning if gained[1] else shown.reasoning
                )
        if self._is_chat and ids[-1] not in self._stops:
            place = "" if reply.content or not reply.reasoning else ", inside its reasoning"
            warn(f"The answer was cut at {limit:,} tokens{place}. Raise --max-new-tokens for longer ones.")
        return reply

    def _read(self, prompt: list[int], ids: list[int], is_whole: bool) -> Reply:
        if self._is_chat:
            return self._parser.parse(prompt, ids, self._tools, is_whole=is_whole)
        text = self._tokenizer.decode((token for token in ids if token not in self._stops), skip_special_tokens=True)
        return Reply(text if is_whole else text.rstrip("\ufffd"))  # a character may take several tokens


def _gain(shown: str, text: str) -> str:
    """Returns what a text adds. If what was shown has turned out to be reasoning, the text starts on a new line."""
    return text[len(shown) :] if text.startswith(shown) or shown.startswith(text) else f"\n{text}"


def _explaining() -> AbstractContextManager[None]:
    return explain_out_of_memory(
        lambda: "Try a lower train.max_memory_gib, a shorter prompt, or fewer --max-new-tokens."
    )


def read_questions() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        with suppress(ImportError):  # Windows has none
            import_module("readline")  # which gives `input` editing, and lines of any length
        say("Each line is a turn. Ctrl-D or Ctrl-C ends the chat.")
    with suppress(EOFError):
        while True:
            if (line := input("> " if is_terminal and sys.stdout.isatty() else "")).strip():
                yield line


def show(pieces: Iterable[Piece]) -> None:
    """Prints each answer and then its calls, one a line. Reasoning goes to standard error."""
    is_thinking = has_text = False
    for (content, reasoning, calls), is_last in pieces:
        if reasoning:
            click.secho(printable(reasoning), nl=False, err=True, dim=True)
        if (is_thinking := is_thinking or bool(reasoning)) and (content or is_last):
            click.echo(err=True)
            is_thinking = False
        if is_last:
            lines = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
            content = "\n".join([content] * bool(has_text or content) + list(map(printable, lines))) + "\n"
        has_text = not is_last and bool(has_text or content)
        # A terminal would obey control characters. A pipe gets them all, which click would strip without `color`.
        click.echo(printable(content) if sys.stdout.isatty() else content, nl=False, color=True)
