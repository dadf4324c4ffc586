"""Takes a dry run's steps, and gathers what they show."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo import utils

from moezoo.plan import memory
from no_gpu.cards import Card
from no_gpu.driver import Driver
from no_gpu.roofline import Cost, costs_of, totals
from no_gpu.run import Run


def gather(run: Run, sizes: Sequence[int], driver: Driver, card: Card) -> dict[str, Any]:
    """Counts the graphs after a step of each size. The other figures are of a second step of the first size."""
    graphs: dict[int, int] = {}
    regions: Counter[str] = Counter()
    measured: dict[str, Any] = {}
    for tokens in sizes:
        run.step(tokens)
        new = Counter(str(each.co_name) for each in utils.get_compilation_metrics() if _is_graph(each))
        utils.clear_compilation_metrics()
        regions += new
        graphs[tokens] = regions.total()
        print(f"{tokens:>7,} tokens: {regions.total()} graphs. New: {dict(new) or 'none'}", file=sys.stderr)
        measured = measured or _measure(run, tokens, driver, card)
    if not run.job.model.may_compile and run.job.plan.problem.cost.compiled:
        sys.exit("error: The compiler failed, so these would be the figures of an eager run.")
    return {"graphs": graphs, **measured, "graphs_by_region": dict(regions)}


def _is_graph(compilation: Any) -> bool:
    return bool(compilation.is_forward and compilation.graph_op_count)


def _measure(run: Run, tokens: int, driver: Driver, card: Card) -> dict[str, Any]:
    torch.cuda.reset_peak_memory_stats()
    run.links.collectives, run.links.sent_bytes, waits = 0, 0, []

    def step() -> None:  # the profiler's own waits do not count
        before = driver.waits
        run.step(tokens)
        waits.append(driver.waits - before)

    costs, plan = costs_of(step, driver, card), run.job.plan
    launches, ms = totals(costs, lambda cost: cost.kind)
    planned = memory.peak(plan.problem.cost, plan.settings, plan.problem.machine, tokens, accumulates=run.passes > 1)
    launches += Counter(collectives=run.links.collectives)
    return {
        "host_waits": waits[0],
        "launches": launches.total(),
        "step_ms": round(sum(ms.values()), 1),
        "gemm_ms": round(ms.get("large GEMMs", 0), 1),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
        "planned_gib": round((planned.total - planned.overhead) / 2**30, 2),
        "sent_gib": round(run.links.sent_bytes / 2**30, 2),
        "pinned_gib": round(driver.pinned_bytes / 2**30, 2),
        "launches_by_kind": dict(launches.most_common()),
        "ms_by_kind": {kind: round(each, 1) for kind, each in ms.items()},
        "kernels": _table(costs),
    }


def _table(costs: list[Cost]) -> str:
    launches, ms = totals(costs, lambda cost: f"{cost.kind:<12} {cost.kernel}")
    lines = (f"{each:8.2f} {launches[kernel]:8}  {kernel}" for kernel, each in ms.items())
    return "\n".join([f"{'ms':>8} launches  {'kind':<12} kernel and shapes", *lines])
