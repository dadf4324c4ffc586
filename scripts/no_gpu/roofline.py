"""Estimates each launch's time from its FLOPs or its bytes, whichever take longer."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from no_gpu.cards import Card
from no_gpu.driver import Driver

OF_PEAK_FLOPS, OF_PEAK_BANDWIDTH = 0.7, 0.85
_THIN = 128  # a GEMM with a shorter side is LoRA's or a router's
_FLEX_BLOCK = 128
_ITEM_BYTES = {"c10::BFloat16": 2, "c10::Half": 2, "short int": 2, "long int": 8, "double": 8, "bool": 1}
_ITEM_BYTES |= {"unsigned char": 1, "signed char": 1, "c10::Float8_e4m3fn": 1}
_IN_8_BITS = ("_int_mm", "_scaled_mm", "_scaled_grouped_mm")  # at twice the rate of bfloat16


class Cost(NamedTuple):
    """One call of an operator or a compiled kernel."""

    kind: str
    kernel: str  # its name and the shapes of its arguments
    launches: int
    ms: float


def costs_of(step: Callable[[], None], driver: Driver, card: Card, keys_seen: float) -> list[Cost]:
    """Each launch leaves a mark in the profile, under the operator that made it. `keys_seen` is a query's mean."""

    def mark() -> None:
        with torch._C._profiler._RecordFunctionFast("launch"):
            pass

    before, driver.on_launch = driver.on_launch, mark
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, profile_memory=True) as trace:
        step()
    driver.on_launch = before
    costs = []
    for event in trace.events() or ():
        if count := sum(child.name == "launch" for child in event.cpu_children):
            kind, ms = _estimate(event, card, keys_seen)
            shapes = " ".join("x".join(map(str, shape)) for shape in event.input_shapes if shape)
            costs.append(Cost(kind, f"{event.name.removeprefix('aten::')} {shapes}", count, ms))
    return costs


def totals(costs: list[Cost], key: Callable[[Cost], str]) -> tuple[Counter[str], dict[str, float]]:
    """Sums the launches and the milliseconds by a key. The milliseconds come slowest first."""
    launches: Counter[str] = Counter()
    ms: dict[str, float] = defaultdict(float)
    for cost in costs:
        launches[key(cost)] += cost.launches
        ms[key(cost)] += cost.ms
    return launches, dict(sorted(ms.items(), key=lambda item: -item[1]))


def _estimate(event: Any, card: Card, keys_seen: float) -> tuple[str, float]:
    name, (shapes, sizes) = event.name.removeprefix("aten::"), _arguments(event)
    kind, flops, moved = "eager", 0.0, sum(sizes) + max(event.device_memory_usage, 0)
    if name in ("mm", "bmm", "_grouped_mm", *_IN_8_BITS, "addmm", "addmm_", "baddbmm_"):
        left, right = shapes[1:3] if "add" in name else shapes[:2]
        moved += sizes[0] * name.endswith("_")  # it writes what it has read
        kind = "large GEMMs" if min(*left[-2:], *right[-2:]) >= _THIN else "thin GEMMs"
        flops = 2 * math.prod(left) * right[-1] / (2 if name in _IN_8_BITS else 1)
    elif re.match("triton_tem.*flex_attention", name):
        q, k, v = map(math.prod, shapes[:3])  # their shapes are those of whichever buffers they are views of
        queries, size = shapes[3], q / math.prod(shapes[3])  # the log-sum-exp has one number for each token and head
        value_size = size * v / k
        keys = keys_seen + _FLEX_BLOCK / 2  # blocks on the diagonal are computed whole
        kind = "attention"
        flops = 2 * math.prod(queries) * keys * (size + value_size) * (3.5 if "backward" in name else 1)
    elif re.match("_(flash|efficient)_attention", name):  # SDPA, on one document with its tokens before its heads
        (_, tokens, heads, size), backward = shapes[1], "backward" in name
        kind, flops = "attention", 2 * tokens**2 * max(heads, shapes[0][2]) * size * (2.5 if backward else 1)
    elif name.startswith("triton") and "bmm" in name and (dots := _dots_in(event.kwinputs["kernel_file"])):
        kind, flops = "attention", 2 * dots * math.prod(event.concrete_inputs[-4:])  # sparse attention's own GEMMs
    elif name.startswith("triton"):
        kind = "compiled"
    elif re.search("index|gather|scatter", name) and "all_gather" not in name:  # it skips most of its first argument
        moved = 2 * (moved - sum(sizes[:1]))
    elif name.endswith("_") and name not in ("copy_", "fill_", "zero_"):  # it writes what it has read
        moved += sum(sizes[:1]) * (3 if "adamw" in name else 1)
    tflops = card.float32_tflops if flops and event.input_dtypes[0] == "float" and "triton" not in name else card.tflops
    return kind, max(flops / (tflops * 1e9 * OF_PEAK_FLOPS), moved / (card.memory_gbs * 1e6 * OF_PEAK_BANDWIDTH))


@cache
def _dots_in(file: str) -> int:
    return Path(file).read_text().count("tl.dot(")


def _arguments(event: Any) -> tuple[list[list[int]], list[int]]:
    """The shapes and the bytes of an operator's tensors. A list has no dtype in a profile, and counts as float32."""
    shapes: list[list[int]] = []
    sizes = []
    given = zip(event.structured_input_shapes, event.structured_input_strides, event.input_dtypes, strict=True)
    for shape, strides, dtype in given:
        if dtype == "TensorList":
            shapes.append([])
            sizes.append(4 * sum(map(math.prod, shape)))
        elif shape:
            values = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)
            shapes.append(shape)
            sizes.append(values * _ITEM_BYTES.get(dtype, 4))
    return shapes, sizes
