"""Sends a run's metrics to TensorBoard and to Weights & Biases."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from moezoo.console import Harmless
from moezoo.errors import ResourceError
from moezoo.job.job import Job
from moezoo.ranks import is_first
from moezoo.recipe import Recipe

Log = Callable[[Mapping[str, Any]], None]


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
