"""A method is one class and one line in the table."""

from typing import ClassVar

import pytest
import torch

import moezoo
from moezoo import methods
from moezoo.methods.method import Method
from moezoo.nn.lora import train_whole
from moezoo.nn.roles import Role
from tests import tiny


class NormsOnly(Method):
    NAME, TITLE, RECIPE_HAS = "norms", "A norms-only fine-tune", "trains only norms"
    probed: ClassVar = []

    def apply(self, model):
        model.requires_grad_(False)
        self.restore(model, None)
        return self.recipe

    def restore(self, model, checkpoint):
        train_whole(model, [name for name, slot in model.slots().items() if slot.role is Role.NORM])

    def before_loading(self, model, probe):
        self.probed.append(probe.load_base()(tiny.token_ids()).logits)


def test_a_new_method_trains_exports_and_is_named_with_no_other_change(
    train, checkpoint, command, monkeypatch, tmp_path
):
    monkeypatch.setitem(methods.METHODS, "esft", NormsOnly)  # in place of a recipe table of its own
    run = train("esft", optimizer__lr=1e-2, train__steps=2)
    base, final = tiny.tensors_in(checkpoint()), tiny.tensors_in(run / "final")
    assert {key for key in base if not base[key].equal(final[key])} == {key for key in base if "norm" in key}
    assert "# A norms-only fine-tune of" in (run / "final/README.md").read_text()
    tiny.assert_close(NormsOnly.probed, [moezoo.from_pretrained(checkpoint())(tiny.token_ids()).logits])
    command("export", run / "checkpoints/step-2", "--output", tmp_path / "exported")
    tiny.assert_close(tiny.tensors_in(tmp_path / "exported"), final, 0)


class NormsApart(NormsOnly):
    """Writes the norms to a file of their own, beside the model."""

    def before_loading(self, model, probe):
        pass

    def result_bytes(self, trained_values, base_values, stored_bytes):
        return 2**60 if self.recipe.train.seed == 13 else 4 * trained_values

    def result_files(self, result):
        return ["norms.pt"]

    def write(self, trained, options):
        super().write(trained, options)
        torch.save({name: trained.read(name) for name in trained.model.trained_whole}, options.output / "norms.pt")


def test_a_run_asks_the_method_for_the_size_and_the_files_of_its_result(train, monkeypatch, capsys):
    monkeypatch.setitem(methods.METHODS, "esft", NormsApart)
    with pytest.raises(moezoo.MoezooError, match="The result"):
        train("esft", train__steps=1, train__seed=13, train__check_memory=False)
    file = train("esft", train__steps=1, output__dir="run") / "final/norms.pt"
    expected = torch.load(file)
    file.unlink()
    train("esft", resume=True, train__steps=1, output__dir="run")
    assert "norms.pt is missing" in capsys.readouterr().err
    tiny.assert_close(torch.load(file), expected, 0)
