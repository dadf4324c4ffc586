"""A method is one class and one line in the table."""

from typing import ClassVar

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
