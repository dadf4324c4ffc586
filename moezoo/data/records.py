"""Tells a record's shape from its keys, and checks it."""

from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

from moezoo.data.messages import (
    Message,
    are_messages,
    fold,
    is_learned,
    is_off,
    read_messages,
    read_tools,
    refuse_media,
    shown,
    structured,
    take_record_flag,
    text_of,
)
from moezoo.errors import DataError
from moezoo.recipe import DataSettings
from moezoo.spec import IGNORE


class PairsError(DataError):
    """Says that preference pairs were read as supervised data."""


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Any = None
    options: dict[str, Any] | None = None  # for the template


class Document(NamedTuple):
    text: str


class Tokens(NamedTuple):
    input_ids: list[int]
    labels: list[int]


class Excluded(NamedTuple):
    """Stands for a record that is marked as not to be learned."""

    mark: str


Record = Conversation | Document | Tokens | Excluded


class Shape(NamedTuple):
    kind: str
    keys: tuple[str, ...]  # that it needs

    def __str__(self) -> str:
        return "/".join(self.keys)


def _pairs(*names: str) -> list[Shape]:
    return [Shape("pair", tuple(name.split("/"))) for name in names]


# The first that fits is taken. New ones go last, so that no record changes its meaning.
_KNOWN = (
    Shape("tokens", ("input_ids",)),
    Shape("chat", ("messages",)),
    *_pairs("prompt/completion", "question/answer", "source/target", "instruction/output"),
    Shape("text", ("text",)),
    *(Shape("chat", (key,)) for key in ("conversations", "conversation")),
    *_pairs("prompt/response", "instruction/response", "question/response", "query/response", "input/output"),
)
ANSWERS = ("chosen", "rejected")  # of a preference pair
# The keys that other trainers give those, with the usual ones first.
SIDES = (
    ANSWERS,
    *((key, "rejected_messages") for key in ("chosen_messages", "messages")),
    *((key, "rejected_response") for key in ("chosen_response", "response", "messages")),
)
_NEEDS_NO_MAPPING = "messages, conversations, prompt/completion, question/answer, instruction/output, text or input_ids"


class Shapes:
    """Parses records in the known shapes, or with `data.*_column` only in those that use the named columns."""

    def __init__(self, settings: DataSettings) -> None:
        prompt, completion = (name and fold(name) for name in (settings.prompt_column, settings.completion_column))
        named = [
            Shape(kind, (fold(name),))
            for kind, name in (("chat", settings.messages_column), ("text", settings.text_column))
            if name
        ]
        if prompt or completion:
            pairs = (shape.keys for shape in _KNOWN if shape.kind == "pair")
            named += dict.fromkeys(Shape("pair", (prompt or first, completion or second)) for first, second in pairs)
        self._shapes = named or list(_KNOWN)
        self._system = fold(settings.system_column or "system")
        self._bare = settings.messages_column or "messages"  # the key that a bare list of turns stands for
        self.fit = lru_cache(256)(self._fit)
        self.advice = (
            f"The recipe's data.*_column keys call for {named[0]}."
            if named
            else f"Use {_NEEDS_NO_MAPPING}, or name your own with --set data.prompt_column=NAME and "
            "data.completion_column, data.messages_column or data.text_column."
        )

    def parse(self, value: Any) -> tuple[Shape, Record, list[str]]:
        """Returns a record's shape, its content, and the keys that hold something but play no part in the shape."""
        if isinstance(value, Document):
            return Shape("text", ("text",)), _document(value.text, "text"), []
        shape, rest = self._shape_of(value)
        record = self._record(shape, rest)
        refuse_media(rest, "the record")
        mark = "kto_tag" if "kto_tag" in rest else "label"
        if is_marked_bad(rest, shape):
            record = Excluded(f'"{mark}" is false.')
        elif flag := take_record_flag(rest):
            record = Excluded(f'"{flag}" switches it off.')
        return shape, record, [key for key, item in rest.items() if item and key]

    def _shape_of(self, value: Any) -> tuple[Shape, dict[str, Any]]:
        """Returns a record's shape, and its values by their folded keys."""
        if are_messages(value):
            value = {self._bare: value}
        if not isinstance(value, dict):
            raise DataError(f"a record must be a JSON object or a list of turns, not {shown(value)}.")
        if not (fitting := self.fit(tuple(value))):
            if keys := next(filter(set(map(fold, value)).issuperset, SIDES), None):
                raise PairsError(
                    f'"{keys[0]}" and "{keys[1]}" make a preference pair, which only the recipe dpo trains on. '
                    "Use moezoo train dpo, or to score pairs, moezoo eval with no other kind of record."
                )
            raise DataError(f"the keys {shown(list(value))} fit no known shape. {self.advice}")
        rest = {fold(key): item for key, item in value.items()}
        if len(rest) < len(value):  # two keys differ only in their spelling, so the plain one wins
            rest |= {key: item for key, item in value.items() if key in rest}
        # Where shapes are mixed in a table, each row has every column.
        return next((each for each in fitting if all(rest[key] is not None for key in each.keys)), fitting[0]), rest

    def _fit(self, keys: tuple[str, ...]) -> list[Shape]:
        present = set(map(fold, keys))
        return [shape for shape in self._shapes if present.issuperset(shape.keys)]

    def _record(self, shape: Shape, rest: dict[str, Any]) -> Record:
        """Builds a record of this shape, and removes from `rest` the keys that it uses."""
        key = shape.keys[0]
        if shape.kind == "tokens":
            return _tokens(rest)
        if shape.kind == "text":
            return _document(rest.pop(key), key)
        messages = read_messages(rest.pop(key), key) if shape.kind == "chat" else read_pair(rest, *shape.keys)
        return self._conversation(messages, shape, rest)

    def _conversation(self, messages: list[Message], shape: Shape, rest: dict[str, Any]) -> Record:
        if all(message["role"] != "assistant" for message in messages):
            raise DataError(f'"{shape.keys[-1]}" has no assistant turn, so there is nothing to learn from. Add one.')
        if messages[0]["role"] != "system" and rest.get(self._system):
            messages.insert(0, {"role": "system", "content": text_of(rest.pop(self._system), f'"{self._system}"')})
        try:
            tools = read_tools(rest.get("tools"))
            rest.pop("tools", None)
        except DataError:
            if shape.kind == "chat":
                raise
            tools = None  # beside a pair, it is just another column
        chat = Conversation(messages, tools, _options(rest.pop("chat_template_kwargs", None)))
        return chat if any(map(is_learned, messages)) else Excluded("each answer is in the prompt or switched off.")


def is_marked_bad(rest: dict[str, Any], shape: Shape) -> bool:
    """Takes a `label` that says good or bad out of `rest`. Outside KTO's shape, 0 and 1 are more likely classes."""
    if rest.get("kto_tag") is not None:
        return is_off(rest.pop("kto_tag"))
    verdicts = ("true", "false", "0", "1") if shape.keys == ("prompt", "completion") else ("true", "false")
    return fold(str(rest.get("label"))) in verdicts and is_off(rest.pop("label"))


def _options(value: Any) -> dict[str, Any] | None:
    if not (options := structured(value)):
        return None
    if not isinstance(options, dict) or not all(isinstance(key, str) for key in options):
        raise DataError(f'"chat_template_kwargs" must be an object, not {shown(options)}.')
    if taken := options.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise DataError(f'"chat_template_kwargs" cannot set "{min(taken)}", which the record itself gives. Remove it.')
    return {key: option for key, option in options.items() if option is not None}


def _document(value: Any, key: str) -> Document:
    if not (text := text_of(value, f'"{key}"')):
        raise DataError(f'"{key}" is empty, so there is nothing to learn from.')
    return Document(text)


def read_pair(rest: dict[str, Any], asked: str, answered: str) -> list[Message]:
    prompt, answer = read_turns(rest[asked], asked, "user"), read_turns(rest.pop(answered), answered, "assistant")
    rest.pop(asked, None)
    if asked == "instruction" and rest.get("input") not in (None, ""):
        instruction, given = prompt[-1]["content"], text_of(rest.pop("input"), '"input"')
        prompt[-1] |= {"content": f"{instruction}\n\n{given}", "instruction": instruction, "input": given}
    prompt = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
    return _history(rest) + prompt + answer if rest.get("history") else prompt + answer


def _history(rest: dict[str, Any]) -> list[Message]:
    """Reads Alpaca's earlier turns, as pairs or as messages. A `history` of any other form is just another column."""
    history = structured(rest["history"])
    if are_messages(history):
        return read_messages(rest.pop("history"), "history")
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        return []
    del rest["history"]
    turns = (turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": text_of(text, 'each text of "history"')} for role, text in turns]


def read_turns(value: Any, key: str, role: str) -> list[Message]:
    if are_messages(value):
        return read_messages(value, key)
    return [{"role": role, "content": text_of(value, f'"{key}"')}]


def _tokens(rest: dict[str, Any]) -> Tokens:
    ids, labels = (structured(rest.pop(key, None)) for key in ("input_ids", "labels"))
    tokens = Tokens(ids, ids if labels is None else labels)
    for key, ids in tokens._asdict().items():
        if not isinstance(ids, list) or set(map(type, ids)) != {int}:
            raise DataError(f'"{key}" must be a list of whole numbers, with at least one.')
    if len(tokens.labels) != len(tokens.input_ids):
        raise DataError(
            f'"labels" has {len(tokens.labels)} entries and "input_ids" has {len(tokens.input_ids)}. '
            f"Give one label for each token, and {IGNORE} where there is none."
        )
    for key in ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "label_mask"):
        if mask := _mask(rest, key, tokens):
            labels = [label if is_kept else IGNORE for label, is_kept in zip(tokens.labels, mask, strict=True)]
            tokens = Tokens(tokens.input_ids, labels)
    mask = _mask(rest, "attention_mask", tokens)
    return Tokens(*(list(compress(ids, mask)) for ids in tokens)) if mask else tokens


def _mask(rest: dict[str, Any], key: str, tokens: Tokens) -> list[int] | None:
    if (mask := structured(rest.pop(key, None))) is None:
        return None
    if not isinstance(mask, list) or len(mask) != len(tokens.input_ids) or any(kept not in (0, 1) for kept in mask):
        raise DataError(f'"{key}" must have a 0 or a 1 for each token.')
    return mask
