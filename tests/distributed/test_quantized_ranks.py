"""Ranks that each read their own rows of a quantized checkpoint = one process on its unquantized values."""

import json
from pathlib import Path

import pytest
import torch

import moezoo
from tests import quantized, tiny

RUN_RECIPES = Path(__file__).with_name("run_recipes.py")
SETTINGS = {"train.steps": 2, "train.compile": False, "model.dtype": "float32", "output.save_every": 1}
SETTINGS |= {"optimizer.lr": 0.01, "optimizer.eps": 1e-3}
STORED = {"model.quantize": "stored"}


@pytest.mark.parametrize(
    ("family", "ranks", "cases"),
    [
        ("deepseek_v3", 3, [("lora", 1, STORED), ("esft", 3, STORED)]),  # rows cut inside a block
        ("qwen3_moe", 3, [("lora", 1, STORED)]),  # GPTQ, with rows cut inside a run that shares its inputs' groups
        ("gpt_oss", 2, [("lora", 2, STORED), ("esft", 1, STORED)]),
    ],
)
def test_ranks_give_the_result_of_one_process(forked, own_checkpoint, data, tmp_path, family, ranks, cases):
    scheme = "gptq" if family == "qwen3_moe" else None
    base = own_checkpoint(family, **quantized.SIZES if scheme else {"hidden_size": 64, "intermediate_size": 32})
    if family == "deepseek_v3":
        draft = {"model.layers.3.eh_proj.weight": torch.linspace(-1, 1, 800).view(20, 40)}
        tiny.edit_tensors(base / "model.safetensors", lambda tensors: tensors.update(draft))
    packed, twin = quantized.write(base, tmp_path, scheme, scales_apart=True)
    settings = SETTINGS | {"data.train": str(data), "model.name": str(packed)}
    recipes = [
        [recipe, settings | more | {"parallel.expert_degree": degree, "output.dir": recipe}]
        for recipe, degree, more in cases
    ]
    forked(RUN_RECIPES, json.dumps(recipes), ranks=ranks)
    for recipe, _, _ in cases:
        expected = moezoo.finetune(moezoo.Recipe.load(recipe, overrides=settings | {"model.name": twin}))
        tiny.assert_close(tiny.outcome(tmp_path / recipe), tiny.outcome(expected))
