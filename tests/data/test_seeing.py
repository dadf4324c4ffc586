"""`moezoo data`, and what `train` says of the data."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import moezoo
from tests import tiny
from tests.data import templates
from tests.runs import rewind

PAIRS = [{"prompt": "Q" * count, "completion": "B"} for count in (1, 2, 2, 30, 99)]


def test_the_overview_needs_no_weights(command, own_checkpoint):
    (own_checkpoint() / "model.safetensors").unlink()
    tiny.write_lines(Path("a.jsonl"), [*PAIRS, {"oops": 1}])
    settings = ("--set=data.max_length=60", "--set=data.on_long=cut", "--set=data.on_error=skip")
    out = command("data", "a.jsonl", "--model", "own", *settings, "--set=train.batch_tokens=16384").out
    assert "a.jsonl: JSON Lines" in out and "6: 5 prompt/completion" in out
    assert "1 of 6 records skipped" in out and "1 of 6 records left out" in out and "4, with 1 duplicates" in out
    assert "of which 8 are learned" in out
    assert "#" * 40 in out and "of the computed tokens" in out
    assert out.count("<|start|>assistant\n⟦B<|end|>⟧\n") == 3


def test_the_overview_says_why_chats_were_split_and_needs_no_torch(own_checkpoint):
    tiny.write_tokenizer(folder := own_checkpoint(), templates.FORGETS_THOUGHTS)
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "B", "reasoning": "why"}]
    tiny.write_lines(Path("a.jsonl"), [turns, turns * 2])
    program = "import sys; sys.modules['torch'] = None; from moezoo.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "data", "a.jsonl", "--model", folder], capture_output=True)
    assert b"1 of 2 records split into several examples, as the chat template drops the reasoning" in done.stdout
    assert not done.stderr


@pytest.mark.parametrize(
    ("config", "length", "limit", "warns"),
    [
        ({}, 9, 257, True),
        ({}, 999, 256, False),
        ({}, 9, 2048, False),
        ({}, 999, 2048, True),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}}, 999, 1024, False),
    ],
)
def test_a_length_past_the_models_context_gets_a_warning(command, own_checkpoint, config, length, limit, warns):
    tiny.edit_json((folder := own_checkpoint()) / "config.json", **config)
    file = tiny.write_lines(Path("a.jsonl"), [{"text": "a" * length}])
    said = command("data", file, "--model", folder, f"--set=data.max_length={limit}").err
    assert ("past the context" in said and "(256 tokens)" in said) == warns


def test_the_json_is_itself_a_data_format(command, checkpoint):
    lines = command("data", tiny.write_lines(Path("a.jsonl"), PAIRS), "--model", checkpoint(), "--json").out
    assert [list(json.loads(line)) for line in lines.splitlines()] == [["input_ids", "labels"]] * 5
    Path("b.jsonl").write_text(lines)
    assert command("data", "b.jsonl", "--model", checkpoint(), "--json").out == lines


def test_text_from_a_file_is_never_markup_or_a_control_code(command, checkpoint):
    nasty = "[red]\x1b[2J\x9b\x07\r\u202e:smile:"
    file = tiny.write_lines(Path("a\x1b[1m.jsonl"), [{"prompt": nasty, "completion": nasty, nasty: 1}, {nasty: 1}])
    shown = command("data", file, "--model", checkpoint(), "--set=data.on_error=skip")
    refused = command("data", file, "--model", checkpoint(), status=2)
    assert r"⟦[red]\x1b[2J\x9b\x07\r\u202e:smile:" in shown.out
    assert all(character.isprintable() or character == "\n" for character in shown.out + shown.err + refused.err)


def test_train_prints_the_short_form_and_warns_of_overlap(command, checkpoint):
    for name, records in (("a.jsonl", PAIRS[:2]), ("b.jsonl", PAIRS[3:4]), ("dev.jsonl", PAIRS[2:])):
        tiny.write_lines(Path(name), records)
    files = ("--data", "a.jsonl", "--data", "b.jsonl", "--set=data.eval=dev.jsonl", "--set=train.compile=false")
    said = command("train", "lora", "--model", checkpoint(), *files, "--output", "run").err
    assert "data      3 examples (prompt/completion)" in said and "tokens    " not in said
    assert "2 of 3 evaluation examples also occur in the training data" in said
    assert "finished" in command("train", "run/recipe.toml", "--resume").err


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("model.embed_tokens.weight", lambda rows: rows[tiny.END].mul_(1e-6)),
        ("lm_head.weight", lambda rows: rows[-5:].copy_(rows[tiny.END] + 1e-3)),
    ],
)
def test_lora_trains_an_untrained_end_of_turn(train, own_checkpoint, capsys, key, change):
    tiny.edit_tensors((base := own_checkpoint()) / "model.safetensors", lambda tensors: change(tensors[key]))
    settings = {"model__name": base, "data__train": tiny.write_lines(Path("a.jsonl"), PAIRS), "output__dir": "run"}
    settings |= {"output__save_every": 2, "output__keep": 9, "train__batch_examples": 1}
    expected = tiny.outcome(run := train("lora", **settings))
    assert f"tokens    <|end|> ({tiny.END})" in capsys.readouterr().err
    moezoo.merge_lora(merged := moezoo.from_pretrained(run))
    moved = (merged.head_VD != moezoo.from_pretrained(base).head_VD).any(dim=1)
    assert moved.nonzero().tolist() == [[tiny.END]]
    rewind(run, 2)
    tiny.assert_close(tiny.outcome(train("lora", resume=True, **settings)), expected, 0)
