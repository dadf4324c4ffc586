"""A new objective is one class and one line in a table."""

import pytest

from moezoo.train import objectives
from moezoo.train.objectives.supervised import Supervised
from tests import tiny


class Doubled(Supervised):
    METRICS = ("loss", "documents")

    def forward(self, step, batch):
        (loss,), balance = super().forward(step, batch)
        return [2 * loss, loss.new_tensor(len(batch.lengths))], balance


def test_an_objectives_loss_is_trained_on_and_its_metrics_are_summed_over_micro_batches(train, monkeypatch):
    settings = {"train__steps": 1, "train__batch_examples": 7, "train__micro_batch_tokens": 40}
    (usual,) = tiny.read_lines(train("lora", **settings) / "metrics.jsonl")
    monkeypatch.setattr(objectives, "OBJECTIVES", {"lora": Doubled} | objectives.OBJECTIVES)
    (doubled,) = tiny.read_lines(train("lora", **settings) / "metrics.jsonl")
    assert [doubled["loss"], doubled["grad_norm"]] == pytest.approx([2 * usual["loss"], 2 * usual["grad_norm"]])
    assert doubled["documents"] == 7
