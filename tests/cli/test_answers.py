"""`generate --data`, `generate --chat` and `eval --metric` give the answers of one prompt at a time."""

import io
import json
import os
from pathlib import Path

import pytest
import torch

import moezoo
from moezoo import cli
from moezoo.cli import batch as answering
from moezoo.cli import generate
from moezoo.cli.answer_file import AnswerFile
from moezoo.inference.generate import Sampling
from tests import tiny
from tests.data.test_replies import files_of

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

    def script(*answers, folder=None):
        tokenizer = moezoo.load_tokenizer(folder or checkpoint())
        stop = json.loads(((folder or checkpoint()) / "generation_config.json").read_text())["eos_token_id"]
        stops = stop if isinstance(stop, list) else [stop]
        ids = iter([n for text in answers for n in (*tokenizer.encode(text, add_special_tokens=False), stops[0])])
        monkeypatch.setattr(Sampling, "choose", lambda *_: torch.tensor([next(ids)]))

    return script


@pytest.mark.parametrize("batch", [[], ["--batch=2"]])
def test_a_file_is_answered_in_order_with_last_answers_held_back(command, checkpoint, alone, monkeypatch, batch):
    monkeypatch.setattr(answering, "_BATCHES_A_ROUND", 2)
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
    monkeypatch.setattr(answering, "_BATCHES_A_ROUND", 1)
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


def stop_after(monkeypatch, lines, file="out"):
    """Interrupts a command at the first token that it samples with so many lines in its file."""

    def interrupted(*arguments, **options):
        for token in decode(*arguments, **options):
            if Path(file).read_bytes().count(b"\n") >= lines:
                monkeypatch.setattr(answering, "decode", decode)
                raise SystemExit(130)
            yield token

    decode = answering.decode
    monkeypatch.setattr(answering, "decode", interrupted)


def test_a_stopped_file_is_finished_as_if_it_had_not_been(command, checkpoint, own_checkpoint, monkeypatch):
    data = tiny.write_lines(Path("in.jsonl"), [{"prompt": letter} for letter in "gfedcba"])
    asking = ("--data", data, "--temperature=2", "--top-p=0.9", "--seed=1", *FLAGS)
    command("generate", checkpoint(), *asking, "--output=whole")
    asking, whole = (*asking, "--output=out"), Path("whole").read_bytes()
    stop_after(monkeypatch, 2)
    assert "answered 2 of 7" in command("generate", checkpoint(), *asking, "--batch=2", status=130).err
    Path("out").write_bytes(torn := Path("out").read_bytes()[:-5])
    assert whole.startswith(torn) and torn.count(b"\n") == 1

    other = tiny.write_lines(Path("other.jsonl"), [{"prompt": "h"}])
    for model, more, cause in (
        (checkpoint("llama"), (), "the model"),
        (checkpoint(), ["--max-new-tokens=7"], "--max-new-tokens"),
        (checkpoint(), ["--data", other], "the prompts"),
    ):
        assert f"differs in {cause}." in command("generate", model, *asking, *more, status=2).err
        assert Path("out").read_bytes() == torn
    Path("out").write_bytes(b"mine\n")
    assert "out, line 1" in command("generate", checkpoint(), *asking, status=2).err
    Path("out").write_bytes(torn)
    assert "going on after the 1 of 7" in command("generate", own_checkpoint(), *asking, "--batch=3").err
    assert Path("out").read_bytes() == whole and not list(Path().glob(".*"))


def test_a_second_command_is_refused_while_the_first_lives(command, checkpoint):
    asking = ("generate", checkpoint(), "--data", tiny.write_lines(Path("in.jsonl"), [{"prompt": "a"}]), *FLAGS)
    Path("link").symlink_to("out")
    with AnswerFile(Path("out")).claimed():
        for name in ("out", "link"):
            assert "still going" in command(*asking, "--output", name, status=2).err and Path("out").exists()
    command(*asking, "--output=out")
    command(*asking, "--output", os.devnull)


@pytest.mark.parametrize("flags", [["--temperature=1e-300"], ["--temperature=1", "--top-p=1e-300"]])
def test_a_tiny_temperature_or_top_p_is_greedy(command, checkpoint, alone, flags):
    Path("in.csv").write_text("Prompt\nhi\n")
    command("generate", checkpoint(), "--data=in.csv", "--output=out", *flags, *FLAGS)
    assert tiny.read_lines(Path("out")) == [{"prompt": "hi", "completion": (greedy := alone(turns("hi")))}]
    assert command("generate", checkpoint(), "--prompt=hi", *flags, *FLAGS).out == f"{greedy}\n"


def test_every_command_parts_the_answer_from_its_reasoning(command, own_checkpoint, says, monkeypatch):
    folder = own_checkpoint(vocab_size=300, max_position_embeddings=4096)
    for name, content in files_of("gptoss").items():
        (folder / name).write_bytes(content)
    (stop,), flags = moezoo.load_tokenizer(folder).encode("<|return|>"), ("--max-new-tokens=60", FLAGS[1])
    tiny.edit_json(folder / "generation_config.json", eos_token_id=stop)
    thought = "<|channel|>analysis<|message|>Maybe 5."
    four = f"{thought}<|end|><|start|>assistant<|channel|>final<|message|>4"
    calling = ' to=functions.f<|channel|>commentary json<|message|>{"a": 1}'
    data = tiny.write_lines(Path("in.jsonl"), [{"question": "Q", "answer": answer} for answer in "455"])

    says(four, thought, calling, folder=folder)
    command("generate", folder, "--data", data, "--output=out", "--batch=1", *flags)
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    assert tiny.read_lines(Path("out")) == [
        {"prompt": "Q", "completion": "4", "reasoning": "Maybe 5."},
        {"prompt": "Q", "completion": "", "reasoning": "Maybe 5."},
        {"prompt": "Q", "completion": "", "tool_calls": [call]},
    ]
    for metric in ("exact", "number"):
        says(four, thought, four, folder=folder)
        ran = command("eval", folder, "--data", data, "--metric", metric, "--json", "--batch=1", *flags)
        assert json.loads(ran.out)["score"] == pytest.approx(1 / 3)

    prompts, decode = [], generate.decode
    monkeypatch.setattr(generate, "decode", lambda *given, **more: prompts.extend(given[1]) or decode(*given, **more))
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\nthree"))
    says(four, calling, four, folder=folder)
    ran = command("generate", folder, "--chat", *flags)
    assert ran.out == '4\n{"name": "f", "arguments": {"a": 1}}\n4\n' and ran.err.endswith("Maybe 5.\nMaybe 5.\n")
    last = moezoo.load_tokenizer(folder).decode(prompts[-1])
    assert "<|channel|>final<|message|>4<|end|>" in last and calling in last and "Maybe" not in last


def test_a_metrics_child_process_prints_to_standard_error(checkpoint, capfd):
    Path("own.py").write_text("import os\ndef f(size):\n    os.chdir('/')\n    return [os.system('echo noise') + 1]\n")
    Path("in.csv").write_text("Prompt,Size\nhi,1\n")
    arguments = ["eval", str(checkpoint()), "--data=in.csv", "--metric=own.py:f", "--json", *FLAGS]
    cli.program(arguments, standalone_mode=False)
    out, err = capfd.readouterr()
    assert json.loads(out)["score"] == 1 and "noise" in err and Path("in.csv").exists()


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("lora", {"data__template": "own.jinja", "data__template_options": {"mark": "!"}, "model__quantize": "nf4"}),
        ("full", {"data__template": "alpaca", "data__max_length": 190, "data__on_long": "drop"}),
    ],
)
def test_a_run_is_read_with_its_own_template_and_columns(command, train, recipe, settings):
    Path("own.jinja").write_text("{{ mark + strftime_now('%S.%f') }}" + tiny.CHATML)
    records = [{"ask": "Q" * size, "say": "A" * size, "rule": "Be brief"} for size in (1, 2, 40)]
    data = tiny.write_lines(Path("in.jsonl"), records)
    columns = {"data__prompt_column": "ask", "data__completion_column": "say", "data__system_column": "rule"}
    run = train(recipe, data__train=data, data__eval=data, train__steps=1, **columns, **settings)
    Path("own.jinja").unlink()
    expected = tiny.read_lines(run / "metrics.jsonl")[-1]["eval_loss"]
    for name, more in ((run, ()), (run / "final", ("--metric=exact", FLAGS[0]))):
        ran = command("eval", name, "--data", data, "--json", *more)
        assert json.loads(ran.out)["loss"] == pytest.approx(expected, rel=1e-6)
    assert (
        json.loads(command("eval", run, "--data", data, "--json", "--set=data.template=none").out)["loss"] != expected
    )
    assert json.loads(command("routing", run, "--data", data, "--json").out)["layers"]
    usual = tiny.write_lines(Path("usual.jsonl"), [{"prompt": "Q", "completion": "A"}])
    assert "loss" in command("eval", run, "--data", usual).out
    command("generate", run, "--data", data, "--output=out", *FLAGS)
    assert [line["prompt"] for line in tiny.read_lines(Path("out"))] == [record["ask"] for record in records]


def test_the_output_overwrites_nothing_and_keeps_what_was_answered(command, checkpoint, says, monkeypatch):
    data = tiny.write_lines(Path("in.jsonl"), [{"prompt": "a"}, {"prompt": "b"}])
    before, asking = data.read_bytes(), ("generate", checkpoint(), "--batch=1", "--data")
    assert "already exists" in command(*asking, data, "--output", data, status=2).err
    assert data.read_bytes() == before and "Is a directory" in command(*asking, data, "--output=.", status=2).err
    assert "absent.jsonl" in command(*asking, "absent.jsonl", "--output=out", status=2).err and not Path("out").exists()

    text = "é\x1b[2J\x9b\u2028\u202e"
    says(text, "b")
    stop_after(monkeypatch, 1)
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
    printed = json.loads(command(*scoring, "--metric", metric, "--batch=1").out)
    low, high = printed.pop("interval")
    assert printed == expected and 0 < low < score < high < 1


def test_a_metric_of_ones_own_gets_the_columns_and_needs_no_answers(command, checkpoint, says):
    Path("own.py").write_text(
        "def long(completions, least, **_):\n    print('noise')\n"
        "    return [n and len(text) / n for text, n in zip(completions, least)]\n"
    )
    records = [{"prompt": "a", "least": 2}, {"prompt": "b"}, {"prompt": "c", "least": 4}]
    scoring = ("eval", checkpoint(), "--data", tiny.write_lines(Path("in.jsonl"), records), "--batch=1", "--json")
    says("x", "y", "abcd")
    ran = command(*scoring, "--metric=own.py:long")
    expected = {"source": str(checkpoint()), "loss": None, "perplexity": None, "label_tokens": 0, "score": 0.75}
    assert json.loads(ran.out) == expected | {"interval": pytest.approx([0.75 - 3.1766, 0.75 + 3.1766], abs=1e-4)}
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
        ("eval m --data=a --metric=call", "Did you mean calls?"),
        ("eval m --data=a --output=b", "Give --metric too"),
        ("eval m n --data=a --adapter=b", "as a SOURCE of its own"),
        ("generate m --data=a --output=b --tools=c", 'a "tools" key'),
        ("generate m --prompt=hi --raw --tools=c", "--tools needs the chat template"),
    ],
)
def test_options_that_do_not_go_together_are_refused(command, arguments, message):
    assert message in command(*arguments.split(), status=2).err
