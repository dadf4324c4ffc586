"""Distillation = the divergence of two `transformers` models' whole logits, wherever the teacher's weights wait."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from trl.experimental.gkd import GKDTrainer

import moezoo
from moezoo.errors import ModelError, UsageError
from moezoo.train.objectives.distill import Distill, is_on_policy
from moezoo.train.settings import from_config_alone
from tests import quantized, tiny
from tests.runs import rewind

MODELS = Path(__file__).parents[2] / "models"
STEPS = {"train__steps": 4, "train__batch_examples": 4, "optimizer__lr": 0.003, "output__save_every": 2}


@pytest.fixture
def teacher(checkpoint):
    return checkpoint("granitemoe", hidden_size=32)


@pytest.fixture
def distil(train, teacher):
    return lambda recipe="lora", **settings: train(recipe, **{"distill__teacher": teacher} | settings)


def plain_step(student, teacher, records, beta=0.0, temperature=1.0):
    """Returns the figures of a full fine-tune's first step."""
    student, teacher, logits = tiny.peer(student), tiny.peer(teacher), ([], [])
    vocab = min(each.get_output_embeddings().out_features for each in (student, teacher))
    for record in records:
        ids, is_label = torch.tensor([record["input_ids"]]), torch.tensor(record["labels"][1:]) != -100
        for model, found in zip((student, teacher.requires_grad_(False)), logits, strict=True):
            found.append(model(ids).logits[0, :-1, :vocab][is_label])
    ours, theirs = map(torch.cat, logits)
    loss = GKDTrainer.generalized_jsd_loss(ours, theirs, beta=beta, temperature=temperature)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in student.parameters() if each.grad is not None])
    agreement = (ours.argmax(dim=1) == theirs.argmax(dim=1)).float().mean()
    return {"loss": loss.item(), "teacher_agreement": agreement.item(), "grad_norm": norm.item()}


def assert_plain_step(distil, student, teacher, beta=0.0, temperature=1.0):
    data = tiny.write_lines(Path("related.jsonl"), records := list(tiny.related_records(9)))
    settings = {"model__name": student, "distill__teacher": teacher, "data__train": data, "data__eval": data}
    settings |= {"distill__beta": beta, "distill__temperature": temperature, "train__balance_weight": 0}
    settings |= {"train__eval_at_start": True, "train__micro_batch_tokens": 64, "train__share_prefixes": True}
    start, first, _ = tiny.read_lines(distil("full", **settings) / "metrics.jsonl")
    expected = plain_step(student, teacher, records, beta, temperature)
    assert {key: first[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert [start["eval_loss"], start["eval_teacher_agreement"]] == pytest.approx(list(expected.values())[:2], rel=1e-4)
    return first


@pytest.mark.parametrize(
    ("student", "teacher", "beta", "temperature"),
    [
        (("qwen2_moe", {}), ("granitemoe", {"hidden_size": 32}), 0, 1),
        (("granitemoe", {"vocab_size": 280}), ("gemma4_text", {}), 0.3, 2),
        (("gemma4_text", {}), ("qwen2_moe", {"vocab_size": 288}), 1, 0.7),
    ],
)
def test_a_step_equals_a_plain_one(distil, checkpoint, student, teacher, beta, temperature):
    models = (checkpoint(family, **options) for family, options in (student, teacher))
    first = assert_plain_step(distil, *models, beta, temperature)
    assert first["computed_tokens"] < first["tokens"]


@pytest.mark.full
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_any_family_teaches(distil, checkpoint, family):
    assert_plain_step(distil, checkpoint("mixtral", hidden_size=32), checkpoint(family), 0.5)


def test_a_run_teaches_as_its_adapter_does_and_a_model_agrees_with_itself(distil, train):
    taught = train("lora", optimizer__lr=0.01)
    (line,) = tiny.read_lines(distil(model__name=taught, distill__teacher=taught) / "metrics.jsonl")
    assert line["loss"] == pytest.approx(0, abs=1e-6) and line["teacher_agreement"] == pytest.approx(1)
    (line,) = tiny.read_lines(distil(distill__teacher=taught) / "metrics.jsonl")
    assert line["loss"] > 0.01 and line["teacher_agreement"] < 1


def test_a_quantized_teacher_streams_packed_and_teaches_as_if_widened(distil, checkpoint, tmp_path, capsys):
    teachers = quantized.write(checkpoint(hidden_size=64, intermediate_size=32), tmp_path)
    tiny.assert_close(*(tiny.outcome(distil(distill__teacher=each, model__stream=True)) for each in teachers))
    assert capsys.readouterr().err.count("kept packed") == 1


def test_a_mixed_run_resumes_exactly_and_streams_to_the_same_result(distil, data, capsys):
    settings = STEPS | {"distill__on_policy": 0.5, "distill__max_new_tokens": 3, "data__eval": data}
    run = distil(**settings)
    assert sum("completion_tokens" in line for line in tiny.read_lines(run / "metrics.jsonl")) == 2
    assert len(tiny.read_lines(run / "samples.jsonl")) == 4 and "Samples" in (run / "report.html").read_text()
    resumed = distil(**settings, resume=True, output__dir=rewind(run, 2, Path("copy")))
    tiny.assert_close(tiny.outcome(resumed), tiny.outcome(run), 0)
    capsys.readouterr()
    tiny.assert_close(tiny.outcome(distil(**settings, model__stream=True, train__tile_tokens=24)), tiny.outcome(run))
    assert capsys.readouterr().err.count("2 streamed from the files") == 2


def test_on_policy_steps_train_on_the_students_own_last_answers(distil, checkpoint, teacher, monkeypatch):
    records = [{"input_ids": [9, 8, 7, 6, 5, n, 3], "labels": [-100, 8, 7, -100, -100, n, 3]} for n in (4, 5)]
    steps, micro_batches = [], Distill.micro_batches
    monkeypatch.setattr(Distill, "micro_batches", lambda own, step: micro_batches(own, steps.append(step) or step))
    settings = {"distill__on_policy": 0.999, "distill__max_new_tokens": 4, "train__balance_weight": 0}
    run = distil("full", data__train=tiny.write_lines(Path("turns.jsonl"), records), **settings)
    written = list(steps[0].examples.records())
    assert all(each["input_ids"][:5] == [9, 8, 7, 6, 5] and each["labels"][:5] == [-100] * 5 for each in written)
    assert written[0] != written[1] and all(each["labels"][5:] == each["input_ids"][5:] for each in written)
    (line,), expected = tiny.read_lines(run / "metrics.jsonl"), plain_step(checkpoint(), teacher, written)
    assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 1])
def test_the_share_of_on_policy_steps_is_exact(share):
    assert {sum(is_on_policy(share, seed, number) for number in range(1, 41)) for seed in range(5)} == {40 * share}


def test_a_missing_teacher_or_another_vocabulary_is_refused_with_no_weights_read(distil, teacher, checkpoint):
    with pytest.raises(UsageError, match=r"--set distill\.teacher=MODEL"):
        distil("distill", distill__teacher=None)
    other = shutil.copytree(teacher, Path("other"), ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(ModelError, match=r"differ in 1 token\. Id 263 is '<new>' to the student, and no token to"):
        distil(distill__teacher=other, model__add_tokens=["<new>"])
    tiny.edit_json(other / "config.json", vocab_size=256)
    with pytest.raises(ModelError, match="has 263 ids, the student 272 rows and the teacher 256"):
        distil(distill__teacher=other)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ModelError, match=r"differ in 2 tokens\. Id \d+ is 'a' to the student, and 'b' to the teacher"):
        distil(distill__teacher=other)


def test_examples_past_the_teachers_context_get_a_warning(distil, own_checkpoint, capsys):
    tiny.edit_json((teacher := own_checkpoint()) / "config.json", max_position_embeddings=16)
    distil(distill__teacher=teacher)
    assert "30 tokens, which is past the teacher's context of 16" in capsys.readouterr().err


def test_a_resumed_run_takes_a_moved_teacher_and_refuses_another(distil, teacher):
    own = shutil.copytree(teacher, Path("teacher"))
    run = distil(**STEPS, distill__teacher=own)
    moved, settings = own.rename("moved"), STEPS | {"resume": True, "output__dir": rewind(run, 2, Path("copy"))}
    with pytest.raises(UsageError, match=r"new place with --set distill\.teacher"):
        distil(**settings, distill__teacher=own)
    tiny.assert_close(tiny.outcome(distil(**settings, distill__teacher=moved)), tiny.outcome(run), 0)
    tiny.edit_tensors(moved / "model.safetensors", lambda tensors: tensors["model.norm.weight"].add_(1))
    for folder in (run, rewind(Path("copy"), 2)):  # finished or not
        with pytest.raises(ModelError, match=r"distill\.teacher \(.*moved\) is not the teacher that the run began"):
            distil(**settings | {"output__dir": folder}, distill__teacher=moved)


def test_the_plan_counts_the_teacher_and_streams_one_that_does_not_fit():
    def plan(teacher):
        names = {"model.name": "qwen3-30b-a3b"} | ({"distill.teacher": teacher} if teacher else {})
        for name in names.values():
            Path(name).mkdir(exist_ok=True)
            tiny.write_published_config(Path(name), MODELS / f"{name}.toml")
        return from_config_alone(moezoo.Recipe.load("lora", overrides=names), "b200-180g", 1, 1, None).fastest()

    alone, small, large = (plan(each) for each in (None, "qwen2-7b", "qwen3-coder-480b-a35b"))
    assert small.fits and not small.teacher.streamed and 14 < (small.peak.total - alone.peak.total) / 2**30 < 16
    assert large.fits and large.teacher.streamed and large.teacher.passes == 1 and not large.streamed
    assert large.problem.given(large.settings.by_key()).fastest().fits
    assert large.host_bytes > 700 * 2**30 and alone.time.total < small.time.total < large.time.total


def test_prompts_need_no_answers_if_the_student_writes_them_all(distil):
    data = tiny.write_lines(Path("prompts.jsonl"), [{"prompt": f"{n}+1"} for n in range(3)])
    settings = {"distill__on_policy": 1, "distill__max_new_tokens": 3, "train__eval_at_start": True, "optimizer__lr": 0}
    start, step, end = tiny.read_lines(distil(data__train=data, data__eval=data, **settings) / "metrics.jsonl")
    assert step["label_tokens"] == step["completion_tokens"] >= 3 and start["eval_loss"] == end["eval_loss"] > 0
