"""Replicas that stream = one process that holds the model."""

import json
from pathlib import Path

import moezoo
from tests import plain_loop, tiny

# Steps of 9 examples and of 1, which leaves a rank with none.
SETTINGS = plain_loop.SETTINGS | {"train.batch_examples": 9, "train.steps": 3, "train.compile": False}
SETTINGS |= {"train.balance_weight": 0.5}
STREAMED = {"model.stream": True, "train.tile_tokens": 24}


def test_replicas_give_the_same_result_and_save_together_if_one_loses_its_file(forked, checkpoint, data):
    settings = SETTINGS | {"model.name": str(checkpoint()), "data.train": str(data), "data.eval": str(data)}
    recipes = [[name, settings | STREAMED | {"output.dir": name}] for name in ("lora", "esft")]
    prompts = tiny.write_lines(Path("prompts.jsonl"), [{"prompt": f"{n}+1", "answer": "2"} for n in range(2)])
    sampling = {"data.train": str(prompts), "data.eval": str(prompts), "grpo.group": 2, "grpo.max_new_tokens": 2}
    spoiled = [[name, settings | STREAMED | more] for name, more in (("lora", {}), ("grpo", sampling))]
    printed = forked(Path(__file__).with_name("streaming.py"), json.dumps(recipes + spoiled)).stdout
    for name, _ in recipes:
        expected = moezoo.finetune(moezoo.Recipe.load(name, overrides=settings))
        tiny.assert_close(tiny.outcome(Path(name)), tiny.outcome(expected))
    assert printed.count("has changed") == printed.count("Step 1 is saved") == 4
