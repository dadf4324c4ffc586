"""Every layout = one process, and a resumed run = the uninterrupted one."""

import json
from pathlib import Path

import pytest
import torch

import moezoo
from tests import agents, plain_loop, tiny
from tests.runs import rewind

RUN_RECIPES = Path(__file__).with_name("run_recipes.py")
EXPERTS = {"qwen2_moe": 4, "deepseek_v2": 6, "llama": 1}
# Steps of 7 and of 3 examples, so that ranks differ in their micro-batches and some have none.
SETTINGS = plain_loop.SETTINGS | {"train.batch_examples": 7, "train.micro_batch_tokens": 40, "train.compile": False}
SETTINGS |= {"train.eval_every": 3, "output.save_every": 2}
VARIANTS = [{}, {"parallel.reshard": False}, {"parallel.offload": True}]
VARIANTS += [VARIANTS[1] | VARIANTS[2]]


def layout(replicas=1, degree=1, **more):
    return {"parallel.replicas": replicas, "parallel.expert_degree": degree} | {
        key.replace("__", "."): value for key, value in more.items()
    }


def every_layout(ranks, family):
    for replicas in (n for n in range(1, ranks + 1) if ranks % n == 0):
        for degree in (n for n in range(1, ranks + 1) if ranks // replicas % n == EXPERTS[family] % n == 0):
            yield from (layout(replicas, degree) | variant for variant in VARIANTS)


@pytest.fixture
def runs(forked, checkpoint, data):
    """Runs cases of (recipe, family, settings) by name, on some ranks or with none in this process."""

    def run(cases, ranks=None, **launch):
        recipes = []
        for name, (recipe, family, more) in cases.items():
            base = {
                "model.name": str(checkpoint(family, tie_word_embeddings=family in EXPERTS)),
                "output.dir": str(name),
            }
            recipes.append([recipe, SETTINGS | base | {"data.train": str(data), "data.eval": str(data)} | more])
        if ranks:
            forked(RUN_RECIPES, json.dumps(recipes), ranks=ranks, **launch)
        for recipe, overrides in () if ranks else recipes:
            moezoo.finetune(moezoo.Recipe.load(recipe, overrides=overrides), resume=True)

    return run


def assert_same(actual, expected, tolerance=1e-4):
    outcomes = tiny.outcome(Path(actual)), tiny.outcome(Path(expected))
    torch.testing.assert_close(*outcomes, rtol=tolerance, atol=tolerance, msg=lambda text: f"{actual}: {text}")


def assert_like_one_process(runs, cases, ranks, **launch):
    runs({f"case-{index}": case for index, case in enumerate(cases)}, ranks, **launch)
    runs({f"{recipe}-{family}": (recipe, family, {}) for recipe, family, _ in cases})
    for index, (recipe, family, _) in enumerate(cases):
        assert_same(f"case-{index}", f"{recipe}-{family}")


def assert_same_on_four_ranks(runs, methods, layouts):
    """Compares each layout with one process. A layout's name starts with its method's, as in "lora-0"."""
    cases = {name: methods[name.partition("-")[0]] for name in layouts}
    runs({name: (recipe, family, more | layouts[name]) for name, (recipe, family, more) in cases.items()}, ranks=4)
    runs(methods)
    for name in layouts:
        assert_same(name, name.partition("-")[0])


def test_layouts_on_four_ranks_of_two_nodes(runs):
    cases = [
        ("full", "qwen2_moe", layout(1, 4, train__recompute="selective")),
        ("full", "deepseek_v2", layout(1, 2, train__recompute="full")),  # three experts over two ranks
        ("lora", "deepseek_v2", layout(1, 2, parallel__offload=True)),
        ("lora", "qwen2_moe", layout(2, 2, parallel__reshard=False, train__recompute="full")),
        ("full", "qwen2_moe", layout(2, 1, parallel__offload=True, parallel__reshard=False)),
        ("full", "llama", layout(4)),
        ("lora", "llama", layout(2)),
    ]
    assert_like_one_process(runs, cases, ranks=4, nodes=2)


@pytest.mark.full
def test_4_bits_tuned_experts_and_parts_beside_lora_on_four_ranks(runs):
    tokens = {"model.add_tokens": [f"<{number}>" for number in range(12)]}
    methods = {
        "nf4": ("lora", "deepseek_v2", {"model.quantize": "nf4", "lora.also_train": "routers"} | tokens),
        "esft": ("esft", "qwen2_moe", {"esft.gate_mass": 0.4}),  # so that some ranks own no tuned expert
        "tables": ("lora", "qwen2_moe", {"lora.also_train": "embeddings"} | tokens),
    }
    layouts = {
        "nf4-0": layout(1, 2, train__recompute="full"),
        "nf4-1": layout(2, 1, parallel__offload=True),
        "esft-0": layout(1, 4, train__recompute="full"),
        "esft-1": layout(2, 2, parallel__reshard=False),
        "esft-2": layout(),
        "tables-0": layout(1, 2),
        "esft-resumed": layout(1, 2) | {"from": "esft-0"},
    }
    assert_same_on_four_ranks(runs, methods, layouts)


def test_experts_with_biases_norms_or_no_gate_are_divided_too(runs):
    methods = {
        "biases": ("full", "gpt_oss", {}),
        "tuned": ("esft", "gpt_oss", {"esft.gate_mass": 0.4}),
        "norms": ("full", "gemma4_text", {}),
        "ungated": ("lora", "nemotron_h", {"model.quantize": "nf4"}),
    }
    divided = layout(1, 2, train__recompute="selective")
    runs({f"{name}-2": (recipe, family, more | divided) for name, (recipe, family, more) in methods.items()}, ranks=2)
    runs(methods)
    for name in methods:
        assert_same(f"{name}-2", name)


def test_routing_on_two_ranks(forked, command, checkpoint, data):
    arguments = ("routing", checkpoint(), "--compare", checkpoint(rope_theta=50), "--data", data, "--json")
    arguments += ("--set=model.dtype=float32", "--set=train.micro_batch_tokens=40")
    tiny.assert_close(json.loads(forked("-m", "moezoo", *arguments).stdout), json.loads(command(*arguments).out))


@pytest.mark.full
@pytest.mark.parametrize("family", EXPERTS)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_layout(runs, ranks, family):
    settings = [(recipe, each) for each in every_layout(ranks, family) for recipe in ("full", "lora")]
    cases = [
        (recipe, family, each | {"train.recompute": ("none", "selective", "full")[index % 3]})
        for index, (recipe, each) in enumerate(settings)
    ]
    assert_like_one_process(runs, cases, ranks)


@pytest.mark.full
def test_compiled_layouts(runs):
    cases = [
        ("full", "qwen2_moe", layout(2, 2, parallel__reshard=False, train__recompute="selective")),
        ("lora", "qwen2_moe", layout(1, 2, parallel__offload=True, train__recompute="full")),
        ("full", "qwen2_moe", layout(2, 1, parallel__offload=True)),
        ("esft", "qwen2_moe", layout(1, 2)),
    ]
    assert_like_one_process(runs, [(*case[:2], case[2] | {"train.compile": True}) for case in cases], ranks=4)


def test_one_process_can_offload(runs):
    assert_like_one_process(runs, [("full", "qwen2_moe", layout(parallel__offload=True))], ranks=1)


def test_a_run_resumes_exactly_on_its_layout_and_closely_on_any_other(runs, command):
    plain = {"full": ("full", "deepseek_v2", layout(1, 2)), "lora": ("lora", "qwen2_moe", layout(2, 2))}
    noisy = {"noisy": ("lora", "qwen2_moe", layout(2, 2, lora__dropout=0.2, optimizer__precision="bfloat16"))}

    def again(suffix, cases, **more):
        return {f"{name}-{suffix}": (*case[:2], case[2] | {"from": name} | more) for name, case in cases.items()}

    runs(plain | noisy | again("same", plain | noisy) | again("other", plain, **layout(4)), ranks=4)
    for name, (recipe, family, _) in plain.items():
        runs({rewind(Path(name), 2, Path(f"{name}-alone")): (recipe, family, {})})
        assert_same(f"{name}-other", name)
        assert_same(f"{name}-alone", name)
        command("export", f"{name}/checkpoints/step-4", "--output", f"{name}-export")
        tiny.assert_close(tiny.tensors_in(Path(f"{name}-export")), tiny.tensors_in(Path(name, "final")), 0)
    for name in plain | noisy:
        assert_same(f"{name}-same", name, 0)


def test_every_token_on_one_expert(runs, own_checkpoint):
    """The other rank receives no row, and idle experts get a gradient of zero."""
    base = own_checkpoint(num_experts_per_tok=1)
    tiny.edit_tensors(base / "model.safetensors", tiny.favour_expert_1)
    settings = {"model.name": str(base), "optimizer.weight_decay": 0}
    runs({"alone": ("full", "qwen2_moe", settings)})
    divided = {f"divided-{each}": layout(1, 2, train__recompute=each) for each in ("none", "full")}
    runs({name: ("full", "qwen2_moe", settings | more) for name, more in divided.items()}, ranks=2)
    for name in divided:
        assert_same(name, "alone")
        before, after = tiny.tensors_in(base), tiny.tensors_in(Path(name, "final"))
        moved = {key.split(".")[5] for key in before if ".experts." in key and not torch.equal(before[key], after[key])}
        assert moved == {"1"}


def test_shared_prefixes_on_four_ranks_give_what_one_process_gives_without(runs, data):
    tiny.write_lines(data, tiny.related_records(10))
    cases = {
        "qwen2_moe": ("full", "qwen2_moe", layout(2, 2, train__recompute="full")),
        "deepseek_v2": ("lora", "deepseek_v2", layout(1, 2)),
    }
    runs(cases, ranks=4)
    for name, (recipe, family, _) in cases.items():
        runs({f"plain-{name}": (recipe, family, {"train.share_prefixes": False})})
        assert_same(name, f"plain-{name}")
        first = tiny.read_lines(Path(name, "metrics.jsonl"))[0]
        assert first["computed_tokens"] < first["tokens"]


OBJECTIVE_LAYOUTS = {
    "full-0": layout(1, 2, train__recompute="full"),
    "full-resumed": layout(2, 1, parallel__offload=True) | {"from": "full-0"},
    "lora-0": layout(2, 2, parallel__reshard=False),
    "esft-0": layout(1, 4),
}


@pytest.mark.full
def test_dpo_with_each_method_on_four_ranks_and_resumed_on_another_layout(runs, data):
    tiny.write_lines(data, tiny.preference_records(10))
    dpo = {"dpo.beta": 0.3, "dpo.sft_weight": 0.5}
    methods = {
        "full": ("full", "qwen2_moe", dpo),
        "lora": ("lora", "deepseek_v2", dpo),
        "esft": ("esft", "qwen2_moe", dpo | {"esft.gate_mass": 0.4}),
    }
    assert_same_on_four_ranks(runs, methods, OBJECTIVE_LAYOUTS)


def test_episodes_on_two_ranks_that_stay_sharded_while_they_wait_for_tools(runs, own_checkpoint, data):
    tiny.write_lines(data, [{"prompt": "Add.", "start": n} for n in range(2)])
    own = {"grpo.tools": f"{agents.__file__}:add", "grpo.environment": f"{agents.__file__}:Counter", "grpo.group": 3}
    own |= {"grpo.reward": f"{agents.__file__}:turns", "grpo.max_new_tokens": 90, "train.micro_batch_tokens": 200}
    own |= {
        "model.name": str(agents.as_agent(own_checkpoint(num_hidden_layers=1))),
        "train.steps": 1,
        "data.eval": None,
    }
    runs({"sharded": ("lora", "qwen2_moe", own | layout(1, 2) | {"scripted": True, "gathers": False})}, ranks=2)
    with agents.scripted(own["model.name"]):
        runs({"alone": ("lora", "qwen2_moe", own)})
    assert_same("sharded", "alone")
    assert tiny.read_lines(Path("alone/metrics.jsonl"))[0]["tool_calls"]


@pytest.mark.full
@pytest.mark.parametrize("gathers", [True, False])
def test_grpo_with_each_method_on_four_ranks_and_resumed_on_another_layout(runs, data, gathers):
    """A step has three prompts and then two, so that groups are divided and some ranks have nothing to train on."""
    tiny.write_lines(data, [{"prompt": "ab" * n + "?"} for n in range(5)])
    Path("rewards.py").write_text("def odd(completion_ids): return [sum(t % 2 for t in ids) for ids in completion_ids]")
    grpo = {"grpo.reward": "rewards.py:odd", "grpo.group": 3, "grpo.max_new_tokens": 3, "train.batch_examples": 3}
    methods = {
        "full": ("full", "qwen2_moe", grpo | {"grpo.beta": 0.5}),
        "lora": ("lora", "deepseek_v2", grpo),
        "esft": ("esft", "qwen2_moe", grpo | {"esft.gate_mass": 0.4}),
    }
    layouts = {name: each | {"gathers": gathers} for name, each in OBJECTIVE_LAYOUTS.items()}
    assert_same_on_four_ranks(runs, methods, layouts)
