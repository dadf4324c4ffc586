"""From a file to tokens and labels, and from those to batches."""

import json
from datetime import datetime

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import moezoo
from moezoo.data import batching
from moezoo.data.examples import Encoder, Example
from moezoo.data.tokenizer import Tokenizer
from moezoo.recipe import TrainSettings
from moezoo.weights.source import Source
from tests import tiny

PAIR = {"prompt": "Q", "completion": "B"}
YES = [{"role": role, "content": "yes"} for role in ("system", "user", "assistant", "user", "assistant")]


@pytest.fixture
def learned(tmp_path):
    """Each example as text, with brackets around what is labelled."""

    def show(content, *, own=tiny.CHATML, template="auto", max_length=500):
        tiny.write_tokenizer(tmp_path, own)
        file = tmp_path / "data.jsonl"
        file.write_bytes(content) if isinstance(content, bytes) else tiny.write_lines(file, content)
        tokenizer = Tokenizer(Source(tmp_path).files, "tiny", template, datetime(2031, 4, 5))
        return [
            "".join(
                tokenizer.decode([token]) if label == -100 else f"[{tokenizer.decode([label])}]"
                for token, label in zip(*example, strict=True)
            ).replace("][", "")
            for example in Encoder(lambda: tokenizer, tiny.VOCAB, max_length).read(str(file))
        ]

    return show


@pytest.mark.parametrize(
    "record",
    [
        PAIR,
        {"question": "Q", "answer": "B", "id": 7},
        {"source": "Q", "target": "B"},
        {"instruction": "Q", "input": "", "output": "B", "text": "rendered by someone else"},
        {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "B"}]},
    ],
    ids=lambda record: next(iter(record)),
)
def test_a_pair_is_one_turn_each_with_no_added_wording(learned, record):
    assert learned([record]) == ["<|start|>user\nQ<|end|>\n<|start|>assistant\n[B<|end|>]\n"]


def test_alpacas_input_follows_its_instruction(learned):
    records = [{"instruction": "Q", "input": "I", "output": "B"}, {"instruction": "Q", "output": "B"}]
    assert learned(records, template="none") == ["<s>Q\n\nI[B</s>]", "<s>Q[B</s>]"]
    task = "<s>Below is an instruction that describes a task"
    request = ". Write a response that appropriately completes the request.\n\n### Instruction:\nQ\n\n"
    assert learned(records, template="alpaca") == [
        f"{task}, paired with an input that provides further context{request}### Input:\nI\n\n### Response:[B</s>]",
        f"{task}{request}### Response:[B</s>]",
    ]


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        (
            tiny.CHATML,
            "<|start|>system\nyes<|end|>\n" + "<|start|>user\nyes<|end|>\n<|start|>assistant\n[yes<|end|>]\n" * 2,
        ),
        (None, "<s>System: yes\n\n" + "User: yes\n\nAssistant:[ yes</s>]\n\n" * 2),
        (
            "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{% generation %} {{ m.content }} "
            "{{ eos_token }}{% endgeneration %}{% else %}({{ m.content }}){% endif %}{% endfor %}",
            "<s>(yes)" + "(yes)[ yes </s>]" * 2,
        ),
        (
            "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}"
            "{{ '<|start|>' if add_generation_prompt else eos_token }}",
            "<|start|>yes<|end|>" + "<|start|>yes<|end|><|start|>[yes<|end|>]" * 2 + "</s>",
        ),
        (
            "{% for m in messages %}<|start|>{{ m.content }}{% endfor %}"
            "{{ '<|start|>' if add_generation_prompt else eos_token }}",
            "<|start|>yes" + "<|start|>yes<|start|>[yes]<|start|>yes<|start|>[yes</s>]",
        ),
    ],
    ids=["chatml", "plain", "generation tag", "closing token", "closing token alone"],
)
def test_labels_are_on_the_assistants_turns_and_their_end(learned, own, expected):
    assert learned([{"messages": YES}], own=own) == [expected]


def test_a_token_that_spans_prompt_and_answer_is_labelled(learned):
    assert learned([{"prompt": "Q:", "completion": "A"}], template="none") == ["<s>Q[:A</s>]"]


def test_a_template_that_rewrites_turns_is_refused_not_guessed(learned):
    with pytest.raises(moezoo.MoezooError, match="line 1: message 3 cannot be found"):
        learned([{"messages": YES}], own="{{ messages | length }}" + tiny.CHATML)


def test_a_template_is_sandboxed_and_sees_one_date(learned):
    assert learned([PAIR], own="{{ strftime_now('%Y') }}" + tiny.CHATML)[0].startswith("2031")
    with pytest.raises(moezoo.MoezooError, match="unsafe"):
        learned([PAIR], own="{{ messages.append(1) }}")


def test_a_text_has_eos_only_at_its_true_end(learned):
    assert learned([{"text": "abc"}]) == ["[<s>abc</s>]"]
    assert learned([{"text": "abcdefg"}], max_length=4) == ["[<s>abc]", "[cdef]", "[fg</s>]"]


def test_tokens_are_used_as_given(learned):
    assert learned([{"input_ids": [2, 3, 1], "labels": [-100, 0, -100]}, {"input_ids": [2, 3]}]) == [
        "<|start|>[<s>]</s>",
        "[<|start|><|end|>]",
    ]


def test_padding_in_tokenized_records_is_dropped(learned):
    assert learned([{"input_ids": [2, 3, 1, 1], "attention_mask": [1, 1, 0, 0]}]) == ["[<|start|><|end|>]"]


def test_keys_that_the_model_will_not_see_are_named(learned, capsys):
    learned([PAIR | {"context": "C", "notes": ""}, {"instruction": "Q", "input": "I", "output": "B"}])
    assert capsys.readouterr().err.endswith("will not see these keys: 'context'.\n")


def test_long_examples_are_cut_or_left_out_and_counted(learned, capsys):
    records = [PAIR, {"prompt": "Q" * 9, "completion": "B"}, {"prompt": "Q", "completion": "B" * 9}]
    assert learned(records, template="none", max_length=5) == ["<s>Q[B</s>]", "<s>Q[BBB]"]
    cut, unusable = capsys.readouterr().err.splitlines()
    assert "cut" in cut and "1 of 3" in cut and "line 3" in cut
    assert "unusable" in unusable and "1 of 3" in unusable and "line 2" in unusable
    with pytest.raises(moezoo.MoezooError, match="nothing to learn from"):
        learned(records[1:2], template="none", max_length=5)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([PAIR, PAIR], indent=2).encode(),
        f"\r\n{json.dumps(PAIR)}\r\n\r\n{json.dumps(PAIR)}".encode("utf-8-sig"),
        f"{json.dumps(PAIR)}\n{json.dumps(PAIR)}\n".encode("utf-16"),
    ],
    ids=["array", "windows", "utf-16"],
)
def test_files_as_people_save_them(learned, content):
    assert learned(content) == learned([PAIR, PAIR])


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
        ('{"input_ids": [1.5]}', "whole numbers"),
    ],
)
@pytest.mark.parametrize("frame", ["{0}\n\n{1}\n{0}\n", "[\n{0},\n{1},\n{0}]"], ids=["lines", "array"])
def test_a_bad_record_is_named_by_its_line(learned, frame, bad, message):
    with pytest.raises(moezoo.MoezooError, match=f"data.jsonl, line 3: .*{message}"):
        learned(frame.format(json.dumps(PAIR), bad).encode())


def test_tokenizer_matches_transformers(checkpoint):
    ours, theirs = moezoo.load_tokenizer(checkpoint()), transformers.AutoTokenizer.from_pretrained(checkpoint())
    text = "yes, naïve <|end|> 数"
    assert (ours.bos_token_id, ours.eos_token_id, ours.pad_token_id) == (tiny.BOS, tiny.EOS, tiny.EOS)
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text, add_special_tokens=False)) == text
    expected = theirs.apply_chat_template(YES, tokenize=False, add_generation_prompt=True)
    assert ours.apply_chat_template(YES, add_generation_prompt=True) == expected


def numbered(lengths):
    return [Example(*[np.full(length, number, np.int32)] * 2) for number, length in enumerate(lengths, 1)]


LENGTHS = st.lists(st.integers(2, 50), min_size=1, max_size=40)


@given(LENGTHS, st.integers(50, 200), st.integers(1, 4))
def test_packing_loses_repeats_and_splits_nothing(lengths, limit, ranks):
    shares = [batching.micro_batches(numbered(lengths), limit, rank, ranks) for rank in range(ranks)]
    batches = [batch for share in shares for batch in share]
    documents = [ids.tolist() for batch in batches for ids in batch.input_ids_T[: batch.tokens].split(batch.lengths)]
    assert sorted(documents) == [example.input_ids.tolist() for example in numbered(lengths)]
    assert len({len(share) for share in shares}) == 1
    assert all(len(batch.input_ids_T) <= limit for batch in batches)
    assert sum(len(batch.targets_N) for batch in batches) == sum(lengths) - len(lengths)


@given(LENGTHS, st.integers(50, 300), st.integers(0, 2**63 - 1))
def test_an_epoch_has_each_example_once_in_steps_within_the_batch(lengths, batch_tokens, seed):
    steps = batching.plan_steps(numbered(lengths), TrainSettings(epochs=2, batch_tokens=batch_tokens, seed=seed))
    second = 1 + next(index for index, step in enumerate(steps) if step.ends_epoch)
    for epoch in (steps[:second], steps[second:]):
        assert sorted(x.input_ids[0] for step in epoch for x in step.examples) == list(range(1, len(lengths) + 1))
    assert all(0 < step.tokens <= batch_tokens for step in steps)


def test_a_seed_always_means_the_same_order():
    steps = batching.plan_steps(numbered([2] * 5), TrainSettings(steps=3, batch_examples=3, seed=7))
    assert [[int(x.input_ids[0]) for x in step.examples] for step in steps] == [[5, 3, 1], [4, 2], [5, 3, 2]]
