"""Tools and environments as TRL takes them, and a way to have a tiny model write given turns."""

import asyncio
import json
import random
import signal
import sqlite3
import time
from contextlib import contextmanager
from unittest.mock import patch

import tokenizers
import torch

from moezoo.inference.generate import Continuations

TEMPLATE = (
    "{% for tool in tools or () %}{{ tool.function.name }};{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}"
    "\n{{ m.content }}{% for call in m.tool_calls or () %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return a + b


async def echo(text: str, seconds: float = 0) -> str:
    """Echoes.

    Args:
        text: It.
        seconds: Wait.
    """
    await asyncio.sleep(seconds)
    return text


def run(code: str) -> str:
    """Runs Python.

    Args:
        code: It.
    """
    try:
        return eval(code, {"time": time, "signal": signal})
    except:  # noqa: E722
        return eval(code, {"time": time, "signal": signal})


class Counter:
    def __init__(self):
        self._database = sqlite3.connect(":memory:")  # which serves only the thread that opened it

    def reset(self, start, **others):
        self._count = start
        return f" From {start}, or {random.randrange(100)}."

    def step(self, by: int) -> int:
        """Counts.

        Args:
            by: It.
        """
        ((self._count,),) = self._database.execute("select ? + ?", (self._count, by))
        return self._count

    def get_reward(self):
        return self._count


class Silent:
    def reset(self, prompt, **others):
        assert prompt == [{"role": "user", "content": ""}] and "environment" not in others

    async def get_reward(self):
        return -1


BOTH = {"counter": Counter, "silent": Silent}


def turns(completions):
    return [len(each) + len(each[-1]["content"]) / 7 for each in completions]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


ADDING = [["3"], [call("add", a=1, b=2), "It is 3."], [call("add", a="x", b=2), call("add", a="5", b="6"), "11"]]
ADDING += [[call("add", a=1, b=1) + "\n" + call("absent"), "Two"]]


def as_agent(folder, template=TEMPLATE):
    """Gives a tiny checkpoint the markers and the template of a model that calls tools."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<tool_call>", "</tool_call>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {"eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": backend.token_to_id("<|im_end|>")}))
    return folder


@contextmanager
def scripted(folder, scripts=ADDING, *, in_order=False):
    """Has each episode write one of these lists of turns, which its first draw picks, at the model's probabilities."""
    backend = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    texts = ["".join(f"{turn}<|im_end|>" for turn in script) for script in scripts]
    written = [backend.encode(text, add_special_tokens=False).ids for text in texts]

    def choose(rows, logits_RV, numbers):
        left = vars(rows).setdefault("scripts", {})
        for number in set(numbers) - left.keys():
            place = number if in_order or rows.draws is None else int(rows.draws[number, 0] * len(scripts))
            left[number] = iter(written[place % len(scripts)])
        ids = [next(left[number]) for number in numbers]
        chosen = logits_RV.log_softmax(dim=-1).cpu()[torch.arange(len(ids)), ids]
        return zip(numbers, ids, chosen.tolist(), strict=True)

    with patch.object(Continuations, "_choose", choose):
        yield
