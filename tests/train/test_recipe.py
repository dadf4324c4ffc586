import re
from pathlib import Path

import pytest

import moezoo
from moezoo.recipe import KEYS, to_toml


def test_the_bundled_recipes_choose_the_method_and_its_rate():
    lora, full = moezoo.Recipe.load("lora"), moezoo.Recipe.load("full")
    assert (lora.lora.rank, lora.lora.alpha, lora.optimizer.lr) == (16, 32, 2e-4)
    assert (full.lora, full.optimizer.lr) == (None, 1e-5)


def test_a_written_recipe_reads_back_and_auto_stays_auto(tmp_path):
    overrides = {
        "model.name": Path('a "b"\\é\x7f\x1b'),
        "data.template_options": {"enable_thinking": False, "a b": [{"c": 1.5}, {}], "date": "1 May"},
        "train.check_data": False,
        "output.dtype": "float32",
        "lora.targets": ["q_proj"],
        "optimizer.eps": 1e-9,
        "train.compile": False,
    }
    recipe = moezoo.Recipe.load("lora", overrides=overrides)
    text = to_toml(recipe, {"model.dtype": "bfloat16", "train.compile": False})
    (tmp_path / "recipe.toml").write_text(text, encoding="utf-8")
    assert moezoo.Recipe.load(tmp_path / "recipe.toml") == recipe
    assert 'dtype = "auto"  # chose "bfloat16"' in text


def test_one_template_option_is_set_beside_the_others(tmp_path):
    (tmp_path / "recipe.toml").write_text("[data.template_options]\na = 1\nb = 2")
    recipe = moezoo.Recipe.load("recipe.toml", overrides={"data.template_options.b": False})
    assert recipe.data.template_options == {"a": 1, "b": False}
    assert recipe in {recipe}


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    assert re.findall(r"^\| `(\w+\.\w+)` \|", manual.partition("\n## ")[0], re.MULTILINE) == KEYS


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("[train]\nepoch = 2", {}, "train.epoch is not a recipe key. Did you mean train.epochs"),
        ("[train]\nlr = 0.1", {}, "Did you mean optimizer.lr"),
        ("[optimiser]\nlr = 0.1", {}, "Did you mean optimizer"),
        ("lr = 0.1", {}, "Did you mean optimizer.lr"),
        ("[train", {}, "not valid TOML.*line 1|not valid TOML.*end of document"),
        ("", {"optimizer.learning_rate": 1}, "Did you mean optimizer.lr"),
        ("", {"lora.rank": 4}, "is a full fine-tune"),
        ("[lora]", {"lora.rank": 0}, "lora.rank cannot be 0. It should be greater than 0"),
        ("[lora]", {"lora.rank": True}, "lora.rank cannot be True"),
        ("", {"optimizer.lr": float("nan")}, "optimizer.lr cannot be nan"),
        ("[dpo]", {"dpo.beta": 1e308}, "dpo.beta cannot be 1e.308. It should be less than or equal to 1e30"),
        ("", {"optimizer.betas": [0.9]}, "optimizer.betas"),
        ("", {"data.template_options": {"a": None}}, "values must be strings"),
        ("", {"train.batch_size": 8}, "Did you mean train.batch_examples, which counts"),
        ("", {"train.save_steps": 8}, "Did you mean output.save_every"),
        ("", {"optimizer.warmup_steps": 8}, "optimizer.warmup, which is a fraction"),
        ("", {"trian.epochs": 8}, "Did you mean train.epochs"),
        ("", {"optimizer.name": "adamw"}, r"key\. \[optimizer\] has: lr, betas"),
        ("", {"train.logging_steps": 8}, r"key\. \[train\] has: epochs"),
        ("", {"train.steps": 10**6 + 1}, "less than or equal to 1000000"),
        ("", {"train.epochs": 10**9}, "less than or equal to 1000000"),
        ("[lora]", {"lora.expert_rank": 8193}, "less than or equal to 8192"),
        pytest.param("a = " + "[" * 10**5, {}, "nested over 32 deep", id="arrays"),
        pytest.param("a = " + "{a = " * 40 + "1" + "}" * 40, {}, "nested over 32 deep", id="tables"),
        pytest.param("a . 'b c'." * 10**5 + "a = 1", {}, "nested over 32 deep", id="dotted key"),
        pytest.param("#" * 2**22 + "\n", {}, "over 4 MiB", id="large"),
        ("", {"data.template_options.tools": []}, "Each record gives the template its tools"),
        ("[train]\nsteps =\xa02", {}, r"line 2.*'steps =\\xa02'"),
        ("", {"train.compile": "yes"}, "a valid boolean, or 'auto'"),
        ("", {"data.eval": "dev.jsonl", "data.eval_fraction": 0.1}, "not both"),
    ],
)
def test_a_mistake_is_explained(tmp_path, text, overrides, message):
    (tmp_path / "recipe.toml").write_text(text, encoding="utf-8")
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.Recipe.load("recipe.toml", overrides=overrides)
