"""A new objective is one class and one line in a table."""

import pytest

import moezoo
from moezoo.plan.costs import Needs
from moezoo.train import objectives
from moezoo.train.objectives.supervised import Supervised
from moezoo.train.settings import from_config_alone
from tests import tiny


class Doubled(Supervised):
    METRICS = ("loss", "documents")

    def loss(self, step, batch, hidden_TD):
        (loss,) = super().loss(step, batch, hidden_TD)
        return [2 * loss, loss.new_tensor(len(batch.lengths))]


def test_an_objectives_loss_is_trained_on_and_its_metrics_are_summed_over_micro_batches(train, monkeypatch):
    settings = {"train__steps": 1, "train__batch_examples": 7, "train__micro_batch_tokens": 40}
    (usual,) = tiny.read_lines(train("lora", **settings) / "metrics.jsonl")
    monkeypatch.setattr(objectives, "OBJECTIVES", {"lora": Doubled} | objectives.OBJECTIVES)
    (doubled,) = tiny.read_lines(train("lora", **settings) / "metrics.jsonl")
    assert [doubled["loss"], doubled["grad_norm"]] == pytest.approx([2 * usual["loss"], 2 * usual["grad_norm"]])
    assert doubled["documents"] == 7


class Shrinking(Supervised):
    @staticmethod
    def needs(recipe):
        return Needs(all_states=True)

    def loss(self, step, batch, hidden_TD):
        return [hidden_TD[: batch.computed_tokens, 0].square().sum() / step.tokens]


def test_an_objective_gets_the_hidden_states_and_never_runs_the_model(train, monkeypatch):
    monkeypatch.setitem(objectives.OBJECTIVES, "train", Shrinking)
    run = train(train__steps=6, train__batch_examples=7, train__share_prefixes=False, optimizer__lr=0.01)
    losses = [line["loss"] for line in tiny.read_lines(run / "metrics.jsonl")]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("need", [{"documents": 2}, {"answer_tokens": 8192}, {"copies_weights": True}])
def test_the_plan_makes_room_for_what_an_objective_needs(checkpoint, monkeypatch, need):
    def peak():
        overrides = {"model.name": checkpoint(), "data.max_length": 8192, "train.batch_examples": 1}
        return from_config_alone(moezoo.Recipe.load("full", overrides=overrides), "h100-80g", 1, 1, None).fastest().peak

    usual = peak()
    monkeypatch.setattr(Supervised, "needs", lambda recipe: Needs(**need))
    assert peak().total > usual.total
    assert peak().weights == usual.weights * (2 if "copies_weights" in need else 1)
