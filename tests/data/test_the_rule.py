"""Each answer is learned whole, in the context in which it will be generated, in as few examples as do."""

import json
import re
from datetime import datetime
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path

import pytest
import tokenizers

import moezoo
from moezoo.data.chat import Chat
from moezoo.data.template_probe import files_after_training
from moezoo.spec import IGNORE
from moezoo.tokenizer.tokenizer import Tokenizer
from tests import tiny
from tests.data import templates

SHIPPED = Path(find_spec("trl").origin).parent / "chat_templates"
MARKERS = r"<\|\w+\|?>|<\w+\|>|<\uff5c[^<>\s]+\uff5c>|<(?:start|end)_of_\w+>|</assistant>|</?think>|\[e~\[|\]~b\]"
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "Its name."}}}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Counts.", "parameters": PARAMETERS}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "stock", "arguments": {"item": "tacks"}}}
ASKED = "<|start|>user\nQ<|end|>\n<|start|>assistant\n"


def chat(*answers, system=None):
    """Each answer, a text or a message's keys, follows the question Q."""
    turns = [{"role": "system", "content": system}] if system else []
    for answer in answers:
        keys = {"content": answer} if isinstance(answer, str) else answer
        turns += [{"role": "user", "content": "Q"}, {"role": "assistant", **keys}]
    return {"messages": turns}


def thinking(reasoning, answer):
    return f"<think>\n{reasoning}\n</think>\n\n{answer}"


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        (templates.SYSTEM_LAST, ["<s>(S: Q)[ a</s>]", "<s>(Q) a</s>(S: Q)[ b</s>]"]),
        (
            templates.OPENS_A_THOUGHT,
            ["SQ: Q A:<think>[\n\n</think>\n\na</s>]", "SQ: Q A:a</s>Q: Q A:<think>[\n\n</think>\n\nb</s>]"],
        ),
        (
            templates.LAST_ENDS_ANOTHER_WAY,
            [
                f"<|start|>S<|end|><|start|>Q<|end|><|start|>{end}</s>]"
                for end in ("[a", "a<|end|><|start|>Q<|end|><|start|>[b")
            ],
        ),
        (
            "{% for m in messages %}<|start|>{{ m.content }}{% endfor %}"
            "{{ '<|start|>' if add_generation_prompt else '</s>' }}",
            ["<|start|>S<|start|>Q<|start|>[a</s>]", "<|start|>S<|start|>Q<|start|>a<|start|>Q<|start|>[b</s>]"],
        ),
        (
            "{% for m in messages %}{{ '<|end|>' if m.role == 'user' else '<|start|>' }}{{ m.content }}{% endfor %}"
            "{{ '<|start|>' if add_generation_prompt }}",
            ["<|start|>S<|end|>Q<|start|>[a<|end|>]Q<|start|>[b<|end|>]"],
        ),
        (
            "{{ messages | length }}{{ messages | map(attribute='content') | join }}"
            "{{ '</s>' if not add_generation_prompt }}",
            ["2SQ[a</s>]", "4SQaQ[b</s>]"],
        ),
        (
            tiny.CHATML.replace("in messages", "in messages[-2:]"),
            [f"<|start|>system\nS<|end|>\n{ASKED}[a<|end|>]\n", f"<|start|>assistant\na<|end|>\n{ASKED}[b<|end|>]\n"],
        ),
    ],
    ids=["system last", "opens a thought", "ends two ways", "ends the chat alone", "ends nothing", "counts", "forgets"],
)
def test_templates_that_rewrite_a_chat_as_it_grows(learned, own, expected):
    assert learned([chat("a", "b", system="S")], own=own) == expected


@pytest.mark.parametrize("key", [None, "reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("own", ["FORGETS_THOUGHTS", "STRIPS_THOUGHTS", "KEYED_THOUGHTS"])
def test_reasoning_is_learned_once_and_is_not_in_a_history_that_drops_it(learned, capsys, key, own):
    answers = [{"content": said, key: why} if key else thinking(why, said) for why, said in ("xa", "yb")]
    first, second = learned([chat(*answers)], own=getattr(templates, own))
    assert first == f"{ASKED}[{thinking('x', 'a')}<|end|>]\n"
    assert second == f"{ASKED}a<|end|>\n{ASKED}[{thinking('y', 'b')}<|end|>]\n"
    assert not capsys.readouterr().err


@pytest.mark.parametrize("answer", [thinking("x", "a"), "\nx\n</think>\n\na", {"content": "a", "reasoning": "x"}])
def test_a_think_block_that_the_prompt_opens_is_opened_once(learned, answer):
    assert learned([chat(answer)], own=templates.OPENS_A_THOUGHT) == ["Q: Q A:<think>[\nx\n</think>\n\na</s>]"]


def test_a_think_block_is_opened_where_the_prompt_after_a_tool_does_not(learned):
    own = templates.OPENS_A_THOUGHT.replace("if add_generation_prompt }}", "if add_generation_prompt and asks }}")
    own = "{% set asks = messages[-1].role == 'user' %}" + own + "{{ '!' if add_generation_prompt and not asks }}"
    assert learned([[user("Q"), REPLY, assistant("a", reasoning="x")]], own=own) == [
        f"Q: Q1234![{thinking('x', 'a')}</s>]"
    ]


def test_an_answer_that_only_mentions_the_tags_is_learned_whole(learned):
    said = "Write <think> and </think>."
    assert learned([chat(said)], own=templates.STRIPS_THOUGHTS) == [f"{ASKED}[{said}<|end|>]\n"]


def test_a_chat_is_split_only_where_something_would_be_lost(learned):
    assert learned([chat("a", thinking("x", "b"), "c", "d")], own=templates.FORGETS_THOUGHTS) == [
        f"{ASKED}[a<|end|>]\n{ASKED}[{thinking('x', 'b')}<|end|>]\n",
        f"{ASKED}a<|end|>\n{ASKED}b<|end|>\n{ASKED}[c<|end|>]\n{ASKED}[<think></think>d<|end|>]\n",
    ]
    assert len(learned([chat(thinking("x", "a"), {"content": "b", "thinking": "y"})])) == 1


def test_options_reach_the_template_and_a_records_own_win(learned, capsys):
    own = tiny.CHATML + "{{ '<think></think>' if add_generation_prompt and not think }}"
    record = chat({"content": "a", "reasoning": "x"})
    records = [record, record | {"chat_template_kwargs": {"think": False}}]
    assert learned(records, own=own, template_options={"think": True}) == [
        f"{ASKED}[{thinking('x', 'a')}<|end|>]\n",
        f"{ASKED}<think></think>[a<|end|>]\n",
    ]
    assert "1 of 2 records have reasoning that is not learned" in (said := capsys.readouterr().err)
    assert 'line 2: "reasoning" of message 2' in said


def test_text_and_reasoning_beside_a_call_are_kept(learned):
    call = json.dumps(CALL["function"])
    turns = [{"from": "human", "value": "Q"}, {"from": "function_call", "value": thinking("x", call)}]
    assert learned([chat({"content": "stock", "tool_calls": [CALL]}), turns], own=templates.CALLS_AS_TEXT) == [
        'user:Q</s>assistant:[stock\n\nstock({"item": "tacks"})</s>]',
        'user:Q</s>assistant:[<think>\nx\n</think>\n\nstock({"item": "tacks"})</s>]',
    ]


def test_a_record_with_tools_uses_the_template_named_for_them(learned):
    named = [{"name": "default", "template": tiny.CHATML}, {"name": "tool_use", "template": templates.CALLS_AS_OBJECTS}]
    assert learned([chat("a"), chat("a") | {"tools": TOOLS}], own=named) == [
        f"{ASKED}[a<|end|>]\n",
        "stock;user:Q</s>assistant:[a</s>]",
    ]


def test_calls_get_ids_only_where_the_template_insists(learned):
    own = templates.CALLS_AS_OBJECTS.replace("call.function.name", "ID").replace(
        "m.content", "m.tool_call_id or m.content"
    )
    turns = [
        user("Q"),
        *[{"role": "tool_call", "content": CALL["function"]}] * 2,
        *[{"role": "tool", "content": "R"}] * 2,
    ]
    [text] = learned([turns], own=own.replace("ID", "call.id + call.function.name"))
    assert len(set(ids := re.findall(r"(\w{9})stock", text))) == 2 and re.findall(r"tool:(\w+)", text) == ids
    assert "[stock(" in learned([turns], own=own.replace("ID", "call.id ~ call.function.name"))[0]


def test_a_result_prompts_with_the_options_that_it_was_trained_with(encoder):
    own = [{"name": name, "template": f"{name} {{{{ mood }}}}{tiny.CHATML}"} for name in ("default", "tool_use")]
    made = encoder(own=own, template_options={"mood": ["it's\n", True]})
    result = Tokenizer(files_after_training(made.tokenizer, made.files, {}), "result")
    for tools in (None, TOOLS):
        expected = made.tokenizer.apply_chat_template([user("Q")], tools=tools)
        assert result.apply_chat_template([user("Q")], tools=tools) == expected and "True" in expected
    assert result._apply([], None, False, {"mood": "other"}) == "default other"


def test_a_chat_may_open_with_the_assistant(learned):
    turns = [{"role": "assistant", "content": "Hi"}, *chat("a")["messages"]]
    assert learned([turns], own="{{ messages[0].role[:0] }}" + tiny.CHATML) == [
        f"<|start|>assistant\n[Hi<|end|>]\n{ASKED}[a<|end|>]\n"
    ]


def test_an_opening_answer_follows_the_default_system_prompt(learned):
    own = "{% for m in messages[:1] %}Be kind.{% endfor %}" + tiny.CHATML
    assert learned([[assistant("Hi"), user("Q"), assistant("a")]], own=own) == [
        f"Be kind.<|start|>assistant\n[Hi<|end|>]\n{ASKED}[a<|end|>]\n"
    ]


def test_a_think_block_is_reasoning_where_the_template_has_other_markup(learned, capsys):
    own = tiny.CHATML.replace("{{ m.content", "{{ '(' + m.thinking + ')' if m.thinking }}{{ m.content")
    answers = {"content": "a", "reasoning": "x"}, thinking("x", "a"), "x</think>a", thinking("", "a")
    assert learned(map(chat, answers), own=own) == [f"{ASKED}[{said}<|end|>]\n" for said in ("(x)a",) * 3 + ("a",)]
    assert not capsys.readouterr().err


def test_reasoning_that_the_answer_repeats_is_not_taken_as_learned(learned, capsys):
    own = templates.STRIPS_THOUGHTS.replace("assistant\n", "assistant\n</think>")
    own = own.replace("{{ m.content", "{{ '</think>' if m.role == 'assistant' }}{{ m.content")
    assert learned([chat(thinking("5", "5"))], own=own) == [f"{ASKED}</think>[5<|end|>]\n"]
    assert "have reasoning that is not learned" in capsys.readouterr().err


def test_reasoning_goes_in_its_own_channel_where_a_template_has_one_only_before_a_call(learned):
    record = chat({"content": "", "reasoning_content": "Hmm.", "tool_calls": [CALL]}) | {"tools": TOOLS}
    (example,) = learned([record], own=(SHIPPED / "gemma4.jinja").read_text())
    assert "[<|channel>thought\nHmm.\n<channel|><|tool_call>call:stock" in example and "<think>" not in example


def test_an_answer_borrows_that_channel_unless_the_prompt_has_closed_it(learned, capsys):
    own, record = (SHIPPED / "gemma4.jinja").read_text(), chat({"content": "a", "reasoning": "x"}, "b")
    first, second = learned([record], own=own)
    assert first.endswith("model\n[<|channel>thought\nx\n<channel|>a<turn|></s>]") and "x" not in second
    closed = own + "{{ '<|channel>thought\n<channel|>' if add_generation_prompt }}"
    assert learned([record], own=closed)[0].endswith("<channel|>[a<turn|></s>]")
    assert "have reasoning that is not learned" in capsys.readouterr().err


def test_a_system_prompt_that_a_later_context_lacks_is_warned_of(learned, capsys):
    own = "{% if messages | length < 4 %}{{ messages[0].content }}{% endif %}" + tiny.CHATML.replace(
        "messages", "messages[1:]"
    )
    assert len(learned([chat("a", "b", system="Be brief.")], own=own)) == 2
    assert "leaves out or changes" in (said := capsys.readouterr().err) and "message 1." in said


def test_a_switch_is_no_reasoning_and_a_weight_may_be_spelled(learned):
    answers = [{"content": "a", "thinking": True, "weight": "1.0"}, {"content": "b", "weight": "0.00"}]
    assert learned([chat(*answers)]) == [f"{ASKED}[a<|end|>]\n{ASKED}b<|end|>\n"]


def test_a_template_that_prints_no_answer_is_refused(learned):
    with pytest.raises(moezoo.MoezooError, match="line 1: the chat template leaves out the assistant's turns"):
        learned([chat("a")], own=tiny.CHATML.replace("in messages", "in messages if m.role == 'user'"))


@pytest.mark.parametrize(("own", "count"), [(tiny.CHATML, 1), (templates.FORGETS_THOUGHTS, 4)], ids=["whole", "split"])
def test_a_long_chat_is_rendered_only_as_far_as_it_is_learned(learned, capsys, monkeypatch, own, count):
    calls, apply = [], Tokenizer._apply
    monkeypatch.setattr(Tokenizer, "_apply", lambda *given: calls.append(None) or apply(*given))
    examples = learned([chat(*[thinking("x", "a")] * 2000)], own=own, max_length=90, on_long="cut")
    assert len(examples) == count and len(calls) < 40
    assert "1 of 1 records cut" in capsys.readouterr().err


def test_an_answer_is_learned_where_dropped_reasoning_makes_room_for_it(learned):
    turns = chat(thinking("x" * 900, "a"), "c")["messages"]
    turns[2:2] = [{"role": "tool", "content": "R"}, {"role": "assistant", "content": "b"}] * 2
    own = templates.FORGETS_THOUGHTS.replace("loop.last", "'user' not in messages[loop.index:] | map(attribute='role')")
    assert learned([turns], own=own, max_length=150, on_long="cut")[-1].endswith("[<think></think>c<|end|>]\n")


def test_chatml_writes_tools_and_calls_as_hermes_does(learned):
    record = chat({"content": "Wait.", "tool_calls": [CALL]}, system="S") | {"tools": TOOLS}
    assert learned([record], template="chatml")[0].startswith(
        f"<|im_start|>system\nS\n\n<tools>\n{json.dumps(TOOLS[0])}\n</tools><|im_end|>\n<|im_start|>user\nQ<|im_end|>\n"
        f"<|im_start|>assistant\n[Wait.\n<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call><|im_end|>"
    )


def tokenizer_for(template):
    """One token a byte, and one for each marker in the template."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(re.findall(MARKERS, template)))])
    config = json.dumps({"bos_token": "<s>", "eos_token": "</s>", "chat_template": template})
    files = {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": config.encode()}
    return Tokenizer(files, "made", now=datetime(2031, 4, 5))


def contexts(tokenizer, turns, tools):
    """The template's own prompt after these turns, for each way in which templates want a message spelled."""
    keyed = [KEYED.get(turn["content"], turn) for turn in turns]
    for as_text, empty, as_parts, given in product((False, True), ("", None), (False, True), (turns, keyed)):
        call = CALL | {"function": CALL["function"] | {"arguments": '{"item": "tacks"}'}} if as_text else CALL
        spelled = [m | {"tool_calls": [call], "content": empty} if "tool_calls" in m else m for m in given]
        spelled = [m | {"content": [{"type": "text", "text": m["content"]}]} if as_parts else m for m in spelled]
        try:
            yield tokenizer.apply_chat_template(spelled, tools=tools, add_generation_prompt=True)
        except moezoo.MoezooError:
            continue


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **keys):
    return {"role": "assistant", "content": text, **keys}


REPLY = {"role": "tool", "content": "1234", "tool_call_id": CALL["id"], "name": "stock"}
KEYED = {
    thinking("Count.", "Five."): assistant("Five.", reasoning="Count.", reasoning_content="Count.", thinking="Count.")
}
# Each chat, with its tools and what each of its answers must hold.
CHATS = [
    ([user("Sum?"), assistant("Five."), user("Twice?"), assistant("Ten.")], None, [["Five."], ["Ten."]]),
    (
        [user("Sum?"), assistant(thinking("Count.", "Five.")), user("Twice?"), assistant(thinking("Add.", "Ten."))],
        None,
        [["Count.", "Five."], ["Add.", "Ten."]],
    ),
    ([user("Sum?"), assistant("Five.", reasoning="Count.")], None, [["Count.", "Five."]]),
    (
        [user("Any?"), assistant("", tool_calls=[CALL]), REPLY, assistant("Many."), user("Enough?"), assistant("Yes.")],
        TOOLS,
        [["tacks"], ["Many."], ["Yes."]],
    ),
]


@pytest.mark.parametrize("file", sorted(SHIPPED.glob("*.jinja")), ids=lambda file: file.stem)
def test_the_rule_holds_under_each_template_that_trl_ships(file):
    encoder = Chat(tokenizer := tokenizer_for(file.read_text(encoding="utf-8")))
    files = {"generation_config.json": json.dumps({"eos_token_id": [tokenizer.eos_token_id]}).encode()}
    stops = json.loads(files_after_training(tokenizer, files, {})["generation_config.json"])["eos_token_id"]
    for turns, tools, wanted in CHATS:
        if tools and not any("tacks" in context for context in contexts(tokenizer, turns[:3], tools)):
            with pytest.raises(moezoo.MoezooError, match=r"the chat template (leaves out the tool call|refuses)"):
                encoder.encode(turns, tools)
            continue
        examples, notes = encoder.encode(turns, tools)
        spans = []
        for ids, labels in examples:
            for is_learned, run in groupby(range(len(ids)), lambda at, labels=labels: labels[at] != IGNORE):
                places = list(run)
                spans += [(ids[: places[0]], ids[places[0] : places[-1] + 1])] * is_learned
        answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        for index, parts, (before, answer) in zip(answers, wanted, spans, strict=True):
            context, said = tokenizer.decode(before), tokenizer.decode(answer)
            assert context in contexts(tokenizer, turns[:index], tools) and turns[0]["content"] in context
            if "reasoning" in notes:  # which is right only where the prompt has closed the think block
                assert re.search(r"(</think>|<channel\|>)\s*$", context)
                parts = parts[-1:]
            assert all(said.count(part) == 1 for part in parts) and REPLY["content"] not in said
            assert (context[context.rindex("?") :] + said).count("<think>") <= 1 + bool(tools)
            assert answer[-1] in stops and not set(answer[:-1]) & set(stops)
        assert not {"hidden", "beside"} & notes.keys()
