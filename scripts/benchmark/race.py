"""Sets sides against each other, in turns, so that a drift in the machine's speed falls on all of them."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from benchmark import worker
from benchmark.cases import CASES, GRANITE, Case
from benchmark.worker import Run, apart

# Its batched_mm copies an expert's weights for every row, which no training batch can afford.
EXPERTS_IMPLEMENTATIONS = ("grouped_mm", "eager")
# Relative. Any random model has nearly the same loss, so there the check is tight. A trained one amplifies rounding.
LOSS_TOLERANCE = {"random": 5e-4, "real": 3e-2}

Entrant = tuple[str, Case, dict[str, Any]]  # a side, its case and its inputs


@dataclass(frozen=True)
class Track:
    device: str
    dtype: str
    rounds: int
    steps: int  # timed in each round
    data: Path | None = None
    peers: Sequence[str] = ()  # the variants to try, instead of a search
    unsloth: Path | None = None  # a folder with Unsloth, and the older libraries that it needs

    def against_peer(self, case: Case, *, with_twin: bool = True) -> dict[str, Any]:
        """Times moezoo, the peer's fastest variant, and for an MoE under LoRA its dense twin."""
        while True:
            try:
                with TemporaryDirectory() as scratch:
                    return self._against_peer(case, Path(scratch), with_twin)
            except MemoryError:
                case = case.halved()

    def against_twin(self, case: Case) -> dict[str, Any]:
        """Times moezoo alone, on an MoE and on its dense twin."""
        with TemporaryDirectory() as scratch:
            inputs = self._inputs(case, Path(scratch, "case"))
            twin = self._twin(case, Path(scratch), inputs)
            return self._in_turns({"moezoo": ("moezoo", case, inputs), "twin": twin})

    def _twin(self, case: Case, scratch: Path, inputs: dict[str, Any]) -> Entrant:
        return "moezoo", case.dense_twin(), self._inputs(case.dense_twin(), scratch / "twin", inputs)

    def _against_peer(self, case: Case, scratch: Path, with_twin: bool) -> dict[str, Any]:
        inputs = self._inputs(case, scratch / "case")
        trials = self._try_peers(case, inputs)  # first, as it is the peer that may not fit
        ours, unsloth = self._run(("moezoo", case, inputs), profile=True), {}
        if self.unsloth and case.races_unsloth:
            unsloth = replace(self, peers=("unsloth", "unsloth+compile"))._try_peers(case, inputs)
        for run in (trial for trial in (trials | unsloth).values() if isinstance(trial, Run)):
            gap = abs(run.first_loss / ours.first_loss - 1)
            if run.trained != ours.trained or not gap <= LOSS_TOLERANCE["random" if case.layers else "real"]:
                raise RuntimeError(f"{case.title}: the sides differ in their weights or their loss.\n{ours}\n{run}")
        fastest = _fastest(trials)
        entrants = {"moezoo": ("moezoo", case, inputs), "peer": (fastest, case, inputs)}
        done = {"moezoo": [ours], "peer": [trials[fastest]]}
        if unsloth:
            entrants["unsloth"], done["unsloth"] = (_fastest(unsloth), case, inputs), [unsloth[_fastest(unsloth)]]
        trials |= unsloth
        for name in case.others:
            is_as_long = (other := case.other(name)).micro_batches == case.micro_batches
            entrants[name] = "moezoo", other, inputs if is_as_long else self._inputs(other, scratch / name)
        if with_twin and case.has_twin and case.lora and case.experts_key:
            entrants["twin"] = self._twin(case, scratch, inputs)
        return {
            "case": asdict(case),
            "data": self.data.name if self.data and not case.layers else "random tokens",
            "skew": inputs["skew"],
            "rows_an_expert": case.experts_key and case.rows_an_expert,
            "peer_variant": fastest,
            "peer_trials": {name: median(t.seconds) if isinstance(t, Run) else t for name, t in trials.items()},
            **self._in_turns(entrants, done),
        }

    def _try_peers(self, case: Case, inputs: dict[str, Any]) -> dict[str, Any]:
        """Maps each variant to its run, or to why it has none. The fastest so far is also tried with each extra."""
        trials: dict[str, Any] = {}

        def attempt(variant: str, patience: float | None = None) -> None:
            try:
                trials[variant] = self._run((variant, case, inputs), patience=patience)
            except MemoryError:
                if not trials:
                    raise  # a slower variant that fits must not stand in for the usual best
                trials[variant] = "out of memory"
            except TimeoutError:
                trials[variant] = f"stopped at {patience:.0f} s"
            except RuntimeError as error:  # the peer does not support every combination
                trials[variant] = "fails"
                print(f"{variant}: {error}", file=sys.stderr)

        def patience() -> float | None:
            return 2 * max(trials[best].seconds) + 5 if (best := _fastest(trials)) else None

        for variant in self.peers:
            attempt(variant)
        if not self.peers:
            usual, *others = ("" if rows == "packed" else f"+{rows}" for rows in case.peer_rows)
            for experts in EXPERTS_IMPLEMENTATIONS if case.experts_key else ["eager"]:
                attempt(experts + usual, patience())
            experts = _fastest(trials).removesuffix(usual) or experts
            for rows in others:
                attempt(experts + rows, patience())
            for extra in ["flex"] * (self.device == "cuda") + ["compile"]:
                attempt(f"{_fastest(trials) or experts + usual}+{extra}")
        if not _fastest(trials):
            raise RuntimeError(f"no variant of the peer runs: {trials}")
        return trials

    def scaling(self) -> dict[str, Any]:
        """Times moezoo alone on two layers of Granite's width: with 10 times the tokens, and 16 times the experts."""
        base = Case("", GRANITE, layers=2, tokens=1024)
        routed = {"num_experts_per_tok": 2, "intermediate_size": 4 * base.config["intermediate_size"]}
        cases = {
            "tokens x1": base,
            "tokens x10": replace(base, micro_batches=10),
            "8 experts": replace(base, changes=routed | {"num_local_experts": 8}),
            "128 experts": replace(base, changes=routed | {"num_local_experts": 128}, tokens=16 * base.tokens),
        }
        with TemporaryDirectory() as scratch:
            return self._in_turns({n: ("moezoo", c, self._inputs(c, Path(scratch, n))) for n, c in cases.items()})

    def quantized(self) -> dict[str, Any]:
        """Times moezoo alone on Granite, with 4-bit weights and without."""
        with TemporaryDirectory() as scratch:
            inputs = self._inputs(case := CASES["granite"], Path(scratch, "case"))
            return self._in_turns({kind: ("moezoo", replace(case, quantize=kind), inputs) for kind in ("none", "nf4")})

    def _in_turns(self, entrants: dict[str, Entrant], done: dict[str, list[Run]] | None = None) -> dict[str, Any]:
        runs: dict[str, list[Run]] = {name: [] for name in entrants} | (done or {})
        for number in range(self.rounds):
            for name, entrant in entrants.items():
                if len(runs[name]) == number:
                    runs[name].append(self._run(entrant))
        return {name: _summary(entrants[name][1], runs[name]) for name in entrants}

    def _inputs(self, case: Case, folder: Path, tokens_of: dict[str, Any] | None = None) -> dict[str, Any]:
        inputs = apart(worker.write_inputs, case, folder, case.warm_up_steps + self.steps, self.data, self.device)
        return inputs | ({"folder": tokens_of["folder"]} if tokens_of else {})

    def _run(self, entrant: Entrant, profile: bool = False, patience: float | None = None) -> Run:
        with patch.object(sys, "path", [str(self.unsloth)] * entrant[0].startswith("unsloth") + sys.path):
            run = apart(worker.run, *entrant, self.device, self.dtype, self.steps, profile, patience)
        seconds = " ".join(f"{each:.2f}" for each in run.seconds)
        print(f"{entrant[1].title} | {entrant[0]}: {seconds} s, {run.peak / 2**30:.2f} GiB", file=sys.stderr)
        return run


def _fastest(trials: dict[str, Any]) -> str:
    finished = {variant: median(trial.seconds) for variant, trial in trials.items() if isinstance(trial, Run)}
    return min(finished, key=finished.__getitem__, default="")


def _summary(case: Case, runs: list[Run]) -> dict[str, Any]:
    speeds = [case.tokens * case.micro_batches / seconds for run in runs for seconds in run.seconds]
    return {
        "tokens_per_second": median(speeds),
        "slowest": min(speeds),
        "fastest": max(speeds),
        "peak_gib": max(run.peak for run in runs) / 2**30,
        "warm_up": runs[-1].warm_up,  # after the first round, the compile cache is filled
        "settings": runs[-1].settings,
        "first_loss": runs[0].first_loss,
        "computed": runs[0].computed,
        "profile": runs[0].profile,
    }
