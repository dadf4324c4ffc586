"""Each usual spelling of a preference pair gives the same two documents."""

import json
import re
from pathlib import Path

import pytest

from moezoo.data.cache import load_data
from moezoo.data.preferences import PairEncoder
from moezoo.errors import DataError
from tests import tiny
from tests.data import templates


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def gpt(text):
    return {"from": "gpt", "value": text}


@pytest.fixture
def read(encoder):
    def run(*records, **settings):
        plain = encoder(**settings)
        made = PairEncoder(plain.files, plain.model, plain.vocab_size, plain.settings, plain.now)
        data = load_data(str(tiny.write_lines(Path("pairs.jsonl"), records)), made)
        return [tiny.bracketed(made.tokenizer, *document) for document in data.examples.documents], data

    return run


ONE_TURN = {
    "strings": {"prompt": "Q", "chosen": "good", "rejected": "bad"},
    "orca": {"system": "", "question": "Q", "chosen": "good", "rejected": "bad"},
    "responses": {"query": "Q", "response": "good", "rejected_response": "bad"},
    "alpaca": {"instruction": "Q", "input": "", "chosen": "good", "rejected": "bad"},
    "ultrafeedback": {
        "prompt": "Q",
        "chosen": chat("Q", "good"),
        "rejected": chat("Q", "bad"),
        "messages": chat("Q", "good"),
    },
}
GOOD, BAD = chat("P", "A", "Q", "good"), chat("P", "A", "Q", "bad")
HH = "\n\nHuman: P\n\nAssistant: A\n\nHuman: Q\n\nAssistant: "
TWO_TURNS = {
    "messages": {"prompt": GOOD[:3], "chosen": GOOD[3:], "rejected": BAD[3:]},
    "whole chats": {"chosen": GOOD, "rejected": BAD},
    "chosen_messages": {
        f"{key}_messages": [turn | {"loss_weight": float(turn["role"] == "assistant")} for turn in turns]
        for key, turns in (("chosen", GOOD), ("rejected", BAD))
    },
    "rejected_response": {"messages": GOOD, "rejected_response": "bad"},
    "rejected_response as turns": {"messages": GOOD, "rejected_response": BAD[3:]},
    "rejected_messages": {"messages": GOOD, "rejected_messages": BAD, "rejected_response": None},
    "cells of a table": {"chosen": json.dumps(GOOD), "rejected": json.dumps(BAD)},
    "hh": {"chosen": HH + "good", "rejected": HH + "bad"},
    "hh with a prompt of whole turns": {"prompt": HH.rpartition("\n\n")[0], "chosen": "good", "rejected": "bad"},
    "hh with a prompt": {"prompt": HH.rstrip(), "chosen": " good", "rejected": " bad"},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "P"}, gpt("A"), {"from": "human", "value": "Q"}],
        "chosen": gpt("good"),
        "rejected": gpt("bad"),
    },
}


@pytest.mark.parametrize("name", [*ONE_TURN, *TWO_TURNS])
def test_only_the_two_answers_are_learned(read, encoder, name):
    prompt, plain = chat("Q") if name in ONE_TURN else GOOD[:3], encoder()
    answers = [{"prompt": prompt, "completion": answer} for answer in ("good", "bad")]
    expected = load_data(str(tiny.write_lines(Path("answers.jsonl"), answers)), plain).examples
    documents, data = read((ONE_TURN | TWO_TURNS)[name])
    assert documents == [tiny.bracketed(plain.tokenizer, *example) for example in expected]
    assert data.examples.documents.labelled_N.tolist() == expected.labelled_N.tolist()
    assert len(data.examples) == 1 and data.report.has_chats and not data.report.unused_keys


def test_a_side_is_the_examples_that_supervised_tuning_makes_of_it(read, learned):
    sides = chat("P", "<think>x</think>A", "Q", "<think>y</think>good"), chat("P", "bad")
    pair, own = dict(zip(("chosen", "rejected"), sides, strict=True)), templates.FORGETS_THOUGHTS
    documents, data = read(ONE_TURN["strings"], pair, ONE_TURN["strings"], own=own)
    assert documents[2:5] == learned(sides, own=own) and documents[5:] == documents[:2]
    assert data.examples[[1]].roles() == ["chosen", "chosen", "rejected"]
    assert read(*data.examples.records())[1].digest == data.digest
    assert len(read(pair, ONE_TURN["strings"], own=own, max_length=50, on_long="drop")[0]) == 2


def test_a_system_prompt_reaches_both_answers_and_other_keys_are_reported(read):
    documents, data = read(ONE_TURN["strings"] | {"system": "Be brief", "score": 3})
    assert all("Be brief" in document for document in documents) and data.report.unused_keys == {"score"}


def test_pairs_with_no_difference_are_counted_and_left_out(read, capsys):
    equal, late = (
        {"prompt": "Q", "chosen": "a" * size, "rejected": "a" * size + end} for size, end in ((3, ""), (90, "b"))
    )
    long_prompt = ONE_TURN["strings"] | {"prompt": "Q" * 90}
    records = equal, late, ONE_TURN["strings"], long_prompt, {"chosen": GOOD, "rejected": GOOD}
    _, data = read(*records, max_length=60, on_long="cut")
    assert len(data.examples) == 1
    assert {fate: note.count for fate, note in data.report.notes.items()} == {
        "equal": 2,
        "equal_when_cut": 1,
        "unusable": 1,
    }
    assert "2 of 5 records left out, as the chosen and the rejected answer are equal" in capsys.readouterr().err


def test_one_long_answer_drops_its_pair(read):
    documents, data = read(
        ONE_TURN["strings"] | {"rejected": "b" * 90}, ONE_TURN["strings"], max_length=60, on_long="drop"
    )
    assert len(documents) == 2 and data.report.notes["dropped"].detail == ""


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "completion": "A"}, 'DPO needs "chosen" and "rejected"'),
        ({"chosen": "good", "rejected": "bad"}, "the answers have no prompt"),
        ({"prompt": "Q", "chosen": "good", "rejected": None}, '"rejected"'),
        ({"chosen": chat("Q", "good"), "rejected": chat("R", "bad")}, "part at message 1"),
        ({"chosen": GOOD, "rejected": GOOD[:3]}, "part at message 4"),
        ({"prompt": "Q", "chosen": GOOD[3:], "rejected": [BAD[3], BAD[1]]}, '"rejected" has several answers in a row'),
        ({"prompt": "Q", "chosen": "good", "rejected": ["bad", "worse"]}, '"rejected" must be a string'),
        ({"messages": GOOD, "rejected_response": [BAD[3]] * 2}, '"rejected_response" has several answers'),
        ({"chosen": {"input_ids": [1, 2]}, "rejected": {"input_ids": [1, 10**6]}}, "outside the model's vocabulary"),
    ],
)
def test_a_bad_pair_gets_its_line_and_its_cause(read, record, message):
    with pytest.raises(DataError, match=f"line 2: .*{message}"):
        read(ONE_TURN["strings"], record)


def test_moezoo_data_shows_pairs_and_prints_records_that_read_the_same(command, checkpoint):
    records = [ONE_TURN["strings"], {"prompt": "Q", "chosen": "a", "rejected": "a"}, TWO_TURNS["hh"]]
    path, model = tiny.write_lines(Path("pairs.jsonl"), records), f"--model={checkpoint()}"
    shown = command("data", path, model).out
    assert "1 of 3 records left out, as the chosen" in shown and "examples   2," in shown
    assert re.search(r"example 2, chosen,.*\u27e6good.*example 2, rejected,.*\u27e6bad", shown, re.DOTALL)
    Path("tokens.jsonl").write_text(printed := command("data", path, model, "--json").out)
    assert len(printed.splitlines()) == 2 and command("data", "tokens.jsonl", model, "--json").out == printed
    assert "only the recipe dpo" in command("data", path, model, "--recipe=lora", status=2).err


def test_a_recipe_says_how_a_file_with_chats_beside_its_pairs_is_read(command, checkpoint):
    arguments = "data", tiny.write_lines(Path("both.jsonl"), [ONE_TURN["ultrafeedback"]]), f"--model={checkpoint()}"
    assert list(json.loads(command(*arguments, "--json").out)) == ["input_ids", "labels"]
    assert list(json.loads(command(*arguments, "--json", "--recipe=dpo").out)) == ["chosen", "rejected"]
