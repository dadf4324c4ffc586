"""The bundled models and recipes."""

import pytest

import moezoo
from moezoo.cli import commands
from moezoo.families import FAMILIES
from tests import tiny

GENERAL = ("full", "lora", "esft", "dpo", "grpo", "distill")  # recipes that name no model


def test_every_family_has_a_tiny_model():
    assert (tiny.FAMILIES | tiny.VARIANTS).keys() == FAMILIES.keys()


def test_the_lists(command):
    rows = [line.split() for line in command("models").out.splitlines()]
    assert ["Qwen/Qwen2-57B-A14B", "qwen2_moe", "57.41B", "14.25B"] in rows
    assert [line.split()[0] for line in command("recipes").out.splitlines()] == list(commands.listed_recipes())


@pytest.mark.parametrize("name", [name for name in commands.listed_recipes() if name not in GENERAL])
def test_a_preset_runs_on_a_tiny_model_of_its_family(command, checkpoint, tmp_path, name):
    recipe = moezoo.Recipe.load(name)
    (family,) = (
        entry["figures"]["model_type"] for entry in commands.listed_models() if entry["id"] == recipe.model.name
    )
    data = tiny.write_lines(tmp_path / "a.jsonl", [{"instruction": "2+2", "output": "four"}])
    command("train", name, "--model", checkpoint(family), "--data", data, "--output=run", "--set=train.compile=false")
    assert (tmp_path / "run/final/adapter_config.json").exists() == name.endswith("lora")
    assert len(tiny.read_lines(tmp_path / "run/metrics.jsonl")) == recipe.train.epochs
    assert recipe.data.max_length == "auto" and (recipe.train.has_default_batch or name == "alpaca")
