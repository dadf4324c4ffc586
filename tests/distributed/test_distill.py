"""Distillation on several ranks = in one process."""

import json
from pathlib import Path

import moezoo
from tests import plain_loop, tiny

# Steps of 9 examples and of 1, which leaves a rank with none.
SETTINGS = plain_loop.SETTINGS | {"train.batch_examples": 9, "train.steps": 4, "train.compile": False}
SETTINGS |= {"distill.on_policy": 0.3, "distill.max_new_tokens": 3, "distill.beta": 0.5, "output.save_every": 2}
LAYOUTS = {
    "full-sharded": {"parallel.expert_degree": 2, "train.micro_batch_tokens": 40},
    "full-resumed": {"parallel.expert_degree": 2, "train.micro_batch_tokens": 40, "from": "full-sharded"},
    "lora-divided": {"parallel.context_degree": 2},
    "lora-streamed": {"model.stream": True},
}


def test_every_layout_gives_the_result_of_one_process(forked, checkpoint):
    data = str(tiny.write_lines(Path("related.jsonl"), tiny.related_records(10)))
    settings = SETTINGS | {"model.name": str(checkpoint()), "data.train": data, "data.eval": data}
    settings |= {"distill.teacher": str(checkpoint("granitemoe", hidden_size=32))}
    recipes = [[name[:4], settings | layout | {"output.dir": name}] for name, layout in LAYOUTS.items()]
    forked(Path(__file__).with_name("run_recipes.py"), json.dumps(recipes))
    expected = {name: moezoo.finetune(moezoo.Recipe.load(name, overrides=settings)) for name in ("full", "lora")}
    for name in LAYOUTS:
        tiny.assert_close(tiny.outcome(Path(name)), tiny.outcome(expected[name[:4]]))
    tiny.assert_close(tiny.outcome(Path("full-resumed")), tiny.outcome(Path("full-sharded")), 0)
