"""Takes a dry run's steps, and gathers what they show."""

import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo import utils

from moezoo.plan import memory
from no_gpu.cards import Card
from no_gpu.driver import Driver
from no_gpu.roofline import Cost, costs_of, totals
from no_gpu.run import Run


def gather(run: Run, sizes: Sequence[int], driver: Driver, card: Card, *, times: bool) -> dict[str, Any]:
    """Counts the graphs after a step of each size. The other figures are of a second step of the first size."""
    graphs: dict[int, int] = {}
    regions: Counter[str] = Counter()
    measured: dict[str, Any] = {}
    for tokens in sizes:
        torch.cuda.reset_peak_memory_stats()
        copied = driver.copied_bytes
        run.step(tokens)
        new = Counter(str(each.co_name) for each in utils.get_compilation_metrics() if _is_graph(each))
        utils.clear_compilation_metrics()
        regions += new
        graphs[tokens] = regions.total()
        print(f"{tokens:>7,} tokens: {regions.total()} graphs. New: {dict(new) or 'none'}", file=sys.stderr)
        measured = measured or (_measure(run, tokens, driver, card) if times else _memory(run, tokens, driver, copied))
    if not run.job.model.may_compile and run.job.plan.problem.cost.compiled:
        sys.exit("error: The compiler failed, so these would be the figures of an eager run.")
    return {"graphs": graphs, **measured, "graphs_by_region": dict(regions)}


def _is_graph(compilation: Any) -> bool:
    return bool(compilation.is_forward and compilation.graph_op_count)


def _measure(run: Run, tokens: int, driver: Driver, card: Card) -> dict[str, Any]:
    torch.cuda.reset_peak_memory_stats()
    run.links.collectives, run.links.sent_bytes, waits, copied = 0, 0, list[int](), driver.copied_bytes

    def step() -> None:  # the profiler's own waits do not count
        before = driver.waits, driver.overlapped_waits
        run.step(tokens)
        waits.extend((driver.waits - before[0], driver.overlapped_waits - before[1]))

    costs, plan = costs_of(step, driver, card, run.keys_seen(tokens)), run.job.plan
    launches, ms = totals(costs, lambda cost: cost.kind)
    step_ms, copy_ms = sum(ms.values()), 1e3 * (driver.copied_bytes[0] - copied[0]) / plan.problem.machine.host_link
    waiting_ms = max(0, copy_ms - step_ms * plan.streamed.hiding_share) if plan.streamed else copy_ms
    launches += Counter(collectives=run.links.collectives)
    return {
        "host_waits": waits[0],
        "overlapped_waits": waits[1],
        "launches": launches.total(),
        "step_ms": round(step_ms, 1),
        "gemm_ms": round(ms.get("large GEMMs", 0), 1),
        "copy_ms": round(copy_ms, 1),
        "tokens_per_second": round(
            1e3 * tokens * run.passes / run.job.sharding.context_degree / (step_ms + waiting_ms)
        ),
        **_memory(run, tokens, driver, copied),
        "sent_gib": round(run.links.sent_bytes / 2**30, 2),
        "launches_by_kind": dict(launches.most_common()),
        "ms_by_kind": {kind: round(each, 1) for kind, each in ms.items()},
        "kernels": _table(costs),
    }


def _memory(run: Run, tokens: int, driver: Driver, copied_before: Sequence[int]) -> dict[str, float]:
    plan, problem = run.job.plan, run.job.plan.problem
    tokens //= plan.settings.sharding.context_degree
    usual = partial(memory.peak, problem.cost, plan.settings, problem.machine, tokens, accumulates=run.passes > 1)
    planned = plan.streamed.peak if plan.streamed else usual()
    sizes = {
        "peak_gib": torch.cuda.max_memory_allocated(),
        "planned_gib": planned.total - planned.overhead + sum(plan.room_for_lora),
        "copied_gib": sum(driver.copied_bytes) - sum(copied_before),
        "pinned_gib": driver.pinned_bytes,
        "planned_host_gib": plan.host_bytes,
    }
    return {key: round(size / 2**30, 2) for key, size in sizes.items()}


def _table(costs: list[Cost]) -> str:
    launches, ms = totals(costs, lambda cost: f"{cost.kind:<12} {cost.kernel}")
    lines = (f"{each:8.2f} {launches[kernel]:8}  {kernel}" for kernel, each in ms.items())
    return "\n".join([f"{'ms':>8} launches  {'kind':<12} kernel and shapes", *lines])
