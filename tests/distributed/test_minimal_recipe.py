"""The loop that users copy gives one result on any number of ranks."""

import re
from pathlib import Path

import pytest
import transformers

import moezoo
from tests import tiny

RECIPE = Path(__file__).parents[2] / "recipes/minimal_fsdp2.py"


def test_two_ranks_have_the_losses_and_the_weights_of_one(forked, checkpoint):
    """The second step has one example, so a rank has none."""
    data = tiny.write_lines(Path("data.jsonl"), [{"prompt": "ab" * n, "completion": "c" * n} for n in range(1, 18)])
    printed = [forked(RECIPE, checkpoint(), data, f"on-{n}", "--steps=3", "--lr=0.003", ranks=n).stdout for n in (1, 2)]
    one, two = (list(map(float, re.findall(r"^step \d loss (\S+)$", each, re.MULTILINE))) for each in printed)
    assert two == pytest.approx(one, rel=1e-4) and len(one) == 3 and one[2] < one[0]
    ids = tiny.token_ids()
    logits = [transformers.AutoModelForCausalLM.from_pretrained(f"on-{n}")(ids).logits for n in (1, 2)]
    tiny.assert_close(*logits, 0.01)


def test_it_uses_only_public_names():
    used = set(re.findall(r"\bmoezoo\.(\w+)", RECIPE.read_text()))
    assert used and used <= set(moezoo.__all__) and "from moezoo" not in RECIPE.read_text()
