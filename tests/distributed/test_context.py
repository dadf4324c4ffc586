"""Ranks that divide each micro-batch's tokens = one process."""

import json
from pathlib import Path

import pytest

from moezoo.distributed.context import head_shares
from tests import tiny
from tests.distributed.test_layouts import assert_same, layout, runs  # noqa: F401

PASSES = Path(__file__).with_name("divided_passes.py")
MIXERS = ("deepseek_v2", "gpt_oss", "nemotron_h", "qwen4_exp")
GRPO = {"grpo.reward": "rewards.py:odd", "grpo.group": 3, "grpo.max_new_tokens": 3, "train.batch_examples": 3}


def teams_of(degree, *others, **more):
    return layout(*others, **more) | {"parallel.context_degree": degree}


@pytest.mark.parametrize(
    ("families", "ranks"),
    [(MIXERS, 4), *(pytest.param(tiny.FAMILIES, ranks, marks=pytest.mark.full) for ranks in (2, 3, 4))],
)
def test_losses_and_gradients_are_those_of_the_whole_row(forked, checkpoint, families, ranks):
    forked(PASSES, *map(checkpoint, families), ranks=ranks)


def test_each_head_goes_to_one_rank_and_no_rank_goes_without():
    for groups, repeats in ((1, 6), (4, 7), (5, 1)):
        for ranks in range(1, groups * repeats + 1):
            shares = head_shares(groups, repeats, ranks)
            heads = [[g * repeats + r for g in range(groups)[a] for r in range(repeats)[b]] for a, b in shares]
            assert len(heads) == ranks
            assert all(heads)
            assert [head for each in heads for head in each] == list(range(groups * repeats))


def test_each_objective_and_method_on_four_ranks_and_resumed_with_another_degree(runs):  # noqa: F811
    """Steps of three examples leave teams with nothing, and short rows leave parts that are all padding."""

    def on(name, records):
        file = str(tiny.write_lines(Path(f"{name}.jsonl"), records))
        return {"data.train": file, "data.eval": file, "train.eval_every": 4, "train.micro_batch_tokens": 64}

    Path("rewards.py").write_text("def odd(completion_ids): return [sum(t % 2 for t in ids) for ids in completion_ids]")
    related, pairs = on("related", tiny.related_records(10)), on("pairs", tiny.preference_records(10))
    prompts = on("prompts", [{"prompt": "ab" * n + "?"} for n in range(5)])
    methods = {
        "full": ("full", "deepseek_v2", related | {"loss": "log1p"}),
        "esft": ("esft", "gpt_oss", related | {"esft.gate_mass": 0.4}),
        "dpo": ("lora", "qwen3_next", pairs | {"dpo.beta": 0.3, "dpo.sft_weight": 0.5}),
        "grpo": ("lora", "qwen2_moe", prompts | GRPO | {"grpo.beta": 0.5}),
    }
    layouts = {
        "full-0": teams_of(2, 1, 2, train__recompute="full"),
        "full-resumed": teams_of(4, 2, 1, parallel__reshard=False) | {"from": "full-0"},
        "esft-0": teams_of(4, 1, 4, train__recompute="selective"),
        "dpo-0": teams_of(2, 4, 1),
        "grpo-0": teams_of(2, 2, 2),
    }
    cases = {name: methods[name.partition("-")[0]] for name in layouts}
    runs({name: (recipe, family, more | layouts[name]) for name, (recipe, family, more) in cases.items()}, ranks=4)
    runs(methods, ranks=1)
    for name in layouts:
        assert_same(name, name.partition("-")[0])
    divided, alone = (tiny.read_lines(Path(name, "metrics.jsonl"))[0] for name in ("esft-0", "esft"))
    assert divided["computed_tokens"] == alone["computed_tokens"] < alone["tokens"]


@pytest.mark.parametrize("name", ["eval", "routing"])
def test_eval_and_routing_on_two_ranks(forked, command, checkpoint, data, name):
    tiny.write_lines(data, tiny.related_records(10))
    arguments = (name, checkpoint(), "--data", data, "--json", "--set=model.dtype=float32")
    arguments += ("--compare", checkpoint(rope_theta=50)) * (name == "routing")
    divided = forked("-m", "moezoo", *arguments, "--set=parallel.context_degree=2")
    tiny.assert_close(*(json.loads(out) | {"source": 0} for out in (divided.stdout, command(*arguments).out)))
