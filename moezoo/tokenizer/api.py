"""The tokenizer that a caller loads, which takes batches and pads them as one of `transformers` does."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from moezoo.arguments import refuse_others
from moezoo.errors import UsageError
from moezoo.hf.hub import TOKENIZER_CONFIG, parse_object
from moezoo.hf.source import Name, Source
from moezoo.tokenizer.schemas import schema_of
from moezoo.tokenizer.tokenizer import Messages, Tokenizer, template_fault

_SIDES = ("left", "right")
_PADDINGS = (False, True, "do_not_pad", "longest", "max_length")
_SETTABLE = ("padding_side", "truncation_side", "model_max_length", "bos_token_id", "eos_token_id", "pad_token_id")
_NEUTRAL = {"return_attention_mask": True, "return_token_type_ids": False, "return_offsets_mapping": False}


def load_tokenizer(
    source: Name, *, revision: str | None = None, token: str | bool | None = None, padding_side: str | None = None
) -> "BatchTokenizer":
    """Loads the tokenizer of a hub id, a model's folder, an adapter or a run."""
    opened = Source(source, revision=revision, token=token)
    tokenizer = BatchTokenizer(opened.files, str(source), template_fault(opened))
    if padding_side is not None:
        tokenizer.padding_side = padding_side
    return tokenizer


class Encodings(dict[str, Any]):
    """Holds `input_ids` and `attention_mask`, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def to(self, device: Any) -> Self:
        if isinstance(self["input_ids"], list):
            raise UsageError('Only tensors move to a device. Call the tokenizer with return_tensors="pt".')
        self.update({name: tensor.to(device) for name, tensor in self.items()})
        return self


class BatchTokenizer(Tokenizer):
    def __init__(self, files: Mapping[str, bytes], name: str, fault: str) -> None:
        super().__init__(files, name, template_fault=fault)
        self._source, self._file = (dict(files), name, fault), files.get("tokenizer.json", b"{}")
        self._config = parse_object(files.get(TOKENIZER_CONFIG, b"{}"), TOKENIZER_CONFIG)
        self.truncation_side = self._config.get("truncation_side") or "right"
        self.model_max_length = self._config.get("model_max_length") or int(1e30)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.endswith("_side") and value not in _SIDES:
            raise UsageError(f'{name} must be "left" or "right", not {value!r}.')
        if not (name.startswith("_") or name in (*_SETTABLE, "pad_token")):
            raise UsageError(f"The tokenizer's {name} cannot be set. Edit its files in a copy of the model's folder.")
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets a `DataLoader` send it to spawned workers, with what the caller has set."""
        return type(self), self._source, {name: getattr(self, name) for name in _SETTABLE}

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    @cached_property
    def padding_side(self) -> str:
        pads_left = str(self._config.get("tokenizer_class")).startswith(("LlamaTokenizer", "GemmaTokenizer"))
        side = self._config.get("padding_side") or (json.loads(self._file).get("padding") or {}).get("direction")
        return str(side or ("left" if pads_left else "right")).lower()

    @property
    def bos_token(self) -> str | None:
        return self._text(self.bos_token_id)

    @property
    def eos_token(self) -> str | None:
        return self._text(self.eos_token_id)

    @property
    def pad_token(self) -> str | None:
        return self._text(self.pad_token_id)

    @pad_token.setter
    def pad_token(self, token: str) -> None:
        if not isinstance(token, str) or (index := self._backend.token_to_id(token)) is None:
            raise UsageError(f"pad_token must be a known token, such as tokenizer.eos_token, not {token!r}.")
        self.pad_token_id = index

    def _text(self, index: int | None) -> str | None:
        return None if index is None else self._backend.id_to_token(index)

    def __call__(
        self,
        text: str | Iterable[str],
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        padding_side: str | None = None,
        truncation: bool = False,
        max_length: int | None = None,
        return_tensors: str | None = None,
        **others: Any,
    ) -> Encodings:
        """Encodes a text or a list of them. `max_length` is for `truncation`, and for `padding="max_length"`."""
        refuse_others("The tokenizer", others, _NEUTRAL)
        _check_choice("padding", padding, _PADDINGS)
        _check_choice("padding_side", padding_side, (None, *_SIDES))
        _check_choice("truncation", truncation, (False, True))
        _check_choice("return_tensors", return_tensors, (None, "pt"))
        limit = self._limit(max_length, truncates=truncation, fills=padding == "max_length")
        texts = list(text) if isinstance(text, Iterable) and not isinstance(text, str) else [text]
        rows = [self._cut(each, limit if truncation else None, add_special_tokens) for each in texts]
        width = 0
        if padding not in (False, "do_not_pad"):
            if self.pad_token_id is None:
                raise UsageError("The tokenizer has no padding token. Set tokenizer.pad_token = tokenizer.eos_token.")
            width = limit if padding == "max_length" else max(map(len, rows), default=0)

        def padded(row: list[int], filler: Any) -> list[int]:
            fill = [filler] * (width - len(row))
            return fill + row if (padding_side or self.padding_side) == "left" else row + fill

        ids, masks = [padded(row, self.pad_token_id) for row in rows], [padded([1] * len(row), 0) for row in rows]
        columns = {"input_ids": ids, "attention_mask": masks}
        if return_tensors is None:
            return Encodings({name: each[0] if isinstance(text, str) else each for name, each in columns.items()})
        if len(set(map(len, ids))) > 1:
            fix = "truncation" if padding == "max_length" else "padding"
            raise UsageError(f"The texts differ in length, so they make no tensor. Pass {fix}=True.")
        import torch  # which text alone does not need

        return Encodings({name: torch.tensor(each, dtype=torch.long) for name, each in columns.items()})

    def _limit(self, max_length: int | None, *, truncates: bool, fills: bool) -> int:
        if max_length is None:
            if fills and self.model_max_length > 2**32:
                raise UsageError('padding="max_length" needs max_length, as the tokenizer has none of its own.')
            return int(self.model_max_length)
        if not (isinstance(max_length, int) and max_length > 0):
            raise UsageError(f"max_length must be a whole number above 0, not {max_length!r}.")
        if not (truncates or fills):
            raise UsageError('max_length needs truncation=True or padding="max_length".')
        return max_length

    def _cut(self, text: str, limit: int | None, add_special_tokens: bool) -> list[int]:
        ids = super().encode(text, add_special_tokens=False)
        before, after = self._ends if add_special_tokens else ((), ())
        if limit is not None and len(ids) > (room := max(0, limit - len(before) - len(after))):
            ids = ids[len(ids) - room :] if self.truncation_side == "left" else ids[:room]
        return [*before, *ids, *after]

    def encode(self, text: str, **options: Any) -> Any:
        if not isinstance(text, str):
            raise UsageError(f"encode takes one string, not a {type(text).__name__}. For a list, call the tokenizer.")
        return self(text, **options)["input_ids"]

    def decode(self, ids: Any, *, skip_special_tokens: bool = False, **others: Any) -> Any:
        """Returns the text of one id or a row of them, or a list of texts for a batch."""
        refuse_others("decode", others, {"clean_up_tokenization_spaces": False})
        if isinstance(ids, str):
            raise UsageError("decode takes token ids, not text.")
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        ids = [ids] if isinstance(ids, int) else list(ids)
        if ids and (isinstance(ids[0], Sequence) or getattr(ids[0], "ndim", 0)):
            return self.batch_decode(ids, skip_special_tokens=skip_special_tokens)
        if (least := min(ids, default=0)) < 0:
            raise UsageError(f"{int(least)} is no token id. To decode labels, leave out those that are ignored.")
        return super().decode(ids, skip_special_tokens=skip_special_tokens)

    def batch_decode(self, sequences: Iterable[Any], **options: Any) -> list[str]:
        return [self.decode(ids, **options) for ids in sequences]

    def apply_chat_template(
        self,
        messages: Messages | Sequence[Messages],
        *,
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = False,
        tokenize: bool | None = None,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        """Renders a chat, or a list of them, as text. Encode that with `add_special_tokens=False`.

        With `tokenize`, or an option of calling the tokenizer, it does so itself. Other options go to the template.
        """
        keys = ("padding", "truncation", "max_length", "return_tensors")
        encoding = {key: options.pop(key) for key in keys if key in options}
        words = re.findall(r"\w+", f"{self._template} {self._tool_template}")
        if unread := options.keys() - words:
            raise UsageError(f"apply_chat_template does not take {min(unread)}, nor does this template. Leave it out.")
        is_batch = bool(messages) and isinstance(messages[0], list | tuple)
        chats: Any = messages if is_batch else [messages]
        if not all(isinstance(message, Mapping) for chat in chats for message in chat):
            raise UsageError('A chat is a list of messages, as in [{"role": "user", "content": "Hello"}].')
        tools = tools and [schema_of(each) if callable(each) else each for each in tools]
        texts = [self._apply(chat, tools, add_generation_prompt, options) for chat in chats]
        if not (bool(encoding or return_dict) if tokenize is None else tokenize):
            refuse_others("With tokenize=False, apply_chat_template", encoding, dict.fromkeys(keys, False))
            return texts if is_batch else texts[0]
        encoded = self(texts if is_batch else texts[0], add_special_tokens=False, **encoding)
        return encoded["input_ids"] if return_dict is False else encoded


def _check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise UsageError(f"{name} cannot be {value!r}. Choose from: {', '.join(map(repr, choices))}.")
