"""No example is cut or dropped unless the recipe asks for that."""

from pathlib import Path

import pytest

from moezoo.data.cache import load_data
from moezoo.data.preferences import PairEncoder
from moezoo.errors import DataError
from tests import tiny

WHOLE = {"max_length": "auto", "on_long": "stop"}


def row(length):
    return {"input_ids": [5] * length}


def read(records, made):
    tiny.write_lines(Path("data.jsonl"), records)
    return load_data("data.jsonl", made)


def test_an_example_is_whole_up_to_the_context(encoder):
    data = read([row(9), row(3000), row(4)], encoder(context=3000, **WHOLE))
    assert data.examples.lengths_N.tolist() == [9, 3000, 4]
    assert data.longest_record(data.examples) == "data.jsonl, line 2"
    assert data.longest_record(data.examples[[2, 0]]) == "data.jsonl, line 1"
    with pytest.raises(
        DataError, match=r"(?s)1 of 3 .*2999 tokens.*line 2: .*3,000 tokens.*context of tiny.*=drop.*=cut"
    ):
        load_data("data.jsonl", encoder(context=2999, **WHOLE))


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_a_chat_past_a_given_length_stops_the_run(encoder, on_error):
    records = [{"prompt": "Q", "completion": "A"}, {"prompt": "Q", "completion": "A b " * 99}]
    with pytest.raises(DataError, match=r"(?s)data.jsonl, line 2.*Raise data.max_length"):
        read(records, encoder(max_length=64, on_long="stop", on_error=on_error))


def test_a_pair_with_one_long_side_stops_the_run(encoder):
    made = PairEncoder(*encoder(context=8, **WHOLE).__reduce__()[1])
    with pytest.raises(DataError, match=r"line 1: it has at least 9 tokens"):
        read([{"chosen": row(3), "rejected": row(9)}], made)


@pytest.mark.parametrize(("on_long", "lengths"), [("cut", [4, 8]), ("drop", [4])])
def test_cutting_and_dropping_go_by_the_context(encoder, on_long, lengths):
    data = read([row(4), row(9)], encoder(context=8, max_length="auto", on_long=on_long))
    assert data.examples.lengths_N.tolist() == lengths


@pytest.mark.parametrize(("context", "part"), [(100_000, 2048), (300, 300)])
def test_plain_text_is_split(encoder, context, part):
    records = [{"text": "a b c " * 2000}]
    auto, given = (read(records, made) for made in (encoder(context=context, **WHOLE), encoder(max_length=part)))
    assert auto.examples.longest() == part
    assert auto.digest == given.digest
