"""DPO gives TRL's losses and gradients, however a step is split, and resumes."""

import re
from itertools import islice

import pytest
import torch

import moezoo
from moezoo.train.objectives import dpo as references
from moezoo.train.objectives.dpo import Dpo
from tests import tiny
from tests.runs import rewind

BETA, LR, EPS = 0.3, 3e-3, 1e-4
SETTINGS = {"dpo__beta": BETA, "optimizer__lr": LR, "optimizer__eps": EPS, "train__balance_weight": 0}
SETTINGS |= {"optimizer__schedule": "constant", "optimizer__warmup": 0, "train__steps": 3}


@pytest.fixture
def data(tmp_path):
    return tiny.write_lines(tmp_path / "pairs.jsonl", tiny.preference_records(7))


def trl_steps(folder, records, sft_weight):
    """Takes plain AdamW steps on all the pairs with TRL's own loss, and returns the model and each step's metrics."""
    import datasets
    import transformers
    import trl

    def split(record):
        start = record["chosen"]["labels"].count(-100)
        answers = {f"{key}_ids": side["input_ids"][start:] for key, side in record.items()}
        return {"prompt_ids": record["chosen"]["input_ids"][:start], **answers}

    class Trainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    model, rows = tiny.peer(folder), list(map(split, records))
    options = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, sft_weight], "router_aux_loss_coef": 0}
    config = trl.DPOConfig("trl", beta=BETA, use_cpu=True, bf16=False, gradient_checkpointing=False, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    trainer = Trainer(model, tiny.peer(folder), config, None, datasets.Dataset.from_list(rows), None, tokenizer)
    optimizer, lines = torch.optim.AdamW(model.train().parameters(), LR, eps=EPS, weight_decay=0), []
    for _ in range(3):
        (loss := trainer.compute_loss(model, trainer.data_collator(rows))).backward()
        norm, logged = torch.nn.utils.clip_grad_norm_(model.parameters(), 1), trainer._metrics["train"]
        optimizer.step()
        optimizer.zero_grad()
        rewards = {"reward_margin": logged["rewards/margins"][-1], "reward_accuracy": logged["rewards/accuracies"][-1]}
        rewards |= {f"{side}_reward": logged[f"rewards/{side}"][-1] for side in ("chosen", "rejected")}
        lines.append({"loss": loss.item(), "grad_norm": norm.item(), **rewards})
    return model, lines


@pytest.mark.parametrize(("family", "sft_weight"), [("qwen2_moe", 0.0), ("llama", 0.5)])
def test_losses_and_weights_are_trls(train, checkpoint, data, family, sft_weight):
    model, expected = trl_steps(checkpoint(family), tiny.read_lines(data), sft_weight)
    run = train("full", family, dpo__sft_weight=sft_weight, train__micro_batch_tokens=64, **SETTINGS)
    lines = tiny.read_lines(run / "metrics.jsonl")
    tiny.assert_close([{key: line[key] for key in expected[0]} for line in lines], expected)
    tiny.assert_close(tiny.peer(run / "final").state_dict(), model.state_dict())


def test_neither_micro_batches_nor_sharing_change_the_result(train, data):
    settings = SETTINGS | {
        "family": "deepseek_v2",
        "data__eval": data,
        "train__balance_weight": 1,
        "dpo__sft_weight": 1,
    }
    one = train("dpo", lora__also_train="routers", **settings)
    many = train(
        "dpo", lora__also_train="routers", train__micro_batch_tokens=64, train__share_prefixes=False, **settings
    )
    tiny.assert_close(tiny.outcome(one), tiny.outcome(many))
    rows = [side["input_ids"] for record in tiny.read_lines(data) for side in record.values()]
    prefixes = {tuple(row[:stop]) for row in rows for stop in range(1, len(row) + 1)}
    first = tiny.read_lines(one / "metrics.jsonl")[0]
    assert (first["tokens"], first["computed_tokens"]) == (sum(map(len, rows)), len(prefixes))


def test_an_evaluation_gives_the_metrics_of_the_next_step_on_the_same_pairs(train, data, capsys):
    run = train("dpo", data__eval=data, train__eval_every=2, dpo__sft_weight=0.5, **SETTINGS)
    *_, evaluated, third, _ = tiny.read_lines(run / "metrics.jsonl")
    tiny.assert_close(
        *([line[f"{prefix}{key}"] for key in Dpo.METRICS] for line, prefix in ((evaluated, "eval_"), (third, "")))
    )
    assert "reward accuracy" in capsys.readouterr().err
    assert re.search(r"Reward margin.*held out, at step 3", (run / "report.html").read_text(), re.DOTALL)


def test_several_evaluation_files_count_by_their_pairs(train, data):
    parts = [
        tiny.write_lines(data.with_name(f"{n}.jsonl"), tiny.read_lines(data)[n:stop]) for n, stop in ((0, 2), (2, 7))
    ]
    settings = SETTINGS | {"train__steps": 1}
    whole, split = (
        tiny.read_lines(train("dpo", data__eval=files, **settings) / "metrics.jsonl")[-1] for files in (data, parts)
    )
    assert len(split.pop("eval_losses")) == 2
    tiny.assert_close(split, whole)


@pytest.mark.parametrize("recipe", ["dpo", "full", "esft"])
def test_a_run_resumes_and_computes_only_the_references_that_it_lacks(train, monkeypatch, recipe):
    settings = SETTINGS | {"train__batch_examples": 2, "output__save_every": 1, "output__keep": 3}
    expected = tiny.outcome(train(recipe, **settings))
    computed, compute = [], Dpo.log_probabilities
    monkeypatch.setattr(Dpo, "log_probabilities", lambda dpo, pairs: computed.append(len(pairs)) or compute(dpo, pairs))
    run = train(recipe, **settings | {"train__steps": 1})
    for damages in (False, False, True):
        if damages:
            (run / "references.npz").write_bytes((run / "references.npz").read_bytes()[:-90])
        train(recipe, resume=True, output__dir=rewind(run, 1), **settings)
        tiny.assert_close(tiny.outcome(run), expected)
    assert computed == [2, 4, 6]


def test_the_log_probability_of_a_side_is_the_sum_of_its_examples(train, checkpoint, data):
    rows = iter(tiny.tokenized_records(9, seed=1))
    counts = (2, 1), (1, 1), (1, 3)
    records = [
        {key: list(islice(rows, n)) for key, n in zip(("chosen", "rejected"), both, strict=True)} for both in counts
    ]
    for row in (row for record in records for side in record.values() for row in side):
        row["input_ids"][:0], row["labels"][:0] = [7] * 5, [-100] * 5
    tiny.write_lines(data, records)

    def score(model, side):
        tensors = [{key: torch.tensor([value]) for key, value in row.items()} for row in side]
        return -sum(model(**row).loss * (row["labels"] != -100).sum() for row in tensors)

    run = train("full", "llama", train__micro_batch_tokens=128, **SETTINGS | {"train__steps": 1, "data__eval": data})
    start, tuned = tiny.peer(checkpoint("llama")), tiny.peer(run / "final")
    gains = torch.tensor([[(score(tuned, s) - score(start, s)).item() for s in record.values()] for record in records])
    margin = tiny.read_lines(run / "metrics.jsonl")[-1]["eval_reward_margin"]
    assert margin > 0.1 and margin == pytest.approx(BETA * (gains[:, 0] - gains[:, 1]).mean().item(), rel=1e-3)


@pytest.mark.parametrize("family", ["qwen2_moe", "llama"], ids=["the same model", "another"])
def test_a_run_that_stops_in_the_reference_pass_goes_on_from_there(train, monkeypatch, capsys, family):
    settings = SETTINGS | {"train__micro_batch_tokens": 64, "train__steps": 1}
    monkeypatch.setattr(references, "_PASSES", 1)
    expected = tiny.outcome(train("dpo", family, **settings))
    assert "scored 7/7 pairs" in capsys.readouterr().err
    computed, compute = [], Dpo.log_probabilities

    def counted(dpo, pairs):
        computed.append(len(pairs))
        if len(computed) == 3:
            raise KeyboardInterrupt
        return compute(dpo, pairs)

    monkeypatch.setattr(Dpo, "log_probabilities", counted)
    with pytest.raises(KeyboardInterrupt):
        train("dpo", output__dir="run", **settings)
    run = train("dpo", family, resume=True, output__dir="run", **settings)
    tiny.assert_close(tiny.outcome(run), expected)
    assert sum(computed[3:]) == (7 if family == "llama" else 7 - sum(computed[:2]))


def test_the_starting_model_includes_an_adapter_that_the_run_goes_on_from(train):
    first = train("dpo", **SETTINGS)
    lines = [tiny.read_lines(run / "metrics.jsonl") for run in (first, train("dpo", model__name=first, **SETTINGS))]
    assert lines[0][-1]["reward_margin"] > 0.1 and lines[1][0]["reward_margin"] == pytest.approx(0, abs=1e-5)


def test_the_starting_model_ties_with_itself_in_16_bits_too(train, data):
    noisy = {"model__dtype": "bfloat16", "data__eval": data, "train__eval_at_start": True, "lora__dropout": 0.5}
    run = train("dpo", model__name=train("dpo", **SETTINGS), **SETTINGS | noisy)
    start, first, *_, last = tiny.read_lines(run / "metrics.jsonl")
    assert first["reward_margin"] != 0 == first["reward_accuracy"] == start["eval_reward_accuracy"]
    assert last["eval_reward_accuracy"] > 0.5


def test_a_pair_is_never_split(train):
    with pytest.raises(moezoo.MoezooError, match=r"micro_batch_tokens is 20, .* data\.max_length=10"):
        train("dpo", train__micro_batch_tokens=20)


@pytest.mark.full
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_has_trls_losses(train, checkpoint, data, family):
    _, expected = trl_steps(checkpoint(family), tiny.read_lines(data), 0.0)
    lines = tiny.read_lines(train("full", family, **SETTINGS) / "metrics.jsonl")
    tiny.assert_close([{key: line[key] for key in expected[0]} for line in lines], expected)
