"""`generate --data`, `generate --chat` and `eval --metric` give the answers of one prompt at a time."""

import io
import json
from pathlib import Path

import pytest
import torch

import moezoo
from moezoo.inference.generation import Sampling
from moezoo.job import completing
from tests import tiny

FLAGS = ("--max-new-tokens=6", "--set=model.dtype=float32")


def turns(*texts, system=None):
    chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *chat] if system else chat


@pytest.fixture
def alone(checkpoint):
    """Answers a chat, or continues a text, through the Python interface."""
    model, tokenizer = moezoo.from_pretrained(checkpoint()), moezoo.load_tokenizer(checkpoint())

    def answer(prompt):
        is_text = isinstance(prompt, str)
        text = prompt if is_text else tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
        ids = tokenizer.encode(text, add_special_tokens=is_text)
        new = moezoo.generate(model, torch.tensor([ids]), max_new_tokens=6)[0, len(ids) :]
        return tokenizer.decode(new, skip_special_tokens=True)

    return answer


@pytest.fixture
def says(checkpoint, monkeypatch):
    """Has the model give these answers, one prompt at a time."""

    def script(*answers):
        tokenizer = moezoo.load_tokenizer(checkpoint())
        stop = json.loads((checkpoint() / "generation_config.json").read_text())["eos_token_id"]
        stops = stop if isinstance(stop, list) else [stop]
        ids = iter([n for text in answers for n in (*tokenizer.encode(text, add_special_tokens=False), stops[0])])
        monkeypatch.setattr(Sampling, "choose", lambda *_: torch.tensor([next(ids)]))

    return script


@pytest.mark.parametrize("batch", [[], ["--batch=2"]])
def test_a_file_is_answered_in_order_with_last_answers_held_back(command, checkpoint, alone, monkeypatch, batch):
    monkeypatch.setattr(completing, "_BATCHES_A_ROUND", 2)
    records = [
        {"prompt": "zebra", "completion": "held back"},
        {"messages": turns("a", "b", "c", "held back", system="Be brief")},
        {"question": "ant", "system": "Be long"},
        {"text": "Once upon"},
        {"instruction": "Add", "input": "1 2", "output": "3"},
    ]
    asked = [turns("zebra"), turns("a", "b", "c", system="Be brief"), turns("ant", system="Be long")]
    expected = list(map(alone, [*asked, "Once upon", turns("Add\n\n1 2")]))
    data = tiny.write_lines(Path("in.jsonl"), records)
    ran = command("generate", checkpoint(), "--data", data, "--output=new/out.jsonl", *batch, *FLAGS)
    prompts = ["zebra", asked[1], "ant", "Once upon", "Add\n\n1 2"]
    lines = [{"prompt": prompt, "completion": text} for prompt, text in zip(prompts, expected, strict=True)]
    assert tiny.read_lines(Path("new/out.jsonl")) == lines and len(set(expected)) > 2
    assert not ran.out and "answers were cut at 6 tokens" in ran.err


def test_a_seed_repeats_a_files_samples_and_no_round_repeats_another(command, checkpoint, monkeypatch):
    monkeypatch.setattr(completing, "_BATCHES_A_ROUND", 1)
    data = tiny.write_lines(Path("in.jsonl"), [{"prompt": "hi"}] * 4)
    for name in "ab":
        command(
            "generate",
            checkpoint(),
            "--data",
            data,
            "--output",
            name,
            "--batch=2",
            "--temperature=3",
            "--seed=1",
            *FLAGS,
        )
    assert Path("a").read_bytes() == Path("b").read_bytes() and len(set(Path("a").read_bytes().splitlines())) == 4


def test_the_output_overwrites_nothing_and_keeps_what_was_answered(command, checkpoint, says, monkeypatch):
    data = tiny.write_lines(Path("in.jsonl"), [{"prompt": "a"}, {"prompt": "b"}])
    before, asking = data.read_bytes(), ("generate", checkpoint(), "--batch=1", "--data")
    assert "already exists" in command(*asking, data, "--output", data, status=2).err
    assert data.read_bytes() == before and "Is a directory" in command(*asking, data, "--output=.", status=2).err
    assert "absent.jsonl" in command(*asking, "absent.jsonl", "--output=out", status=2).err and not Path("out").exists()

    def interrupted(*arguments, **options):
        if arguments[1] != (first := firsts.setdefault(0, arguments[1])):
            raise SystemExit(130)
        return decode(arguments[0], first, *arguments[2:], **options)

    decode, firsts, text = completing.decode, {}, "é\x1b[2J\x9b\u2028\u202e"
    says(text)
    monkeypatch.setattr(completing, "decode", interrupted)
    monkeypatch.setattr(completing, "_BATCHES_A_ROUND", 1)
    assert "only the first 1 of 2" in command(*asking, data, "--output=out", status=130).err
    written = Path("out").read_text(encoding="utf-8")
    assert written[:-1].isprintable() and "é" in written and json.loads(written)["completion"] == text


def test_a_chat_remembers_its_turns(command, checkpoint, alone, monkeypatch):
    first = alone(turns("one", system="Be brief"))
    second = alone(turns("one", first, "two", system="Be brief"))
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo"))
    assert command("generate", checkpoint(), "--chat", "--system=Be brief", *FLAGS).out == f"{first}\n{second}\n"
    assert command("generate", checkpoint(), "--prompt=one", "--system=Be brief", *FLAGS).out == f"{first}\n"
    assert second != alone(turns("two", system="Be brief"))


@pytest.mark.parametrize(("metric", "score"), [("exact", 0.25), ("number", 0.75)])
def test_a_metric_adds_a_score_to_the_loss(command, checkpoint, says, metric, score):
    pairs = zip("abcd", ["4", "#### 1,000", "7", "-2"], strict=True)
    data = tiny.write_lines(Path("in.jsonl"), ({"question": question, "answer": answer} for question, answer in pairs))
    scoring = ("eval", checkpoint(), "--data", data, "--json")
    expected = json.loads(command(*scoring).out) | {"score": score}
    says(" 4\n", "1000.0", "3 + 4 = 7.", "2")
    assert json.loads(command(*scoring, "--metric", metric, "--batch=1").out) == expected


def test_a_metric_of_ones_own_gets_the_columns_and_needs_no_answers(command, checkpoint, says):
    Path("own.py").write_text(
        "def long(completions, least, **_):\n    print('noise')\n"
        "    return [n and len(text) / n for text, n in zip(completions, least)]\n"
    )
    records = [{"prompt": "a", "least": 2}, {"prompt": "b"}, {"prompt": "c", "least": 4}]
    scoring = ("eval", checkpoint(), "--data", tiny.write_lines(Path("in.jsonl"), records), "--batch=1", "--json")
    says("x", "y", "abcd")
    ran = command(*scoring, "--metric=own.py:long")
    assert json.loads(ran.out) == {"loss": None, "perplexity": None, "label_tokens": 0, "score": 0.75}
    assert "None for 1 of 3 records" in ran.err and "No loss is measured" in ran.err
    assert "needs an answer to compare with" in command(*scoring, "--metric=exact", status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate m", "Give one of"),
        ("generate m --chat --prompt=hi", "Give one of"),
        ("generate m --data=a", "needs --output"),
        ("generate m --prompt=hi --output=a", "--output does not go with --prompt"),
        ("generate m --data=a --output=b --system=c", 'a "system" key'),
        ("generate m --prompt=hi --raw --system=c", "--raw leaves out"),
        ("eval m --data=a --max-new-tokens=4", "Give --metric too"),
        ("eval m --data=a --metric=exakt", "exact"),
    ],
)
def test_options_that_do_not_go_together_are_refused(command, arguments, message):
    assert message in command(*arguments.split(), status=2).err
