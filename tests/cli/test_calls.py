"""`eval --metric calls` and `generate --tools`."""

import io
import json
from datetime import datetime
from pathlib import Path

import pytest

import moezoo
from moezoo.cli import batch, generate
from moezoo.data.calls import CallEncoder, are_same_calls
from moezoo.data.replies import call
from tests import tiny
from tests.cli.test_answers import says  # noqa: F401
from tests.data.test_replies import PUBLISHED, files_of

FLOAT32, CHATML, LONG = "--set=model.dtype=float32", "--set=data.template=chatml", "--set=data.max_length=999"
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def chat(*answers):
    """Each answer is a list of calls, which the tool replies to, or a text, which the user does."""
    turns = [{"role": "user", "content": "Go"}]
    for answer in answers:
        is_text = isinstance(answer, str)
        turns.append({"role": "assistant"} | {"content" if is_text else "tool_calls": answer})
        turns.append({"role": "user" if is_text else "tool", "content": "Fine"})
    return {"messages": [*turns, {"role": "assistant", "content": "Done"}], "tools": TOOLS}


def written(*calls):
    return "".join(f"<tool_call>{json.dumps(each['function'])}</tool_call>" for each in calls)


def watch_prompts(monkeypatch, module, folder):
    prompts, decode, tokenizer = [], module.decode, moezoo.load_tokenizer(folder)

    def watched(model, given, *rest, **options):
        prompts.extend(map(tokenizer.decode, given))
        return decode(model, given, *rest, **options | {"in_order": True})

    monkeypatch.setattr(module, "decode", watched)
    return prompts


@pytest.mark.parametrize(
    ("ours", "theirs", "are_same"),
    [
        ({"a": 1, "b": {"c": [2.0], "d": None}}, {"b": {"d": None, "c": [2]}, "a": 1.0}, True),
        ({"a": 1}, {"a": "1"}, False),
        ({"a": [1]}, {"a": [True]}, False),
        ({"a": [1, 2]}, {"a": [2, 1]}, False),
        ({"a": {}}, {"a": []}, False),
        ({"a": 1}, {"a": 1, "b": 2}, False),
    ],
)
def test_arguments_are_compared_as_values(ours, theirs, are_same):
    assert are_same_calls([call("f", ours)], [call("f", theirs)]) == are_same


def test_each_turn_with_calls_is_written_after_its_true_history(command, checkpoint, says, monkeypatch):  # noqa: F811
    one, two, other = call("f", {"n": 1}), call("f", {"n": 2}), call("g", {"n": 1})
    as_text = {"id": "7", "function": {"name": "f", "arguments": '{"n": 1.0}'}}
    records = [chat([as_text], "Hm", [one, two]), chat("None"), chat([one], [one]), chat(written(two))]
    data, prompts = tiny.write_lines(Path("in.jsonl"), records), watch_prompts(monkeypatch, batch, checkpoint())
    says(written(one), "Now. " + written(two, one), written(other), written(one, one), written(two))
    ran = command("eval", checkpoint(), "--data", data, "--metric=calls", "--batch=1", "--output=out", CHATML, LONG)
    lines = tiny.read_lines(Path("out"))
    assert [(line["line"], line["score"]) for line in lines] == [(1, 1), (1, 1), (3, 0), (3, 0), (4, 1)]
    assert (lines[2]["tool_calls"], lines[2]["reference"], lines[0]["reference"]) == ([other], [one], [one])
    assert "score 0.6000  over 5 turns" in ran.out and "1 of 4 records left out, as they have no call" in ran.err
    assert all("<tools>" in prompt and "Done" not in prompt for prompt in prompts)
    assert [prompt.count('"n": 1') for prompt in prompts] == [0, 1, 0, 1, 0] and '"g"' not in prompts[3]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_that_prints_calls_can_be_scored(name):
    assert CallEncoder(files_of(name), name, 999, moezoo.Recipe.load("full").data, datetime.now())._carries_calls


def test_a_template_without_tools_is_refused_with_a_way_out_that_works(command, train, checkpoint, monkeypatch):
    data = tiny.write_lines(Path("in.jsonl"), [chat([expected := call("f", {})])])
    Path("tools.json").write_text(json.dumps(TOOLS))
    Path("strict.jinja").write_text("{{ raise_exception('No tools') if tools }}" + tiny.CHATML)
    scoring, asking = ("--data", data, "--metric=calls", FLOAT32), ("--prompt=Go", "--tools=tools.json", FLOAT32)
    for arguments in (("eval", checkpoint(), *scoring), ("generate", checkpoint(), *asking)):
        for template in ("auto", "strict.jinja"):
            assert "data.template=chatml" in command(*arguments, f"--set=data.template={template}", status=2).err
    with pytest.raises(moezoo.MoezooError, match=r"data\.template=chatml"):
        train(data__train=data)

    run = train(
        model__name=checkpoint("llama", max_position_embeddings=512),
        data__train=data,
        data__template="chatml",
        train__steps=60,
        optimizer__lr=0.01,
    )
    assert json.loads(command("eval", run, *scoring, "--json").out)["score"] == 1
    assert json.loads(command("generate", run, *asking).out) == expected["function"]
    monkeypatch.setattr("sys.stdin", io.StringIO("Go\nFine"))
    assert command("generate", run, "--chat", *asking[1:]).out.splitlines()[1:] == ["Done"]


def test_the_forms_of_a_file_of_tools(command, checkpoint, monkeypatch):
    prompts = watch_prompts(monkeypatch, generate, checkpoint())
    asking = ("generate", checkpoint(), "--prompt=Go", "--tools=tools.json", "--max-new-tokens=1", CHATML)
    assert "Cannot read tools.json" in command(*asking, status=2).err
    for given, encoding in ((TOOLS, "utf-8"), ({"tools": TOOLS}, "utf-8-sig"), ({"name": "f"}, "utf-16")):
        Path("tools.json").write_text(json.dumps(given), encoding)
        command(*asking)
    assert len(set(prompts)) == 1 and json.dumps(TOOLS[0]) in prompts[0]
    for text, cause in (
        ("[", "line 1"),
        ("[]", "has no tools"),
        ('[{"a": 1}]', 'tool 1 has no "name"'),
        ("3", "a list"),
    ):
        Path("tools.json").write_text(text)
        assert cause in command(*asking, status=2).err
