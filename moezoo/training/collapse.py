"""Watches the balance of each layer's routing against the run's own start.  L MoE layers, E experts."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from moezoo.console import Harmless, warn
from moezoo.job.job import Job

STEPS = 3  # in a row. One step's data may be odd


def balance(load_LE: Tensor) -> Tensor:
    """Returns the share of each layer's experts in use: the exponential of the load's entropy, over their number."""
    shares_LE = load_LE / load_LE.sum(dim=-1, keepdim=True)
    return (-shares_LE.xlogy(shares_LE).sum(dim=-1)).exp() / load_LE.shape[-1]


class CollapseWatch:
    """Warns when a layer's routing is over halfway from its start to giving every token the same experts."""

    def __init__(self, job: Job, earlier: Iterable[Mapping[str, Any]]) -> None:
        self._job, self._has_warned = job, False
        self._start: list[float] = []
        self._streaks = [0] * len(job.model.spec.moes)
        self._harmless = Harmless("watch the routing's balance")
        with self._harmless:
            for line in earlier:
                self._collapsed(line)

    def note(self, line: Mapping[str, Any]) -> None:
        with self._harmless:
            if places := self._collapsed(line):
                self._warn(line, places)

    def _warn(self, line: Mapping[str, Any], places: list[int]) -> None:
        job, worst = self._job, min(places, key=line["balance"].__getitem__)
        experts, layer = job.model.spec.moes[0].router.experts, list(job.model.moes)[worst]
        more = f"raise train.balance_weight to {max(0.01, 4 * job.balance_weight):g}"
        frozen = ", or leave the routers frozen" if job.method.has_optional_parts else ""
        warn(
            f"Routing is collapsing in {len(places)} of {len(self._streaks)} layers. By step {line['step']:,}, layer "
            f"{layer} has gone from using {experts * self._start[worst]:.1f} of its {experts} experts to "
            f"{experts * line['balance'][worst]:.1f}. Try a lower optimizer.lr, or {more}{frozen}."
        )

    def _collapsed(self, line: Mapping[str, Any]) -> list[int]:
        """Returns the layers that have collapsed, the first time that any has, and nothing after that."""
        if self._has_warned or "balance" not in line:
            return []
        router, self._start = self._job.model.spec.moes[0].router, self._start or line["balance"]
        floor = router.top_k / router.experts
        for place, (start, now) in enumerate(zip(self._start, line["balance"], strict=True)):
            self._streaks[place] = self._streaks[place] + 1 if now < (start + floor) / 2 - 1e-3 else 0
        places = [place for place, streak in enumerate(self._streaks) if streak >= STEPS]
        self._has_warned = bool(places)
        return places
