"""A run's metrics: their file, the best step, the device's use, the routing's balance, and the trackers.

L MoE layers, E experts, N documents.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from moezoo.console import Harmless, warn
from moezoo.data.batching import Step
from moezoo.distributed.sync import is_first
from moezoo.errors import ResourceError
from moezoo.nn.batch import Batch
from moezoo.nn.decoder import Decoder
from moezoo.plan.layers import mixing_flops, weight_flops
from moezoo.plan.machine import figures_of
from moezoo.recipe import Recipe
from moezoo.run.job import Job

METRICS_FILE, SAMPLES_FILE = "metrics.jsonl", "samples.jsonl"
_COLLAPSED_STEPS = 3  # in a row, before a warning. One step's data may be odd
_OF_ANSWERS = {"tokens_per_answer": "length {:.0f}", "cut_share": "cut {:.0%}"}
_OF_ANSWERS |= {"tool_calls": "calls {:.2g}", "tool_failures": "failed {:.0%}"}

Log = Callable[[dict[str, Any]], None]


def read_metrics(run: Path, name: str = METRICS_FILE) -> list[dict[str, Any]]:
    """Returns the lines of a file in which each has a step."""
    lines = []
    for text in (run / name).read_bytes().splitlines() if (run / name).exists() else ():
        with suppress(ValueError):  # a kill or a full disk can tear a line
            if isinstance(line := json.loads(text), dict) and isinstance(line.get("step"), int):
                lines.append(line)
    return lines


def describe_step(metrics: dict[str, Any], total: int, others: Iterable[str]) -> tuple[str, str]:
    """Returns a step's status for the progress bar, and the details for which only a log has room."""
    figure = ("reward {reward:.4f}" if "reward" in metrics else "loss {loss:.4f}").format(**metrics)
    figure += _listed(metrics, [key for key in metrics if key.startswith("reward/")])
    figure += "".join(f"  {text.format(metrics[key])}" for key, text in _OF_ANSWERS.items() if key in metrics)
    status = f"step {metrics['step']}/{total}  {figure}  {metrics['tokens_per_second']:,.0f} tokens/s"
    return status, "lr {lr:.3g}  grad norm {grad_norm:.3g}".format(**metrics) + _listed(metrics, others)


def describe_evaluation(line: dict[str, Any], total: int) -> str:
    by_file = "".join(f"  {name} {each:.4f}" for name, each in line.get("eval_losses", {}).items())
    others = _listed(line, [key for key in line if key not in ("step", "eval_loss", "eval_losses")])
    return f"step {line['step']}/{total}  eval loss {line['eval_loss']:.4f}{others}{by_file}"


def _listed(line: dict[str, Any], keys: Iterable[str]) -> str:
    names = {key: key.partition("reward/")[2] or key.removeprefix("eval_").replace("_", " ") for key in keys}
    return "".join(f"  {name} {line[key]:.3g}" for key, name in names.items())


class History(dict[int, float]):
    """Maps each evaluated step of a run to its loss, in order."""

    _lost: set[int] | None = None  # None unless the result is to be the best step

    @property
    def best(self) -> int | None:
        return min(self, key=self.__getitem__, default=None)

    @property
    def choice(self) -> int | None:
        """Returns the step with the lowest loss whose weights can still be had, or None without output.best."""
        if self._lost is None:
            return None
        return min((step for step in self if step not in self._lost), key=self.__getitem__, default=None)

    def choose_among(self, saved: list[int]) -> None:
        """Limits `choice` to these saved steps and the steps to come."""
        self._lost = self.keys() - saved
        if self.best in self._lost:
            warn(f"The checkpoint of step {self.best:,}, the best so far, is gone. The best of the rest will be taken.")

    def has_stalled(self, patience: int) -> bool:
        return 0 < patience <= sum(step > (self.best or 0) for step in self)


class Utilization:
    """Measures a step's speed, its peak memory and its share of the peak FLOP/s."""

    peak_flops: float | None = None  # of all the ranks, if their card is known

    def __init__(self, model: Decoder, device: torch.device, dtype: str, ranks: int) -> None:
        self._device, self._harmless = device, Harmless("measure the speed and the memory")
        if device.type == "cuda" and dtype == "bfloat16" and (peak := peak_flops(torch.cuda.get_device_name(device))):
            self.peak_flops = peak * ranks
        self._sublayers, self._frozen = list(model.sublayers.values()), set(model.frozen_sublayers)  # with no backward
        flops = [weight_flops(each) / (2 if each in self._frozen else 1) for each in self._sublayers]
        self._flops_a_token, self._flops_in_last = sum(flops), flops[-1]
        self._flops_a_label = model.head_VD.numel() * (6 if model.head_VD.requires_grad else 4)

    def read(self, step: Step, seconds: float, saved_flops: float = 0) -> dict[str, float]:
        readings = {"tokens_per_second": step.tokens / max(seconds, 1e-9)}
        with self._harmless:
            readings["peak_gib"] = _peak_memory(self._device) / 2**30
            if self.peak_flops:
                readings["mfu"] = (self.flops(step) - saved_flops) / seconds / self.peak_flops
        return readings

    def flops(self, step: Step) -> float:
        """Counts a step's FLOPs, forward and backward. Recomputation and padding do not count."""
        return self._flops(step.examples.documents.lengths_N, step.examples.label_tokens)

    def saved_flops(self, batches: Sequence[Batch]) -> float:
        """Counts the FLOPs that are left out: those of shared prefixes, and of the last block's unread rows."""
        unread = sum(batch.computed_tokens - len(batch.read_N) for batch in batches if batch.read_N is not None)
        saved = unread * self._flops_in_last
        with self._harmless:
            if sharings := [batch.sharing for batch in batches if batch.sharing is not None]:
                labels = sum(len(each.labels_M) - len(each.weights_N) for each in sharings)
                saved += self._flops(np.concatenate([each.shared for each in sharings]), labels)
        return saved

    def _flops(self, lengths_N: NDArray[np.int64], labels: int) -> float:
        mixing = sum(mixing_flops(each, lengths_N) // (3 if each in self._frozen else 1) for each in self._sublayers)
        return float(int(lengths_N.sum()) * self._flops_a_token + labels * self._flops_a_label + mixing)


def peak_flops(device_name: str) -> float | None:
    """Returns a known card's FLOP/s in bfloat16."""
    figures = figures_of(device_name)
    return figures["tflops"] * 1e12 if figures and "dtype" not in figures else None


def _peak_memory(device: torch.device) -> int:
    """Returns the most bytes in use since the process began."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset
    if psutil.LINUX:  # where getrusage starts from the peak of the process that launched this one
        _, found, rest = Path("/proc/self/status").read_bytes().partition(b"VmHWM:")
        if found:  # a sandbox's /proc may lack it
            return 1024 * int(rest.split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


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
        places = [place for place, streak in enumerate(self._streaks) if streak >= _COLLAPSED_STEPS]
        self._has_warned = bool(places)
        return places


def check_installed(recipe: Recipe) -> None:
    for name in recipe.output.trackers:
        if find_spec(name) is None:
            raise ResourceError(f"output.trackers has {name}, which is not installed: pip install 'moezoo[{name}]'")


@contextmanager
def tracking(job: Job, folder: Path, start: int) -> Iterator[Log]:
    """Yields a function that logs to the trackers. A resumed run continues the same charts after step `start`."""
    with ExitStack() as stack:
        names = job.recipe.output.trackers if is_first() else ()
        logs: list[tuple[Harmless, Log]] = []
        for name in dict.fromkeys(names):
            with (harmless := Harmless(f"log to {name}")):
                logs.append((harmless, (tracker := _OPEN[name](job, folder, start)).__enter__()))
                stack.push(partial(_close, tracker, harmless))

        def log(line: Mapping[str, Any]) -> None:
            for harmless, send in logs:
                with harmless:
                    send(_flat(line, job))

        yield log


def _close(tracker: AbstractContextManager[Log], harmless: Harmless, *ending: Any) -> None:
    with harmless:
        tracker.__exit__(*ending)


def _flat(line: Mapping[str, Any], job: Job) -> dict[str, Any]:
    by_layer = zip(job.model.moes, line.get("balance", ()), strict=False)
    flat = {key: line[key] for key in line if key not in ("balance", "eval_losses")}
    flat |= {f"eval_losses/{name}": loss for name, loss in line.get("eval_losses", {}).items()}
    return flat | {f"balance/{n}": value for n, value in by_layer}


@contextmanager
def _tensorboard(job: Job, folder: Path, start: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(line: Mapping[str, Any]) -> None:
        for key in line.keys() - {"step"}:
            writer.add_scalar(key, line[key], line["step"])

    with SummaryWriter(str(folder / "tensorboard"), purge_step=start + 1) as writer:
        yield log


@contextmanager
def _wandb(job: Job, folder: Path, start: int) -> Iterator[Log]:
    import wandb

    identity = hashlib.sha256(job.started.isoformat().encode()).hexdigest()[:16]
    try:
        run = wandb.init(id=identity, resume="allow", name=folder.name, dir=folder, config=job.recipe.model_dump())
    except wandb.Error as error:
        raise ResourceError(f"log in, or set WANDB_MODE=offline. {error}") from error
    with run:
        run.define_metric("*", step_metric="step")  # its own counter cannot go back to a checkpoint
        yield lambda line: run.log(dict(line))


_OPEN = {"tensorboard": _tensorboard, "wandb": _wandb}
