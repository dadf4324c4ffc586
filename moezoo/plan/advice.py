"""Describes a plan in words, and says what to change if it does not fit."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from moezoo.console import size
from moezoo.data.examples import without_longer
from moezoo.errors import counted
from moezoo.hf.tensors import STORED
from moezoo.plan import memory
from moezoo.plan.search import Plan, Problem
from moezoo.plan.streaming import Streamed
from moezoo.stream.weights import DEVICE, FILES, HOST

_PRICES = {
    "optimizer.precision": "Adam's state and the trained weights are rounded to bfloat16, stochastically",
    "model.quantize": "frozen weights are rounded to {bits} bits",
}
_HOMES = {DEVICE: "on the device", HOST: "streamed from host memory", FILES: "streamed from the files"}


def flags(values: Mapping[str, Any]) -> str:
    return " ".join(f"--set {key}={_spell(value)}" for key, value in values.items())


def devices(plan: Plan) -> str:
    machine = plan.problem.machine
    return f"{machine.ranks} x {machine.name}{f' on {machine.nodes} nodes' * (machine.nodes > 1)}"


def usage(plan: Plan) -> str:
    machine = plan.problem.machine
    text = f"{size(plan.peak.total)} of {size(machine.room)} {'a device' if machine.is_gpu else 'a process'}"
    if machine.is_gpu and machine.host_memory and plan.host_bytes > machine.host_memory:
        text += f", and {size(plan.host_bytes)} of {size(machine.host_memory)} on the host"
    return text


def schedule(plan: Plan) -> str:
    if how := plan.settings.streaming:
        tile = min(how.tile_tokens, how.sweep_tokens)
        return f"a block at a time, for up to {how.sweep_tokens:,} tokens in tiles of {tile:,}"
    return f"micro-batches of up to {plan.settings.micro_batch_tokens:,} tokens"


def waiting(plan: Plan) -> Iterator[str]:
    """Says where the weights and the block inputs wait, if any leave the device."""
    if (how := plan.settings.streaming) is None:
        return
    if set(how.homes) != {DEVICE}:
        homes = ", ".join(f"{how.homes.count(home)} {words}" for home, words in _HOMES.items() if home in how.homes)
        yield f"blocks: {homes}" + f", {counted(how.group, 'expert')} at a time" * bool(how.group)
    parts = {"the trained weights with their optimizer": how.trained_on_host, "block inputs": how.inputs_on_host}
    if on_host := [part for part, is_there in parts.items() if is_there]:
        yield f"{' and '.join(on_host)} wait on the host"


def on_teacher(plan: Plan) -> Iterator[str]:
    if teacher := plan.teacher:
        packed = ", kept packed" * (teacher.settings.quantize == STORED)
        yield f"teacher   {teacher.problem.recipe.model.name}{packed}: {schedule(teacher)}"
        layout = [teacher.settings.sharding] * teacher.settings.sharding.uses_fsdp
        yield from (f"          {line}" for line in (*layout, *waiting(teacher)))


def in_full(plan: Plan) -> Iterator[str]:
    cost, machine, output = plan.problem.cost, plan.problem.machine, plan.problem.recipe.output
    verdict, least = ("fits", "") if plan.fits else ("too large", ", at the least")
    yield f"{verdict:<10}{devices(plan)}: {usage(plan)}{least}"
    for part, count in plan.peak._asdict().items():
        if part != "teacher" or plan.teacher:
            yield f"          {size(count):>11}  {part}"
    if machine.is_gpu:
        yield f"host      {size(plan.host_bytes)} a node"
    if cost.table_bytes:
        yield f"table     {size(cost.table_bytes)} of n-grams are read from the files, which the host should cache"
    saves, each = output.keep + output.best + 1, memory.checkpoint_bytes(cost.trained_values, plan.settings)
    base, result = cost.base_bytes + (plan.teacher.problem.cost.base_bytes if plan.teacher else 0), cost.result_bytes
    yield (
        f"disk      {size(base + saves * each + result)}: {size(base)} for the base"
        f"{' and the teacher' * bool(plan.teacher)}, {saves} checkpoints of {size(each)}, and {size(result)} for the "
        "result"
    )
    for number, (key, value) in enumerate(plan.settings.by_key().items()):
        yield f"{'settings' * (not number):<10}{key} = {json.dumps(value)}"
    yield f"length    {_length(plan)}"
    if plan.streamed:
        yield f"schedule  {schedule(plan)}"
        yield from (f"          {line}" for line in waiting(plan))
    yield from on_teacher(plan)
    teacher = plan.teacher
    if plan.fits and teacher and teacher.streamed and teacher.waits_for_weights and teacher.passes == 1:
        yield f"          its copies take {teacher.streamed.copy_seconds:.1f} s a sweep, so a larger batch is faster"
    if plan.fits:
        yield f"speed     an estimated {1 / plan.seconds_a_token:,.0f} tokens a second"
    if plan.fits and plan.streamed and plan.streamed.copy_seconds:
        yield f"          {_copies(plan, plan.streamed)}"
    if plan.fits:
        yield from (f"needs     {_needed(plan, [key])}: {_price(plan, key)}" for key in plan.needs)
    if plan.fits and (advice := batch_advice(plan)):
        yield f"batch     {advice}"
    if _changes_result({key: plan.settings.by_key()[key] for key in plan.needs}) or not plan.fits:
        yield from (f"instead   {way}" for way in _other_ways(plan))


def _copies(plan: Plan, streamed: Streamed) -> str:
    tokens, told = streamed.hiding_tokens * plan.problem.machine.ranks, f"copies take {streamed.copy_seconds:.1f} s"
    larger = replace(plan.problem, largest_step=max(tokens, plan.problem.longest)).fastest()
    if plan.waits_for_weights and larger.waits_for_weights and larger.passes > 1:
        return f"{told} for every {streamed.how.sweep_tokens:,} tokens, and a sweep that hid them would not fit"
    return f"{told}, which a step of {tokens:,} tokens or more hides"


def _length(plan: Plan) -> str:
    problem = plan.problem
    if not problem.longest_record:
        length = min(problem.recipe.data.planned_length, plan.settings.pass_limit)
        return f"examples of up to {length:,} tokens. For others, set data.train or data.max_length"
    told = f"the longest example is {_longest(problem)}"
    if not plan.fits and (fitting := problem.longest_that_fits()):
        told += f". To fit, {without_longer(fitting)}"
    return told


def _longest(problem: Problem) -> str:
    return f"{problem.longest_record}, with {(problem.longest_example or 0) - problem.answer_tokens:,} tokens"


def batch_advice(plan: Plan, most_tokens: float = math.inf) -> str | None:
    """Says which batch to set, if the GPUs would wait for the host. It advises none over `most_tokens`."""
    better, problem = plan.with_larger_batch(), plan.problem
    if plan.streamed and problem.machine.ranks > 1 and FILES in plan.streamed.how.homes:
        alone = replace(problem, machine=problem.machine.sized(1)).given({"parallel.replicas": "auto"}).fastest()
        if alone.fits and (gain := plan.seconds_a_token / alone.seconds_a_token) > 1.2:
            return (
                f"The host cannot hold the weights for each rank. One device is an estimated {gain:.1f} times as fast."
            )
    if better is None or (tokens := better.problem.step_tokens) > most_tokens:
        return None
    train, values = problem.recipe.train, dict[str, Any]()
    if train.micro_batch_tokens != "auto":
        values["train.micro_batch_tokens"] = better.settings.micro_batch_tokens
    if train.batch_examples:
        values["train.batch_examples"] = train.batch_examples * tokens // problem.step_tokens
    else:
        values["train.batch_tokens"] = tokens
    each = problem.step_tokens / problem.machine.ranks / plan.passes
    cause = f"With {each:,.0f} tokens in a micro-batch, a GPU waits for the host to launch its kernels."
    if plan.waits_for_weights:
        cause = f"With {each:,.0f} tokens in a step, the device waits for the weights that stream."
    gain = plan.seconds_a_token / better.seconds_a_token
    return f"{cause} {flags(values)} gives an estimated {gain:.1f} times the tokens a second."


def refusal(plan: Plan) -> str:
    """Explains that a run's own settings do not fit, and what would."""
    name, solved = plan.problem.recipe.model.name, plan.problem.solve()
    name = f"{name} with its teacher" if plan.teacher else name
    lines = [f"{name} does not fit. It would run out of memory on {devices(plan)}, as it needs at least {usage(plan)}."]
    if (problem := plan.problem).longest_record and (length := problem.longest_that_fits()):
        lines = [
            f"The longest example does not fit: {_longest(problem)}. "
            f"{name} would run out of memory on {devices(plan)}, as it needs at least {usage(plan)}.",
            f"Shorten the long records, or {without_longer(length)}. With data.on_long=cut they are cut instead, and "
            "then teach answers that have no end.",
        ]
    if solved.fits:
        lines.append(f"It fits, in {usage(solved)}, with {_needed(solved, solved.needs)}, which changes the result.")
    lines += [f"{way[0].upper()}{way[1:]}." for way in _other_ways(solved)]
    parts = "moezoo plan shows the parts. " if plan.problem.cost.trained_values else ""
    return "\n".join([*lines, f"{parts}To try all the same: --set train.check_memory=false"])


def after_running_out(plan: Plan) -> str:
    if (values := plan.next_smaller()) is None:
        recompute = "--set train.recompute=full, " if plan.problem.cost.trained_values else ""
        return (
            "By the plan, no setting would take much less. Check that nothing else uses the memory, and try "
            f"{recompute}a lower data.max_length or more devices."
        )
    before, after = size(plan.peak.total), size(plan.problem.given(values).fastest().peak.total)
    lossy = " That changes the result, so a run cannot resume with it." if _changes_result(values) else ""
    return f"It was planned at {before}. Next try {flags(values)}, planned at {after}.{lossy}"


def _other_ways(plan: Plan) -> Iterator[str]:
    """Suggests alternatives to a plan that does not fit, or that needs a setting which changes the result."""
    as_stored = STORED if STORED in plan.problem.cost.smaller_formats else "none"
    exact = plan.problem.given({"optimizer.precision": "float32", "model.quantize": as_stored} | _kept(plan))
    problem = exact if plan.fits else plan.problem  # a way that leaves the result unchanged is the better news
    if (free := exact.with_autos().fastest()).fits:
        yield f"it fits with {flags(exact.values_for(free))}"
    elif not plan.fits and (free := problem.with_autos().fastest()).fits:
        yield f"it fits with {flags(problem.values_for(free))}{_with(free, plan)}"
    if smaller := exact.smaller_adapter():
        yield f"a smaller adapter fits with no more rounding: {flags(smaller)}"
    if problem.machine.is_gpu and not problem.is_alone:
        yield from _with_other_hardware(plan, problem)
    elif not plan.fits:
        yield f"use a machine with more memory, or {'the recipe lora' if problem.cost.is_full else 'a smaller model'}"


def _with_other_hardware(plan: Plan, problem: Problem) -> Iterator[str]:
    if more := problem.on_fewest_devices():
        yield f"the fewest devices that fit{' without that' * plan.fits} are {devices(more)}{_with(more, plan)}"
    elif not plan.fits:
        lacking = "larger ones" if plan.peak.total > problem.machine.room else "nodes with more host memory"
        yield f"no number of these devices is enough. Take {lacking}"
    may_offload = problem.cost.is_full or problem.machine.ranks > 1  # otherwise that streams
    if (
        may_offload
        and not plan.settings.sharding.offload
        and (offloaded := problem.given({"parallel.offload": True}).solve()).fits
    ):
        host = f"{size(offloaded.host_bytes)} of host memory a node"
        yield f"--set parallel.offload=true fits{_with(offloaded, plan)}, slowly, given {host}"


def _changes_result(values: Mapping[str, Any]) -> bool:
    return any(key in _PRICES and value != STORED for key, value in values.items())


def _price(plan: Plan, key: str) -> str:
    if plan.settings.by_key()[key] == STORED:
        return "the checkpoint's weights stay packed. The result is the same, so moezoo train sets this itself"
    return _PRICES[key].format(bits=8 if plan.settings.quantize == "int8" else 4)


def _kept(plan: Plan) -> dict[str, Any]:
    by_key = plan.settings.by_key()
    return {key: by_key[key] for key in _PRICES if key not in plan.needs}


def _with(other: Plan, plan: Plan) -> str:
    needs = other.needs if plan.fits else tuple(dict.fromkeys((*plan.needs, *other.needs)))
    return f", with {_needed(other, needs)}" if needs else ""


def _needed(plan: Plan, keys: Iterable[str]) -> str:
    return flags({key: plan.settings.by_key()[key] for key in keys})


def _spell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
