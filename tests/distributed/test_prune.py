"""Pruning on several ranks, however they divide the work = pruning in one process."""

import json
from pathlib import Path

import pytest

from tests import tiny

LAYOUTS = {
    "experts": ["parallel.expert_degree=2", "parallel.replicas=1"],
    "context": ["parallel.context_degree=2"],
    "sharded": ["parallel.replicas=1", "parallel.expert_degree=1", "parallel.reshard=true"],
    "streamed": ["model.stream=true", "train.tile_tokens=24"],
}
CASES = [("deepseek_v4", "experts"), ("gpt_oss", "context")]
CASES += [pytest.param("gemma4", layout, marks=pytest.mark.full) for layout in LAYOUTS]


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_two_ranks_keep_the_same_experts(forked, command, checkpoint, family, layout):
    data = tiny.write_lines(Path("data.jsonl"), tiny.related_records(9))
    settings = ["model.dtype=float32", "train.micro_batch_tokens=48", "train.share_prefixes=true"]
    base = checkpoint(family, **{"n_routed_experts" if family == "deepseek_v4" else "num_experts": 16})
    asked = ["prune", base, f"--data={data}", "--keep=8", "--json", *(f"--set={each}" for each in settings)]
    alone = command(*asked, "--output=alone")
    together = forked("-m", "moezoo", *asked, "--output=together", *(f"--set={each}" for each in LAYOUTS[layout]))
    assert json.loads(together.stdout) == pytest.approx(json.loads(alone.out), abs=1e-4)
    tiny.assert_close(tiny.tensors_in(Path("together")), tiny.tensors_in(Path("alone")), 0)
