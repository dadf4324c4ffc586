"""Ours = transformers on trained weights. These download 3 GB."""

import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import moezoo
from moezoo.data.chat import Chat
from moezoo.recipe_file import bundled
from tests import tiny

pytestmark = pytest.mark.full

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
both_models = pytest.mark.parametrize("name", [GRANITE, "HuggingFaceTB/SmolLM2-135M-Instruct"])
CHAT = [
    {"role": "user", "content": "A crate holds 12 melons. How many melons are in 107 crates?"},
    {"role": "assistant", "content": "There are 12 * 107 = 1284 melons.\n#### 1284"},
]


@both_models
def test_tokens_and_labels(name):
    ours, theirs = moezoo.load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    [(ids, labels)] = Chat(ours).encode(CHAT * 2).examples
    assert list(ids) == theirs.apply_chat_template(CHAT * 2)["input_ids"]
    assert ours.decode(label for label in labels if label != -100) == (CHAT[1]["content"] + theirs.eos_token) * 2


@both_models
@torch.no_grad()
def test_loss_and_greedy_tokens(name):
    tokenizer, ours, theirs = (
        moezoo.load_tokenizer(name),
        moezoo.from_pretrained(name, dtype=torch.float32),
        tiny.peer(name),
    )
    ids = torch.tensor([tokenizer.encode(tokenizer.apply_chat_template(CHAT), add_special_tokens=False)])
    tiny.assert_close(ours(ids, labels=ids).loss, theirs(ids, labels=ids).loss)
    text = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True)
    prompt = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    expected = theirs.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24, do_sample=False)
    assert torch.equal(moezoo.generate(ours, prompt, max_new_tokens=24), expected)


@pytest.mark.parametrize(("dtype", "quantize"), [(torch.bfloat16, "none"), (torch.float32, "int8")], ids=str)
def test_fewer_bits_keep_granites_gradient(dtype, quantize):
    """Its scores and a few of its activations are huge, as no tiny model's are."""
    [example] = Chat(moezoo.load_tokenizer(GRANITE)).encode(CHAT * 2).examples
    ids, labels = (torch.tensor([list(each)]) for each in example)

    def gradient(dtype, quantize):
        model = moezoo.from_pretrained(GRANITE, quantize=quantize)
        torch.manual_seed(0)
        moezoo.add_lora(model)
        model.compute_dtype = dtype
        model.train()(ids, labels=labels).loss.backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]).double()

    actual, expected = gradient(dtype, quantize), gradient(torch.float32, "none")
    assert (actual - expected).norm() < 0.4 * expected.norm()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_holds_little_more_than_the_model():
    code = f"""
import re, moezoo.load.api
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before, model = peak(), moezoo.from_pretrained({GRANITE!r})
print(peak() - before - sum(parameter.nbytes for parameter in model.parameters()))
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 600 * 2**20  # its one file has 2,500 MiB


def test_granite_trains_on_two_ranks_with_its_experts_divided_and_merges(torchrun, command):
    train, held_out = (bundled("recipes") / f"tickets-{part}.jsonl" for part in ("train", "eval"))
    settings = ("train.steps=3", "train.batch_tokens=512", "optimizer.lr=5e-4", "parallel.expert_degree=2")
    flags = (f"--set={setting}" for setting in settings)
    ran = torchrun("-m", "moezoo", "train", "lora", "--model", GRANITE, "--data", train, "--output", "run", *flags)
    assert "experts divided among 2" in ran.stderr
    command("export", "run", "--merge", "--output", "merged")
    before, after = (
        json.loads(command("eval", name, "--data", held_out, "--json").out)["loss"] for name in (GRANITE, "merged")
    )
    assert after < 0.8 * before
    ids = torch.tensor([moezoo.load_tokenizer("merged").encode("File a ticket: my parcel is late.")])
    with torch.no_grad():
        ours = moezoo.from_pretrained("merged", dtype=torch.float32)(ids).logits
        tiny.assert_close(ours, tiny.peer("merged")(ids).logits, 1e-3)


def test_a_lora_run_of_granite_learns_and_loads_in_peft(command):
    train, held_out = (bundled("recipes") / f"tickets-{part}.jsonl" for part in ("train", "eval"))
    settings = ("--set", "train.steps=3", "--set", "train.batch_tokens=512", "--set", "optimizer.lr=5e-4")
    command("train", "lora", "--model", GRANITE, "--data", train, "--output", "run", *settings)
    before, after = (
        json.loads(command("eval", name, "--data", held_out, "--json").out)["loss"] for name in (GRANITE, "run")
    )
    assert after < 0.8 * before
    ids = torch.tensor([moezoo.load_tokenizer("run").encode("File a ticket: my parcel is late.")])
    with torch.no_grad():
        theirs = peft.PeftModel.from_pretrained(tiny.peer(GRANITE), "run/final", strict_adapter_check="error")
        tiny.assert_close(moezoo.from_pretrained("run", dtype=torch.float32)(ids).logits, theirs(ids).logits, 1e-3)
