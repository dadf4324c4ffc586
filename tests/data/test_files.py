"""A file as people save it = a clean one, and a bad record is named."""

import csv
import gzip
import io
import json
import os
import threading
from pathlib import Path

import huggingface_hub
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import moezoo
from moezoo.data.cache import load_data
from moezoo.data.encoder import Chunk
from moezoo.data.files import File
from moezoo.data.reader import MAX_CHARACTERS, Reader
from tests import tiny

PAIR = {"prompt": "Q", "completion": "B"}
ROWS = [{"prompt": 'Café, "noir"; 5 €', "completion": "oui\nnon"}, {"prompt": " 007", "completion": "NA"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "completion")):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(
        [header, *map(dict.values, ROWS)]
    )
    return text.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content := io.BytesIO())
    return content.getvalue()


SAVED = {
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "one-line.json": json.dumps(ROWS).encode(),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "windows.jsonl": f"\n{LINES}\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "no-mark.jsonl": LINES.encode("utf-16-be"),
    "lines.txt": LINES.encode(),
    "lines.csv": LINES.encode(),
    "zipped.jsonl": gzip.compress(LINES.encode()),
    "plain.csv": table().encode(),
    "excel.csv": table(";").replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": table("\t").encode("utf-16"),
    "titled.csv": f"sep=;\nMy data, 2031;\n\n{table(';')};\n\n".encode("utf-8-sig"),
    "named.csv": f"Messages\n{table()}".encode(),
    "headers.tsv": table("\t", (" Prompt", "COMPLETION ")).encode(),
    "table.json": table().encode(),
    "table.csv.gz": gzip.compress(table().encode()),
    "rows.parquet": parquet(ROWS),
    "parquet.jsonl.gz": gzip.compress(parquet(ROWS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it(learned, name):
    assert learned(SAVED[name], name) == learned(ROWS)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Größe: São João’s café “naïve”"),  # noqa: RUF001
        ("cp1250", "Zażółć gęślą jaźń, bo była mała i śpiewała piękną piosenkę o Łodzi."),
        ("cp1252", "A naïve résumé costs £5."),
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy."),
        ("cp1254", "İstasyon nerede? Çarşının hemen yanında, sağda."),  # noqa: RUF001
        ("gb18030", "请问火车站在哪里。就在市场旁边。走路五分钟。"),
        ("cp1251", "Это простое предложение на русском языке, которое написано для проверки."),
        ("cp932", "これは日本語で書かれた簡単な文章です。今日は天気がとても良いですね。"),
    ],
)
def test_a_code_page_is_named_and_never_guessed(learned, capsys, encoding, text):
    with pytest.raises(moezoo.MoezooError, match=r"a\.txt, line 1: .*a byte .*data\.encoding="):
        learned(text.encode(encoding), "a.txt")
    content = f"prompt;completion\r\nQ;B\r\n{text};B\r\n".encode(encoding)
    with pytest.raises(moezoo.MoezooError, match=r"a\.csv, line 3: .*a byte .*data\.encoding="):
        learned(content, "a.csv")
    assert learned(content, "a.csv", encoding=encoding) == learned([PAIR, PAIR | {"prompt": text}])
    assert learned(text.encode(encoding), "a.txt", encoding=encoding) == [f"[<s>{text}</s>]"]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("text", ["[Chapter 1]\nText\nIt was late.", "text\nmore", "{braces}\n", "Text, images, sound"])
def test_prose_is_one_document(learned, text):
    assert learned(text.replace("\n", "\r\n").encode(), "book.txt") == [f"[<s>{text}</s>]"]


def test_blank_lines_after_a_text_do_not_count(learned):
    assert learned(b"a\n\nb\n \n\n", "a.txt") == learned(b"a\n\nb\n", "a.txt") == ["[<s>a\n\nb\n</s>]"]


def test_a_bare_list_of_turns_is_one_record(encoder):
    def records(text):
        Path("a.json").write_text(text)
        return [json.loads(raw) for _, raw in Reader(File("a.json", Path("a.json")), encoder().shapes, "auto")]

    short = [{"value": "Q", "from": "human"}, {"value": "B", "from": "gpt"}]
    for chat in (short, [{"role": "user", "content": "Q" * 2**16}]):
        for text in (json.dumps(chat), json.dumps(chat, indent=2)):
            assert records(text) == [chat]
            assert records(f"{text}\n{text}\n") == records(f"[{text},\n{text}]") == [chat, chat]
    assert records(json.dumps(with_roles := [{"role": "tutor"} | PAIR] * 2)) == with_roles


def test_a_tsv_may_have_no_quoting(learned):
    assert learned(b'prompt\tcompletion\n"Q" he said\tB\n', "a.tsv", template="none") == ['<s>"Q" he said[B</s>]']
    assert learned(b"text\nHello, world\n", "a.tsv") == ["[<s>Hello, world</s>]"]


def test_parquet_adds_no_keys_to_a_tool_calls_arguments(learned):
    def chat(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [call]}]}

    records = [chat({"a": 1}), chat({"b": "x"})]
    assert learned(parquet(records), own=None) == learned(records, own=None)


def test_several_files_a_glob_a_pipe_and_the_hub(encoder, monkeypatch):
    def firsts(names):
        return [int(example.input_ids[0]) for example in load_data(names, encoder()).examples]

    (snapshot := Path("hub/datasets--some--set/snapshots", "0" * 40, "parts")).mkdir(parents=True)
    (refs := Path("hub/datasets--some--set/refs")).mkdir()
    (refs / "main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    for folder in (Path(), snapshot):
        for number in (2, 1):
            tiny.write_lines(folder / f"{number}.jsonl", [{"input_ids": [number, 9]}])
    assert firsts("*.jsonl") == firsts("hf://datasets/some/set/**/*.jsonl") == [1, 2]
    assert firsts(["2.jsonl", "hf://datasets/some/set@main/parts/1.jsonl"]) == [2, 1]
    os.mkfifo("pipe")
    threading.Thread(target=tiny.write_lines, args=(Path("pipe"), [{"input_ids": [3, 9]}])).start()
    assert firsts("pipe") == [3]
    wrong = {
        "*.csv": "no file matches",
        "hub": "is a folder",
        "x" * 300: "too long",
        "hf://datasets/some/set": "must name files",
    }
    for name, message in (wrong | {"hf://datasets/other/set/a.csv": "Cannot fetch"}).items():
        with pytest.raises(moezoo.MoezooError, match=message):
            firsts(name)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('{"prompt": "Q" "completion": "B"}', "not valid JSON"),
        ("7", "must be a JSON object"),
        ('{"prompt": "Q", "reply": "B"}', "fit no known shape"),
        ('{"prompt": "Q", "completion": null}', '"completion" must be a string, not null'),
        ('{"prompt": "\\ud83d", "completion": "B"}', "surrogate"),
        ('{"messages": "hello"}', "must be a list"),
        ('{"messages": [{"role": "user", "content": "Q"}]}', "no assistant turn"),
        ('{"messages": [{"role": "robot", "content": "Q"}]}', "role 'robot'"),
        ('{"input_ids": [1, 272]}', "token id 272 is outside"),
        ('{"input_ids": [1, 2], "labels": [1, -1]}', "token id -1 is outside"),
        ('{"input_ids": [1, 2], "labels": [1]}', "one label for each token"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "part of type 'image'"),
        ('{"messages": [{"role": "user", "content": [{"text": "Q", "video": "a.mp4"}]}]}', 'a video in "video"'),
        ('{"messages": [{"role": "user", "content": "Q", "images": ["a.png"]}]}', "message 1 has an image"),
        ('{"prompt": "Q", "completion": "a", "images": [], "Audio_URL": "a.wav"}', 'a video in "audio_url"'),
        pytest.param('{"text": ' + "[" * 200 + "]" * 200 + "}", "nested over 100", id="deep"),
        pytest.param('{"text": ' + "[" * 10**6, "nested over 100", id="very deep"),
        ('{"input_ids": [1.5]}', "whole numbers"),
    ],
)
@pytest.mark.parametrize("frame", ["{0}\n\n{1}\n{0}\n", "[\n{0},\n{1},\n{0}]"], ids=["lines", "array"])
def test_a_bad_record_is_named_by_its_line(learned, frame, bad, message):
    with pytest.raises(moezoo.MoezooError, match=f"data.jsonl, line 3: .*{message}"):
        learned(frame.format(json.dumps(PAIR), bad).encode())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'prompt,completion\n"a\nb",c\nQ,B,extra\n', "line 4: the row has 3 cells"),
        ("a.csv", b"prompt,completion\nQ\n", 'line 2: "completion" must be a string'),
        ("a.csv", b'prompt,completion\nQ,B\n"Q,B\nQ,B\n', "line 3: a quote is out of place"),
        ("a.csv", b"prompt,completion,Prompt\nQ,B,Q\n", "two columns are named 'prompt'"),
        ("a.csv", b"ask,reply\nQ,B\n", "no header was found.*data.prompt_column"),
        ("a.csv", b"id,type,body\n1,text,Hello\n2,text,World\n", "no header was found"),
        ("a.jsonl", b"My data\n" + LINES.encode(), "line 1: not valid JSON"),
        ("a.jsonl", LINES.encode() + b'{"text": "ab\xff"}', "line 3: after 'ab' comes a byte"),
        ("a.jsonl", b"\n", "it is empty"),
        ("a.xlsx", b"PK\x03\x04", "Excel workbook"),
        ("a.gz", gzip.compress(LINES.encode())[:-9], "Cannot read a.gz"),
        ("a.parquet", parquet(ROWS)[:-9], "not a valid Parquet"),
        ("a.parquet", parquet([PAIR, PAIR | {"prompt": None}]), "a.parquet, row 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_the_cause(learned, name, content, message):
    with pytest.raises(moezoo.MoezooError, match=message):
        learned(content, name)


def test_bad_records_can_be_skipped_and_are_counted(learned, capsys):
    huge = json.dumps({"text": "a" * MAX_CHARACTERS})
    content = "\n".join([json.dumps(PAIR), "{oops", huge, '{"prompt": "Q"}', json.dumps(PAIR)]).encode()
    assert learned(content, on_error="skip") == learned([PAIR, PAIR])
    assert "3 of 5 records skipped as not valid. The first is data.jsonl, line 2" in capsys.readouterr().err
    for frame in ("{}", "[{}]"):
        with pytest.raises(moezoo.MoezooError, match="line 1: the record has over 16,777,216"):
            learned(frame.format(huge).encode())


def test_a_parquet_row_has_the_limit_of_any_record(learned, monkeypatch):
    records = [{"text": "数" * 100}, {"text": "a" * 101}, {"text": "a" * 5000}, {"text": "b"}]
    expected = learned([records[0], records[3]])
    monkeypatch.setattr("moezoo.data.reader.MAX_CHARACTERS", 100)
    assert learned(parquet(records), on_error="skip") == expected
    with pytest.raises(moezoo.MoezooError, match="row 2: the record has over"):
        learned(parquet(records))
    monkeypatch.setattr("moezoo.data.reader._BATCH_BYTES", 1000)
    with pytest.raises(moezoo.MoezooError, match="rows 1 to 4 unpack from"):
        learned(parquet(records), "other.parquet")


def test_an_array_is_read_across_its_windows(learned):
    records = [{"text": "a\\" * (number * 997 % 5000 + 1), "n": 10**number} for number in range(60)]
    assert learned(json.dumps(records, indent=1).encode(), max_length=20000) == learned(records, max_length=20000)


@st.composite
def damaged(draw):
    content = bytearray(draw(st.sampled_from(list(SAVED.values()))))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(content)))
        content[at : at + draw(st.integers(0, 9))] = draw(st.binary(max_size=4))
    return bytes(content)


KEYS = "messages role content prompt completion text input_ids labels tools tool_calls function name arguments type"
KEYS += " tool_responses response weight"
VALUES = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "user", "assistant", "function_call", "tool_result", "thinking", "[", "{}"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
)


@pytest.fixture
def lenient(encoder):
    return encoder(own=None, on_error="skip")


@settings(max_examples=600, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.binary(max_size=60) | damaged() | VALUES.map(lambda value: json.dumps(value).encode()),
    st.sampled_from(["a.jsonl", "a.csv", "a.txt"]),
)
def test_any_bytes_give_records_or_a_clear_error(lenient, content, name):
    (path := Path(name)).write_bytes(content)
    try:
        records = list(Reader(File(name, path), lenient.shapes, "auto"))
    except moezoo.MoezooError as error:
        assert name in str(error)
    else:
        report = lenient.encode(Chunk(0, name, "", records)).report
        assert report.shapes.total() + getattr(report.notes.get("skipped"), "count", 0) == len(records)


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_pairs_cell_may_hold_messages(learned, spell):
    sides = [[{"role": "user", "content": "Q"}], [{"role": "assistant", "content": "B"}]]
    other = {"prompt": "Q", "completion": '{"role": "admin"}'}
    csv.writer(text := io.StringIO()).writerows([("Prompt", "completion"), map(spell, sides), other.values()])
    assert learned(text.getvalue().encode(), "data.csv") == learned([PAIR, other])
