"""Ranks compare sources as one process does."""

import json

import pytest

from tests import tiny

RUN = {"train__steps": 2, "output__save_every": 1, "optimizer__lr": 0.02}
LAYOUTS = ["expert_degree=1", "expert_degree=2", "context_degree=2"]


@pytest.mark.parametrize("layout", [LAYOUTS[0], *(pytest.param(each, marks=pytest.mark.full) for each in LAYOUTS[1:])])
def test_checkpoints_and_their_base_on_pairs(forked, command, train, checkpoint, data, layout):
    early = [train(recipe, **RUN) / "checkpoints/step-1" for recipe in ("lora", "esft", "full")]
    tiny.write_lines(data, tiny.preference_records(7))
    arguments = ("eval", checkpoint(), *early, "--data", data, "--json", "--set=model.dtype=float32")
    outs = forked("-m", "moezoo", *arguments, f"--set=parallel.{layout}").stdout, command(*arguments).out
    tiny.assert_close(*([json.loads(line) | {"source": 0} for line in out.splitlines()] for out in outs))
