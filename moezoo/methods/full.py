"""Full fine-tuning: every parameter trains."""

from moezoo.methods.method import Method
from moezoo.nn.decoder import Decoder
from moezoo.recipe import Recipe


class Full(Method):
    NAME, TITLE, RECIPE_HAS = "full", "A full fine-tune", "is a full fine-tune, with no [lora] or [esft]"
    FREEZES_BASE = False

    def apply(self, model: Decoder) -> Recipe:
        model.requires_grad_(True)
        return self.recipe
