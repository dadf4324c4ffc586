"""Tells a record's shape from its keys, and checks it."""

from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

from moezoo.data.messages import Message, are_messages, read_messages, read_tools
from moezoo.data.values import fold, shown, structured, text_of
from moezoo.errors import DataError
from moezoo.recipe import DataSettings
from moezoo.spec import IGNORE


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Any = None


class Document(NamedTuple):
    text: str


class Tokens(NamedTuple):
    input_ids: list[int]
    labels: list[int]


Record = Conversation | Document | Tokens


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
_NEEDS_NO_MAPPING = "messages, conversations, prompt/completion, question/answer, instruction/output, text or input_ids"


class Shapes:
    """The known shapes, or with `data.*_column` only those that use the named columns."""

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
        self._shapes = named or _KNOWN
        self._system = fold(settings.system_column or "system")
        self.fit = lru_cache(256)(self._fit)
        self.advice = (
            f"The recipe's data.*_column keys call for {named[0]}."
            if named
            else f"Use {_NEEDS_NO_MAPPING}, or name your own with --set data.prompt_column=NAME and "
            "data.completion_column, data.messages_column or data.text_column."
        )

    def parse(self, value: Any) -> tuple[Shape, Record, list[str]]:
        """Also returns the keys that hold something and play no part in the shape."""
        if isinstance(value, Document):
            return Shape("text", ("text",)), _document(value.text, "text"), []
        if not isinstance(value, dict):
            raise DataError(f"a record must be a JSON object, not {shown(value)}.")
        if not (fitting := self.fit(tuple(value))):
            raise DataError(f"the keys {shown(list(value))} fit no known shape. {self.advice}")
        rest = {fold(key): item for key, item in value.items()}
        if len(rest) < len(value):  # two keys differ only in their spelling, so the plain one wins
            rest |= {key: item for key, item in value.items() if key in rest}
        # Where shapes are mixed in a table, each row has every column.
        shape = next((each for each in fitting if all(rest[key] is not None for key in each.keys)), fitting[0])
        record = self._record(shape, rest)
        return shape, record, [key for key, item in rest.items() if item and key]

    def _fit(self, keys: tuple[str, ...]) -> list[Shape]:
        present = set(map(fold, keys))
        return [shape for shape in self._shapes if present.issuperset(shape.keys)]

    def _record(self, shape: Shape, rest: dict[str, Any]) -> Record:
        """Takes from `rest` what it uses."""
        key = shape.keys[0]
        if shape.kind == "tokens":
            return _tokens(rest)
        if shape.kind == "text":
            return _document(rest.pop(key), key)
        messages = read_messages(rest.pop(key), key) if shape.kind == "chat" else _pair(rest, *shape.keys)
        if all(message["role"] != "assistant" for message in messages):
            raise DataError(f'"{shape.keys[-1]}" has no assistant turn, so there is nothing to learn from. Add one.')
        if messages[0]["role"] != "system" and rest.get(self._system):
            messages.insert(0, {"role": "system", "content": text_of(rest.pop(self._system), f'"{self._system}"')})
        try:
            tools = read_tools(rest.get("tools"))
        except DataError:
            if shape.kind == "chat":
                raise
            return Conversation(messages)  # beside a pair, it is just another column
        rest.pop("tools", None)
        return Conversation(messages, tools)


def _document(value: Any, key: str) -> Document:
    if not (text := text_of(value, f'"{key}"')):
        raise DataError(f'"{key}" is empty, so there is nothing to learn from.')
    return Document(text)


def _pair(rest: dict[str, Any], asked: str, answered: str) -> list[Message]:
    prompt, answer = _turns(rest[asked], asked, "user"), _turns(rest.pop(answered), answered, "assistant")
    rest.pop(asked, None)
    if asked == "instruction" and rest.get("input") not in (None, ""):
        instruction, given = prompt[-1]["content"], text_of(rest.pop("input"), '"input"')
        prompt[-1] |= {"content": f"{instruction}\n\n{given}", "instruction": instruction, "input": given}
    return prompt + answer


def _turns(value: Any, key: str, role: str) -> list[Message]:
    if are_messages(value):
        return read_messages(value, key)
    return [{"role": role, "content": text_of(value, f'"{key}"')}]


def _tokens(rest: dict[str, Any]) -> Tokens:
    ids, labels, mask = (structured(rest.pop(key, None)) for key in ("input_ids", "labels", "attention_mask"))
    tokens = Tokens(ids, ids if labels is None else labels)
    for key, ids in tokens._asdict().items():
        if not isinstance(ids, list) or set(map(type, ids)) != {int}:
            raise DataError(f'"{key}" must be a list of whole numbers, with at least one.')
    if len(tokens.labels) != len(tokens.input_ids):
        raise DataError(
            f'"labels" has {len(tokens.labels)} entries and "input_ids" has {len(tokens.input_ids)}. '
            f"Give one label for each token, and {IGNORE} where there is none."
        )
    if mask is None:
        return tokens
    if not isinstance(mask, list) or len(mask) != len(tokens.input_ids) or any(kept not in (0, 1) for kept in mask):
        raise DataError('"attention_mask" must have a 0 or a 1 for each token.')
    return Tokens(*(list(compress(ids, mask)) for ids in tokens))
