"""With blocks that train nothing, below and above one that does, each layout = one process."""

import json
from pathlib import Path

import pytest

import moezoo
from tests import plain_loop, tiny

SETTINGS = plain_loop.SETTINGS | {"train.batch_examples": 7, "train.micro_batch_tokens": 40, "train.compile": False}
LAYOUTS = [
    {"parallel.expert_degree": 1, "parallel.reshard": True},
    {"parallel.expert_degree": 2, "parallel.reshard": False, "train.recompute": "full"},
    {"parallel.expert_degree": 1, "parallel.reshard": False, "train.recompute": "selective"},
    {"parallel.expert_degree": 2, "parallel.reshard": True, "parallel.offload": True},
    {"parallel.replicas": 2},
    {"parallel.context_degree": 2},
    {"model.stream": True, "train.tile_tokens": 24},
]


@pytest.mark.full
def test_layouts_on_two_ranks(forked, checkpoint, data):
    settings = SETTINGS | {"model.name": str(checkpoint(num_hidden_layers=4)), "data.train": str(data)}
    settings |= {"lora.layers": [2], "train.balance_weight": 0.5}
    runs = [["lora", settings | layout | {"output.dir": str(number)}] for number, layout in enumerate(LAYOUTS)]
    forked(Path(__file__).with_name("run_recipes.py"), json.dumps(runs))
    expected = tiny.outcome(moezoo.finetune(moezoo.Recipe.load("lora", overrides=settings)))
    tiny.assert_close([tiny.outcome(Path(str(number))) for number in range(len(runs))], [expected] * len(runs))
