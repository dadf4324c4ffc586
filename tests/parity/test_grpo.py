"""GRPO gives TRL's losses and gradients on the tokens that it sampled, however a step is split, and resumes."""

import io
from pathlib import Path

import pytest
import torch

import moezoo
from moezoo.errors import RewardError
from moezoo.nn.decoder import Decoder
from moezoo.nn.moe import Router
from moezoo.run.metrics import Utilization
from moezoo.train.objectives.grpo import Grpo
from tests import agents, tiny
from tests.data.test_the_rule import SHIPPED
from tests.runs import rewind

GROUP, LR, EPS = 4, 3e-3, 1e-4
SETTINGS = {"grpo__reward": "rewards.py:even", "grpo__group": GROUP, "grpo__max_new_tokens": 6, "train__steps": 3}
SETTINGS |= {"optimizer__lr": LR, "optimizer__eps": EPS, "optimizer__schedule": "constant", "optimizer__warmup": 0}
SETTINGS |= {"train__batch_examples": 3, "train__balance_weight": 0}
REWARDS = """
def even(completion_ids, kind, **others):
    shares = [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
    return [1 if k == "same" else None if k == "some" and s > 0.6 else s for k, s in zip(kind, shares)]
def constant(completions):
    return [0.1] * len(completions)
calls = iter([0, 0, float("nan")])
def third_fails(completion_ids, kind):
    return even(completion_ids, kind) if next(calls) == 0 else [float("nan")] * len(kind)
def third_exits(completion_ids, kind, trainer_state):
    return even(completion_ids, kind) if trainer_state.global_step < 2 else exit()
async def logs(completion_ids, kind, trainer_state, log_metric, log_extra, **others):
    for name, value in (("done", 0), ("done", 2 * trainer_state.global_step), ("loss", trainer_state.max_steps)):
        log_metric(name, value)
    log_extra("share", values := even(completion_ids, kind))
    return values if len(kind) > 6 else [trainer_state.global_step] * len(kind)
"""


@pytest.fixture
def data(tmp_path):
    Path("rewards.py").write_text(REWARDS)
    kinds = ["all", "same", "some", "all", "all", "some"]
    records = [{"prompt": f"Question {'ab' * n}?", "kind": kind} for n, kind in enumerate(kinds)]
    return tiny.write_lines(tmp_path / "prompts.jsonl", records)


@pytest.fixture
def stopping(own_checkpoint):
    """Makes a checkpoint with so many stop tokens that answers differ in length."""

    def make(*family):
        folder = own_checkpoint(*family)
        (folder / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(3, tiny.VOCAB, 6))}}}')
        return folder

    return make


@pytest.fixture
def steps(monkeypatch):
    """Collects the steps that a run samples."""
    found, sample = [], Grpo.sample
    monkeypatch.setattr(Grpo, "sample", lambda *arguments: found.append(sample(*arguments)) or found[-1])
    return found


def trl_steps(folder, steps, **options):
    """Takes plain AdamW steps with TRL's own advantages and loss, on the answers and rewards that are given."""
    import datasets
    import transformers
    import trl

    def rollout(*_):
        prompts, answers = [each.prompt.ids for each in step.rollouts], [each.ids for each in step.rollouts]
        return {"prompt_ids": prompts, "completion_ids": answers, "logprobs": None}

    def reward(**_):
        return [each.reward for each in step.rollouts]

    rows, model = [{"prompt": "Q"}] * 3 * GROUP, tiny.peer(folder)
    options |= {"num_generations": GROUP, "per_device_train_batch_size": len(rows), "router_aux_loss_coef": 0}
    config = trl.GRPOConfig("trl", use_cpu=True, bf16=False, gradient_checkpointing=False, **options)
    tokenizer, dataset = transformers.AutoTokenizer.from_pretrained(folder), datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(model, reward, config, dataset, processing_class=tokenizer, rollout_func=rollout)
    trainer.current_gradient_accumulation_steps = 1
    optimizer, lines = torch.optim.AdamW(model.train().parameters(), LR, eps=EPS, weight_decay=0), []
    for step in steps:  # noqa: B007
        (loss := trainer.compute_loss(model, trainer._generate_and_score_completions(rows))).backward()
        norm, logged = torch.nn.utils.clip_grad_norm_(model.parameters(), 1), trainer._metrics["train"]
        optimizer.step()
        optimizer.zero_grad()
        others = {key: logged[key][-1] for key in ("reward", "reward_std", "kl") if key in logged}
        lines.append({"loss": loss.item(), "grad_norm": norm.item(), **others})
    return model, lines


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "beta", "temperature"), [("qwen2_moe", 0.0, 1.0), ("llama", 0.5, 0.7)])
def test_losses_and_weights_are_trls(train, stopping, steps, family, beta, temperature):
    folder, own = stopping(family), {"grpo__beta": beta, "grpo__temperature": temperature}
    run = train("full", model__name=folder, train__micro_batch_tokens=64, **own, **SETTINGS)
    model, expected = trl_steps(folder, steps, beta=beta, temperature=temperature)
    lines = tiny.read_lines(run / "metrics.jsonl")
    tiny.assert_close([{key: line[key] for key in expected[0]} for line in lines], expected)
    tiny.assert_close(tiny.peer(run / "final").state_dict(), model.state_dict())
    for line, step in zip(lines, steps, strict=True):
        assert line["log_prob_gap"] < 1e-4
        assert line["completion_tokens"] == sum(len(each.ids) for each in step.rollouts)
        assert line["cut_answers"] == sum(each.ids[-1] % 6 != 3 for each in step.rollouts)
    for key in ("cut_answers", "unscored_answers", "equal_groups"):
        assert 0 < sum(line[key] for line in lines) < 3 * 3 * GROUP


@pytest.mark.filterwarnings("ignore")
def test_episodes_and_their_gradients_are_those_of_trls_tool_loop(train, own_checkpoint, data, steps):
    """Both sides are given the same turns to write. Each makes the prompt, the calls and the results by itself."""
    import datasets
    import transformers
    import trl

    folder = agents.as_agent(own_checkpoint(), (SHIPPED / "qwen2_5.jinja").read_text())
    rows = [{"prompt": [{"role": "user", "content": "Add."}]}] * GROUP
    own = {
        "grpo__tools": f"{agents.__file__}:add",
        "grpo__reward": f"{agents.__file__}:turns",
        "data__max_length": 2000,
    }
    own |= {"grpo__max_new_tokens": 400, "train__batch_examples": 1, "train__steps": 1, "model__name": folder}
    with agents.scripted(folder, in_order=True):
        run = train("full", data__train=tiny.write_lines(data, rows[:1]), **SETTINGS | own)

    model, tokenizer = tiny.peer(folder).train(), transformers.AutoTokenizer.from_pretrained(folder)
    model.config.max_position_embeddings = 2000
    options = {"num_generations": GROUP, "per_device_train_batch_size": GROUP, "router_aux_loss_coef": 0}
    config = trl.GRPOConfig(
        "trl", use_cpu=True, bf16=False, gradient_checkpointing=False, max_completion_length=400, **options
    )
    dataset = datasets.Dataset.from_list(rows)
    reward = lambda completions, **_: agents.turns(completions)  # noqa: E731
    trainer = trl.GRPOTrainer(model, reward, config, dataset, processing_class=tokenizer, tools=[agents.add])
    left = [[f"{turn}<|im_end|>" for turn in script] for script in agents.ADDING]

    def generate(*_, **__):
        return [tokenizer.encode(each.pop(0), add_special_tokens=False) for each in left if each], None, None

    trainer._generate_single_turn, trainer.current_gradient_accumulation_steps = generate, 1
    inputs = trainer._generate_and_score_completions(rows)
    for episode, *theirs in zip(steps[0].rollouts, inputs["prompt_ids"], inputs["completion_ids"], strict=True):
        assert episode.prompt.ids + episode.ids == [
            n for n in torch.cat(theirs).tolist() if n != tokenizer.pad_token_id
        ]
    (loss := trainer.compute_loss(model, inputs)).backward()
    expected = {"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()}
    names = {"reward": "reward", "tool_calls": "tools/call_frequency", "tool_failures": "tools/failure_frequency"}
    expected |= {key: trainer._metrics["train"][name][-1] for key, name in names.items()}
    (line,) = tiny.read_lines(run / "metrics.jsonl")
    tiny.assert_close({key: line[key] for key in expected}, expected)
    torch.optim.AdamW(model.parameters(), LR, eps=EPS, weight_decay=0).step()
    tiny.assert_close(tiny.peer(run / "final").state_dict(), model.state_dict())


def test_each_reward_is_reported_before_its_weight(train, capsys):
    own = {"grpo__reward": ["rewards.py:even", "rewards.py:constant"], "grpo__reward_weights": [2, -3]}
    run = train("grpo", **SETTINGS | own | {"train__steps": 1})
    (line,), samples = (tiny.read_lines(run / name) for name in ("metrics.jsonl", "samples.jsonl"))
    assert line["reward/constant"] == pytest.approx(0.1) and 0 < line["reward/even"] < 1
    assert [each["reward"] for each in samples] == pytest.approx(
        [2 * (each["reward/even"] or 0) - 0.3 for each in samples]
    )
    shown = f"even {line['reward/even']:.3g}  constant 0.1  length {line['tokens_per_answer']:.0f}  cut "
    assert shown in capsys.readouterr().err and "Reward: constant" in (run / "report.html").read_text()


@pytest.mark.parametrize("family", ["deepseek_v2", "gemma4"])
def test_neither_micro_batches_nor_sharing_change_the_result(train, stopping, steps, family):
    settings = SETTINGS | {"model__name": stopping(family), "train__balance_weight": 1, "grpo__temperature": 2.0}
    settings |= {"lora__also_train": "routers", "train__steps": 2}
    one, many = (
        train("grpo", **settings),
        train("grpo", train__share_prefixes=False, train__micro_batch_tokens=64, **settings),
    )
    tiny.assert_close(tiny.outcome(one), tiny.outcome(many))
    rows = [example.input_ids.tolist() for example in steps[0].examples]
    first = tiny.read_lines(one / "metrics.jsonl")[0]
    assert first["computed_tokens"] == len({tuple(row[:stop]) for row in rows for stop in range(1, len(row) + 1)})
    assert first["log_prob_gap"] < 1e-4


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_training_takes_the_experts_that_sampling_chose(train, monkeypatch, recompute):
    settings = SETTINGS | {"train__recompute": recompute, "train__steps": 2}
    expected, choose = tiny.outcome(train("grpo", **settings))[1], Router.choose
    monkeypatch.setattr(Router, "choose", lambda router, x: choose(router, 1 - x if router.training else x))
    tiny.assert_close(tiny.outcome(train("grpo", **settings))[1], expected)


@pytest.mark.parametrize(("beta", "passes"), [(0.0, 0), (0.1, 10)])
def test_equal_rewards_cost_no_pass_unless_the_kl_term_needs_it(train, monkeypatch, capsys, beta, passes):
    calls, losses = [], Decoder.label_losses
    monkeypatch.setattr(Decoder, "label_losses", lambda *arguments: calls.append(1) or losses(*arguments))
    monkeypatch.setattr(Utilization, "peak_flops", 1e12)  # as on a GPU
    own = {"grpo__reward": "rewards.py:constant", "grpo__beta": beta, "grpo__max_new_tokens": 2, "train__steps": 5}
    last = tiny.read_lines(train("grpo", **SETTINGS | own) / "metrics.jsonl")[-1]
    assert (len(calls), last["equal_groups"], last["grad_norm"]) == (passes, 3, 0)
    assert ("balance" in last) == (last["mfu"] > 0) == bool(passes)
    assert "teach nothing" in "".join(capsys.readouterr())


@pytest.mark.parametrize("recipe", ["grpo", "full", "esft"])
def test_a_run_resumes_with_its_starting_model(train, data, recipe):
    settings = SETTINGS | {"grpo__beta": 0.5, "output__save_every": 1, "output__keep": 3, "data__eval": data}
    run = train(recipe, **settings)
    expected = tiny.outcome(run), (run / "samples.jsonl").read_text()
    train(recipe, resume=True, output__dir=rewind(run, 1), **settings)
    tiny.assert_close(tiny.outcome(run), expected[0], 0)
    assert (run / "samples.jsonl").read_text() == expected[1]


def test_a_failing_reward_stops_the_run_after_a_save(train):
    settings = SETTINGS | {"grpo__reward": "rewards.py:third_fails", "output__dir": "run"}
    with pytest.raises(RewardError, match=r"third_fails returned nan for the record on line \d.* Step 2 is saved"):
        train("grpo", **settings)
    assert "<h2>Samples</h2>" in Path("run/report.html").read_text()
    resumed = tiny.outcome(train("grpo", resume=True, **settings))
    Path("rewards.py").write_text(REWARDS + "third_fails = even")
    tiny.assert_close(resumed, tiny.outcome(train("grpo", **settings | {"output__dir": "whole"})))


def test_a_reward_that_exits_stops_the_run_after_a_save(train, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO())  # which exit() closes
    with pytest.raises(RewardError, match=r"third_exits called exit\(.* Step 2 is saved"):
        train("grpo", **SETTINGS | {"grpo__reward": "rewards.py:third_exits"})


def test_a_reward_knows_the_step_and_what_it_logs_is_kept(train, data):
    settings = SETTINGS | {"grpo__reward": "rewards.py:logs", "data__eval": data, "train__eval_every": 2}
    run = train("grpo", output__save_every=1, output__keep=3, **settings)
    lines, samples = (tiny.read_lines(run / name) for name in ("metrics.jsonl", "samples.jsonl"))
    assert [(line["done"], line["logged/loss"]) for line in lines if "loss" in line] == [(0, 3), (1, 3), (2, 3)]
    assert samples and all(sample["share"] == sample["reward"] for sample in samples)
    tiny.write_lines(rewind(run, 2) / "metrics.jsonl", lines[:2])  # as if it had been stopped while it evaluated
    train("grpo", resume=True, output__dir=run, output__save_every=1, output__keep=3, **settings)
    for each in (lines, tiny.read_lines(run / "metrics.jsonl")):
        assert [line["eval_reward"] for line in each if "eval_reward" in line] == [2, 3]


def test_the_starting_model_includes_an_adapter_that_the_run_goes_on_from(train):
    first = train("grpo", grpo__beta=0.1, **SETTINGS)
    second = train("grpo", model__name=first, grpo__beta=0.1, **SETTINGS)
    lines = [tiny.read_lines(run / "metrics.jsonl") for run in (first, second)]
    assert lines[0][-1]["kl"] > 1e-3 and lines[1][0]["kl"] == pytest.approx(0, abs=1e-6)


def test_the_held_out_reward_rises(train, data):
    own = {"train__steps": 12, "grpo__max_new_tokens": 2, "grpo__group": 16, "optimizer__lr": 0.01, "data__eval": data}
    run = train("grpo", train__eval_at_start=True, train__eval_every=12, **SETTINGS | own)
    first, *_, last = tiny.read_lines(run / "metrics.jsonl")
    assert -last["eval_loss"] == last["eval_reward"] > first["eval_reward"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train__micro_batch_tokens": 64, "grpo__max_new_tokens": 60}, r"longest prompt and its answer"),
        ({"grpo__reward": "number"}, "needs an answer"),
        ({"dpo__beta": 0.1}, r"both \[dpo\] and \[grpo\]"),
        ({"grpo__group": 1}, "grpo.group cannot be 1"),
    ],
)
def test_a_mistake_is_refused(train, settings, message):
    with pytest.raises(moezoo.MoezooError, match=message):
        train("grpo", **SETTINGS | settings)
