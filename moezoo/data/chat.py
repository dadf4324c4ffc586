"""Turns a chat into examples, by one rule: each answer is learned whole, in the context in which it will be generated.

That context is the template's rendering of the turns before it, with the generation prompt. Two answers share an
example if the context of the later one holds the earlier one unchanged.
"""

import json
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from os.path import commonprefix
from typing import Any, NamedTuple, Self

from moezoo.data.messages import Message, check_unicode, is_learned, reasoning_key, split_thought
from moezoo.data.template_probe import OTHER_TEMPLATE, PROBE, TemplateProbe, inside_tags, think_block, without_reasoning
from moezoo.errors import DataError, ModelError
from moezoo.spec import IGNORE
from moezoo.tokenizer.tokenizer import Tokenizer

Pair = tuple["array[int]", "array[int]"]  # ids and labels
Span = tuple[int, int]  # of characters
Piece = tuple[str, list[Span]]  # an example's text, and what is learned of it
Notes = dict[str, str]  # a record's fates in the report, each with a detail

_CHARACTERS_A_TOKEN = 4  # a first guess, which only decides when a context's tokens are counted
_EMPTY_THOUGHT = re.compile(r"\A\s*(<think>\s*)?</think>\s*")
_CONTENT = re.compile(rf"{PROBE}\d{{3}}")
_BREAK = "BREAK5e1f0c"  # is plain ASCII, as a template may escape a result
_MAX_FRAMED = 32  # messages in a chat that may be labelled by its frame


class Labelled(NamedTuple):
    examples: list[Pair]
    notes: Notes


class Answer(NamedTuple):
    prompt: str  # the turns before it, with the generation prompt
    body: str = ""
    stop: str = ""
    trailer: str = ""  # what the template writes after the stop token, which is not learned
    reasoning: str | None = None

    def end_in(self, text: str, stops: Iterable[str]) -> int | None:
        """Returns where this answer ends in a text, if that holds it whole and in its own context."""
        if text.startswith(self.prompt):
            # Some templates give the last answer an empty think block, and nothing is lost without it.
            shorter = self.body if self.reasoning is not None else _EMPTY_THOUGHT.sub("", self.body)
            for written in (body + stop for body in (self.body, shorter) for stop in (self.stop, *stops)):
                if text.startswith(written, len(self.prompt)):
                    return len(self.prompt) + len(written)
        return None

    def why_missing_from(self, later: str) -> str:
        """Returns the report's reason for splitting a chat whose later context does not hold this answer."""
        if self.reasoning and not shows(later, self.reasoning):
            return "split_reasoning"
        return "split_answer" if later.startswith(self.prompt) else "split_context"


class Frame(NamedTuple):
    """Labels a plain chat from one rendering, where the general way takes two for each answer.

    Most chats render as their contents within a frame that depends on the roles alone. The rule is applied once, to
    placeholders with those roles, and gives the spans of every chat that renders in the same frame.
    """

    between: list[str]  # the texts around the contents
    answers: list[tuple[int, int, int]]  # each one's index, and how far its span reaches before and after its content

    @classmethod
    def of(cls, roles: Sequence[str], text: str, spans: list[Span]) -> Self:
        """Makes a frame from the rendering of placeholders and the spans of its answers."""
        contents = list(_CONTENT.finditer(text))
        answers = zip((index for index, role in enumerate(roles) if role == "assistant"), spans, strict=True)
        reaches = [(i, contents[i].start() - start, end - contents[i].end()) for i, (start, end) in answers]
        return cls(_CONTENT.split(text), reaches)

    def spans(self, messages: list[Message], text: str) -> list[Span] | None:
        """Returns the spans of a chat's answers, or None if it has reasoning or does not render in this frame."""
        parts = [""] * (2 * len(messages) + 1)
        parts[::2], parts[1::2] = self.between, [message["content"] for message in messages]
        if "".join(parts) != text or any("think>" in parts[2 * index + 1] for index, _, _ in self.answers):
            return None
        ends = list(accumulate(map(len, parts)))
        return [(ends[2 * i] - before, ends[2 * i + 1] + after) for i, before, after in self.answers]


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._probe = lru_cache(256)(lambda tools, options: TemplateProbe(tokenizer, tools, json.loads(options)))
        self._frame = lru_cache(256)(self._make_frame)
        tokens = [token for token in {tokenizer.eos_token_id, *tokenizer._stops} if token is not None]
        self._stops = list(filter(None, map(tokenizer._backend.id_to_token, tokens)))  # any may end an answer

    @cached_property
    def end_of_turn(self) -> int | None:
        return self._probe(False, "{}").ending({}).token

    def encode(
        self, messages: list[Message], tools: Any = None, options: Any = None, limit: float = math.inf
    ) -> Labelled:
        """Labels each token that touches an answer. Answers that start past `limit` tokens may be left unlabelled."""
        probe = self._probe_for(tools, options)
        messages = probe.prepare(messages)
        text, notes = probe.render(messages, tools), {"tools": ""} if tools and not probe.shows_tools else {}
        is_plain = not tools and len(messages) <= _MAX_FRAMED and sum(map(len, messages)) == 2 * len(messages)
        frame = is_plain and self._frame(probe, *[each["role"] for each in messages])
        if frame and (spans := frame.spans(messages, text)):
            return Labelled([self._tokenize(text, spans)], notes)
        pieces = self._join(self._answers(probe, messages, tools, text, limit, notes), text, notes)
        return Labelled([self._tokenize(*piece) for piece in pieces], notes)

    def prompt(self, messages: list[Message], tools: Any, options: Any, notes: Notes) -> list[int]:
        """Returns the ids from which the answer to these turns is generated."""
        probe = self._probe_for(tools, options)
        if tools and not probe.shows_tools:
            notes["tools"] = ""
        text = probe.prompt(probe.prepare(messages), tools)
        return list(self._tokenizer._ids(check_unicode(text)))

    def call_stops(self) -> list[int]:
        """Returns the tokens that end a turn in a chat with tools, and refuses a template that cannot print one."""
        if not ((probe := self._probe(True, "{}")).shows_tools and probe.shows_results):
            raise ModelError(
                "The chat template does not show the model its tools and their results. Take one that does, with "
                "--set data.template=chatml, and first teach a model that does not know it by supervised tuning."
            )
        return probe.end_tokens

    def after_calls(self, called: Sequence[Sequence[str]], results: Sequence[str], options: Any) -> list[int]:
        """Returns the ids that give the model the results of its last turn's calls, and ask for its next turn.

        Names and results stay text: a marker that they spell is encoded in two pieces, so it cannot open a turn.
        """
        broken = partial(self._markers.sub, lambda found: found[0][0] + _BREAK + found[0][1:])
        probe, called = self._probe_for(True, options), [list(map(broken, names)) for names in called]
        if (text := probe.after_calls(called, results := list(map(broken, results)))) is None:
            # Some templates refuse a turn with several calls, though the model may write one.
            text = probe.after_calls([names[:1] for names in called], ["\n".join(results)]) or ""
        return [token for piece in text.split(_BREAK) for token in self._tokenizer._ids(piece)]

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        added, template = self._tokenizer._backend.get_added_tokens_decoder().values(), self._tokenizer._template
        texts = [each.content for each in added if each.special or each.content in template]
        return re.compile("|".join(re.escape(text) for text in (*texts, PROBE) if len(text.strip()) > 1))

    def _probe_for(self, tools: Any, options: Any) -> TemplateProbe:
        return self._probe(bool(tools), json.dumps(options, default=str) if options else "{}")

    def _answers(
        self, probe: TemplateProbe, messages: list[Message], tools: Any, text: str, limit: float, notes: Notes
    ) -> Iterator[Answer]:
        """Yields the answers to learn. One whose context has over `limit` tokens is left empty."""
        seen, is_long, long_from = 0, False, limit * _CHARACTERS_A_TOKEN
        for index, message in enumerate(messages):
            # A context shrinks only at a user's turn, where templates drop the reasoning so far.
            is_last, is_asked = index == len(messages) - 1, messages[index - 1]["role"] == "user"
            if not is_learned(message) or (is_long and not is_asked):
                continue
            prompt = probe.prompt(messages[:index], tools)
            # A template that moves the system prompt may drop it from a later context, so it is looked for in each.
            system = [(1, messages[0])] if messages[0]["role"] == "system" else []
            for number, turn in (*system, *enumerate(messages[seen:index], seen + 1)):
                is_text = turn["role"] != "assistant" and isinstance(turn.get("response", ""), str)
                if is_text and not shows(prompt, turn.get("instruction") or turn["content"]):
                    notes.setdefault("hidden", f"message {number}.")
            seen, is_long = index, False
            if len(prompt) > long_from and not is_last:
                tokens = len(self._tokenizer._ids(check_unicode(prompt)))
                is_long, long_from = tokens > limit, len(prompt) * limit / max(tokens, 1)
            if is_long:
                yield Answer(prompt)
                if is_asked:
                    return
            else:
                closed = text if is_last else probe.attempt(messages[: index + 1], tools)
                yield _write_answer(probe, message, index + 1, tools, prompt, closed, notes)

    def _join(self, answers: Iterable[Answer], text: str, notes: Notes) -> list[Piece]:
        """Puts the answers into as few texts as hold them. The last is the whole chat's `text`, where that will do."""
        chains: list[tuple[list[Span], Answer]] = []  # an answer, after the spans of those in its context
        for answer in answers:
            inherited: list[Span] = []
            for place, (spans, earlier) in reversed(list(enumerate(chains))):
                if (end := earlier.end_in(answer.prompt, self._stops)) is not None:
                    inherited = [*spans, (len(earlier.prompt), end)]
                    del chains[place]
                    break
            chains.append((inherited, answer))
        if len(chains) > 1:
            notes[chains[0][1].why_missing_from(chains[-1][1].prompt)] = ""
        pieces = []
        for spans, answer in chains:
            start, own = len(answer.prompt), answer.prompt + answer.body + answer.stop
            end = answer.end_in(text, self._stops) if answer is chains[-1][1] and own != answer.prompt else None
            pieces.append((text if end else own + answer.trailer, [*spans, (start, end or len(own))]))
        return pieces

    def _make_frame(self, probe: TemplateProbe, *roles: str) -> Frame | None:
        chat, notes = [{"role": role, "content": f"{PROBE}{index:03}"} for index, role in enumerate(roles)], Notes()
        text = probe.attempt(chat, None)
        if not text or _CONTENT.findall(text) != [message["content"] for message in chat]:
            return None
        pieces = self._join(self._answers(probe, chat, None, text, math.inf, notes), text, notes)
        return None if notes or [whole for whole, _ in pieces] != [text] else Frame.of(roles, text, pieces[0][1])

    def _tokenize(self, text: str, spans: list[Span]) -> Pair:
        marks = [mark for start, end in spans if start < end for mark in (start, end - 1, end)]
        ids, counts = self._tokenizer._encode(check_unicode(text), marks)
        labels = array("i", [IGNORE]) * len(ids)
        for first, before_last, last in zip(counts[::3], counts[1::3], counts[2::3], strict=True):
            stop = max(last, before_last + 1)
            labels[first:stop] = ids[first:stop]
        return ids, labels


def _write_answer(
    probe: TemplateProbe, message: Message, number: int, tools: Any, prompt: str, closed: str | None, notes: Notes
) -> Answer:
    """Writes an answer as the model should generate it: whole, with its reasoning, up to its stop token.

    It starts from `closed`, the rendering of the chat through this answer, and puts back what the template left out.
    """
    key, tags = reasoning_key(message), probe.think_tags(prompt)
    thought, said = (think_block(message[key]), message["content"]) if key else split_thought(message["content"])
    if "think>" in said:  # a template would take a mention of the tags for reasoning
        masked = message | {"content": message["content"].removesuffix(said) + PROBE}
        answer = _write_answer(probe, masked, number, tools, prompt, None, notes)
        return answer._replace(body=answer.body.replace(PROBE, said))

    if closed is not None and closed.startswith(prompt):
        text, follows_prompt = closed[len(prompt) :], True
    else:
        text, follows_prompt = probe.alone(message, tools, tags)
    is_keyed = bool(key) and probe.reads_reasoning_key(message)
    is_printed = follows_prompt and "</think>" not in tags and _has_thought(tags + text, thought, is_keyed)
    is_lost = bool(thought) and not is_printed
    if is_lost:
        text = probe.alone(without_reasoning(message, said), tools)[0]

    is_dropped = bool(said.strip()) and "tool_calls" in message and not probe.prints_text_beside_call
    _check_calls(message, number, text, ("" if is_lost else thought) + ("" if is_dropped else said))
    if is_dropped and (is_lost or not thought) and (lead := _before_call(probe, said, tools, text)):
        text = lead + text
    elif is_dropped or not shows(text, said):
        notes.setdefault("beside" if is_dropped else "hidden", f"message {number}.")

    is_open = bool(tags) and "</think>" not in tags
    markup = probe.thought_of_calls if key and not is_keyed else None
    closing = probe.closing_of_thought(prompt)
    if closing is not None and not (closed or "").startswith(prompt):
        bare = probe.alone(without_reasoning(message, said), tools)[0]
        text = (inside_tags(thought).strip("\n") + closing if thought else closing.lstrip()) + bare
    elif markup and follows_prompt:
        text = inside_tags(thought).strip("\n").join(markup) + text
    elif is_lost and (is_open or not (tags or is_keyed or markup)):
        text = _after(tags, thought) + _EMPTY_THOUGHT.sub("", text)
    elif is_lost:
        notes.setdefault("reasoning", f'"{key}" of message {number}.' if key else f"<think> in message {number}.")
    elif is_open and not thought and "</think>" not in text:
        text = _after(tags, think_block("")) + text
    return Answer(prompt, *_cut_at_stop(probe, message, text), inside_tags(thought) if thought else None)


def shows(text: str, part: str) -> bool:
    """Tells whether a rendering holds a part of a message, which a template may respace or quote."""
    if part.strip() in text or "".join(part.split()) in "".join(text.split()):
        return True
    return json.dumps(part, ensure_ascii=False)[1:-1] in text


def _has_thought(turn: str, thought: str, is_keyed: bool) -> bool:
    """Tells whether a turn holds a think block once. A template that reads it from a key may have other tags for it."""
    is_closed = is_keyed or turn.count("</think>") == thought.count("</think>")
    return is_closed and turn.count("<think>") <= max(1, thought.count("<think>")) and shows(turn, inside_tags(thought))


def _after(tags: str, thought: str) -> str:
    """Returns what is left to write of a think block after a prompt that ends with these tags."""
    if not thought.lstrip().startswith("<think>"):
        return thought if tags else f"<think>\n{thought}"
    return thought.lstrip()[len(commonprefix([tags, thought.lstrip()])) :]  # noqa: RUF071


def _cut_at_stop(probe: TemplateProbe, message: Message, text: str) -> tuple[str, str, str]:
    _, stop, trailer, replaced = probe.ending(message)
    if replaced is not None:
        return text.removesuffix(replaced), stop, ""
    if text.endswith(stop + trailer):
        return text.removesuffix(stop + trailer), stop, trailer
    return text.rpartition(stop) if stop in text else (text, stop, "")


def _before_call(probe: TemplateProbe, said: str, tools: Any, call: str) -> str:
    """Returns a text as it goes before a call, or nothing if the template wraps a text in markup of its own."""
    lead, text, _ = probe.alone({"role": "assistant", "content": said}, tools)[0].partition(said.strip())
    return "" if lead.strip() else lead + text + ("" if call.startswith(("<", "[")) else "\n\n")


def _check_calls(message: Message, number: int, text: str, prose: str) -> None:
    """Refuses an answer whose text lacks one of its calls. The `prose` beside the calls may name their tools too."""
    names = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
    if any(text.count(name) < count + prose.count(name) for name, count in names.items()):
        raise DataError(
            f"the chat template leaves out the tool call of message {number}, so it would not be learned. "
            f"{OTHER_TEMPLATE}, or write the call as the message's content."
        )
