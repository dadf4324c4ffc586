"""A rough time for a step, good only for ranking settings against each other."""

from typing import NamedTuple

from moezoo.planning.machine import Machine
from moezoo.planning.work import Settings, Work, computed_values

_EFFICIENCY = 0.45  # of the peak FLOP/s
_HOST_SECONDS = 6.5e-3  # to launch one layer's forward and backward pass; 5 to 8 ms in dry runs
_HIDDEN = 0.6  # of the compute time, behind which FSDP's traffic can hide
_HOST_LINK = 25e9  # bytes a second between pinned memory and a GPU, over PCIe 4
_REPEATED = {"none": 0.0, "selective": 0.65, "full": 1.0}  # of a forward pass


class StepTime(NamedTuple):
    total: float  # seconds
    waits_for_host: bool  # the GPU finishes its kernels faster than the host can launch them


def step_time(work: Work, settings: Settings, machine: Machine, tokens: float, passes: int) -> StepTime:
    """Estimates a step in which each rank takes this many tokens, in this many micro-batches."""
    spec, sharding = work.spec, settings.sharding
    sweeps = (3 if work.is_full else 2) + _REPEATED[settings.recompute]  # over the weights, in a micro-batch
    flops = tokens * work.flops_a_token * sweeps / (sweeps - _REPEATED[settings.recompute])
    read = sum(work.gathered(weight, settings) * count for weight, count in work.weights.items())
    compute = flops / (_EFFICIENCY * machine.flops) + sweeps * passes * read / machine.bandwidth
    host = passes * len(spec.layers) * _HOST_SECONDS * (1 + _REPEATED[settings.recompute] / 2)
    waits_for_host = machine.is_gpu and host > compute
    compute = max(compute, host) if machine.is_gpu else compute + host

    gathers, reductions = 2 * passes if sharding.reshard else 1, 1 if settings.reduce_once else passes
    traffic = 0.0
    for weight, count in work.weights.items():
        apart, gradient = sharding.expert_degree if weight.routed else 1, 4 * computed_values(weight, settings)
        sent = gathers * work.gathered(weight, settings) + reductions * gradient
        traffic += count * _ring(sent, sharding.shards // apart, apart, machine)
        traffic += count * _ring(2 * gradient * apart / sharding.shards, sharding.replicas, sharding.shards, machine)
    uploads = 0.0
    if sharding.offload and machine.is_gpu:
        own = sum(
            count * (gathers * work.held(w, settings) + reductions * 4 * w.values * w.trained)
            for w, count in work.weights.items()
        )
        # With one GPU to a replica, FSDP2 uploads on the stream that computes, so none of it is hidden.
        uploads = own / sharding.shards / _HOST_LINK
        traffic, uploads = (traffic, uploads) if sharding.shards == 1 else (traffic + uploads, 0.0)
    degree = sharding.expert_degree  # a token goes once to each rank that has any of its experts
    visits = sum(degree * (1 - (1 - 1 / degree) ** moe.router.top_k) for moe in spec.moes)
    rows = visits * tokens * (4 if settings.recompute == "none" else 5)
    all_to_all = _ring(rows * spec.hidden_size * work.compute_bytes, sharding.expert_degree, 1, machine)
    return StepTime(compute + all_to_all + uploads + max(traffic - _HIDDEN * compute, 0), waits_for_host)


def gather_time(work: Work, settings: Settings, machine: Machine) -> float:
    """Estimates one gathering of the weights, with no compute to hide behind, as in sampling."""
    sharding, seconds = settings.sharding, 0.0
    for weight, count in work.weights.items():
        apart = sharding.expert_degree if weight.routed else 1
        seconds += count * _ring(work.gathered(weight, settings), sharding.shards // apart, apart, machine)
        seconds += (
            count * sharding.offload * machine.is_gpu * work.held(weight, settings) / sharding.shards / _HOST_LINK
        )
    return seconds


def _ring(size: float, ranks: int, apart: int, machine: Machine) -> float:
    """Seconds for `ranks`, each `apart` from the next, to gather `size` bytes. A node's ranks pool their links out."""
    within, across = (link or float("inf") for link in machine.links)
    if ranks * apart > machine.local_size:
        within = min(within, across * max(1, machine.local_size // apart))
    return size * (1 - 1 / ranks) / within
