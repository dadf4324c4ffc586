"""Expert-specialised fine-tuning (Wang et al. 2024): only the experts that the data uses most train.  E experts."""

import gc
import math

from torch import Tensor

from moezoo.data.batching import first_tokens
from moezoo.distributed.sync import on_rank_zero
from moezoo.errors import UsageError
from moezoo.inference.evaluate import measure_routing
from moezoo.methods.method import Method, Probe
from moezoo.nn.decoder import Decoder
from moezoo.nn.lora import tune_experts
from moezoo.recipe import Recipe

PROBE_TOKENS = 131_072


class Esft(Method):
    NAME, TITLE, RECIPE_HAS = "ESFT", "An ESFT fine-tune", "has a [esft] table"

    @property
    def _gate_mass(self) -> float:
        assert self.recipe.esft is not None
        return self.recipe.esft.gate_mass

    def apply(self, model: Decoder) -> Recipe:
        if not model.moes:
            name = self.recipe.model.name
            raise UsageError(f"[esft] trains routed experts, and {name} is dense. Use the recipe lora or full.")
        # The planner sees an upper bound: the top experts cannot need more than their share to reach the mass.
        most = max(1, math.ceil(round(self._gate_mass * model.spec.moes[0].router.experts, 9)))
        tune_experts(model.requires_grad_(False), dict.fromkeys(model.moes, range(most)))
        return self.recipe

    def before_loading(self, model: Decoder, probe: Probe) -> None:
        """Measures routing on a separate load of the base, as FSDP cannot take new parameters once it has run."""
        examples = first_tokens(probe.examples.documents, self.recipe.train.seed, PROBE_TOKENS)
        share = self.recipe.train.share_prefixes
        usage = measure_routing(probe.load_base(), examples, probe.world, probe.micro_batch_tokens, share=share)
        gc.collect()
        chosen = {layer: self._top_experts(mass_E) for layer, mass_E in zip(usage.layers, usage.mass_LE, strict=True)}
        tune_experts(model, on_rank_zero(lambda: chosen))

    def _top_experts(self, mass_E: Tensor) -> list[int]:
        """Returns the fewest experts whose routing weights add up to the recipe's gate mass."""
        sorted_E, order_E = mass_E.sort(descending=True, stable=True)
        short = int((sorted_E.cumsum(dim=0) < self._gate_mass - 1e-12).sum())
        return sorted(order_E[: short + 1].tolist())
