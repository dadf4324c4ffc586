"""Estimates a run's memory on each device and on each host, and the size of its checkpoints."""

from typing import NamedTuple

from moezoo.distributed.memory import CUDA_CONTEXT
from moezoo.inference.cache import PASS_TOKENS
from moezoo.inference.generate import FIRST_ROOM
from moezoo.kernels.loss import CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS, GPU_SOFTMAX_LOGITS, head_padding
from moezoo.plan.context import added
from moezoo.plan.costs import ModelCost, Settings, Unit, Weight, computed_values, state_bytes
from moezoo.plan.machine import Machine

_NCCL = 2**30
_GPU_PROCESS = 3 * 2**30  # of host memory
_CPU_PROCESS, _COMPILER = 500 * 2**20, 200 * 2**20
# What the allocator holds beyond the tensors that come and go, as a share of them.
_GPU_WASTE, _CPU_WASTE, _CPU_WASTE_WITH_MMAP = 0.1, 0.3, 0.2


class Peak(NamedTuple):
    """The bytes on one device at the peak of a step."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float  # gathered weights, the loss's logits, and a layer's working space
    overhead: float  # the process or CUDA's context, and the allocator's waste
    teacher: float = 0  # its weights that stay on the device, and what its passes take beyond the student's

    @property
    def total(self) -> float:
        return sum(self)


def peak(cost: ModelCost, settings: Settings, machine: Machine, tokens: int, *, accumulates: bool = True) -> Peak:
    """Estimates one device's peak memory for micro-batches of this many tokens, of which a step may have several."""
    weights, gradients, optimizer = state(cost, settings)
    if settings.sharding.offload and machine.is_gpu:
        weights = gradients = optimizer = 0
    if settings.sharding.replicas > 1 and accumulates and not settings.reduce_once:
        gradients *= 4 / state_bytes(settings)  # they wait for the other replicas in the dtype of the sum
    if settings.reduce_once and accumulates:
        gradients += 4 * sum(computed_values(w, settings) * n for w, n in cost.weights.items() if _in_fsdp(w, settings))
    blocks = cost.memory_of_blocks(settings, machine.is_gpu)
    activations = tokens * sum((block.saved + block.held) * count for block, count in blocks)
    copies = [(_copies(cost, unit, settings, machine), count) for unit, count in cost.blocks.items()]
    activations += sum(size * count for size, count in copies) * (settings.recompute == "none")
    exchanges = [(added(mixer, settings.sharding.context_degree), count) for mixer, count in cost.mixers.items()]
    recomputes = settings.recompute == "full"  # and so exchanges again
    activations += tokens * sum(each.saved * count for each, count in exchanges) * (not recomputes)
    activations *= bool(cost.trained_values)
    in_layer = tokens * max(block.working for block, _ in blocks)
    in_layer += tokens * max(each.working + each.saved * recomputes for each, _ in exchanges)
    in_layer += max(of_weights_in_use(cost, unit, settings, machine) for unit in cost.blocks)
    working = max(in_layer, at_the_ends(cost, settings, machine, tokens))
    buffers = _gathered(cost, settings) + working
    if machine.is_gpu and not accumulates:
        # Gradients take the place of activations and of weights kept gathered, so an end of backward is the peak.
        at_last = _gathered(cost, settings, kept=False) + in_layer
        beyond_gradients = max(activations + buffers - gradients, at_last)
        buffers = min(buffers, beyond_gradients)
        activations = beyond_gradients - buffers
    beside = overhead(cost, machine, gradients, activations + buffers)
    return Peak(weights, gradients, optimizer, activations, buffers, beside)


def overhead(cost: ModelCost, machine: Machine, gradients: float, temporary: float) -> float:
    if machine.is_gpu:
        return CUDA_CONTEXT + _NCCL * (machine.ranks > 1) + _GPU_WASTE * temporary
    waste = _CPU_WASTE if machine.ranks == 1 else _CPU_WASTE_WITH_MMAP
    return _CPU_PROCESS + _COMPILER * cost.compiled + waste * (gradients + temporary)


def with_sampling(
    step: Peak,
    cost: ModelCost,
    settings: Settings,
    machine: Machine,
    rows: int,
    length: int,
    gathers_once: bool,
    stays: bool,
) -> Peak:
    """Adds what sampling takes beyond a step's peak. Unless it `stays`, it has the room of the passes."""
    in_layer = max(block.working + block.saved for block, _ in cost.memory_of_blocks(settings, machine.is_gpu))
    grows = cost.objective.answer_tokens > FIRST_ROOM
    # A cache that grows is held twice for a moment. A draw has a row's logits three times, and their float64 sums.
    caches = rows * cost.cache_bytes(length) * (2 if grows else 1)
    at_once = settings.streaming.tile_tokens if settings.streaming else max(length, PASS_TOKENS)
    working = max(20 * rows * cost.spec.vocab_size, min(rows * length, at_once) * in_layer)
    if gathers_once:  # the whole model takes the place of FSDP's buffers, and gathering copies one weight
        copies = [(cost.whole_bytes(weight, settings), count) for weight, count in cost.weights.items()]
        caches += sum(size * count for size, count in copies) + max(copies)[0] - _gathered(cost, settings)
    is_resident = not (
        settings.streaming or (settings.sharding.uses_fsdp and not gathers_once)
    )  # then LoRA is cast once
    caches += cost.compute_bytes * sum(
        each.values * n for each, n in cost.weights.items() if each.added and is_resident
    )
    beyond = caches + working if stays else max(0, caches + working - step.gradients - step.activations)
    return step._replace(buffers=step.buffers + beyond)


def with_teacher(step: Peak, teacher: Peak, cost: ModelCost, settings: Settings, machine: Machine, tokens: int) -> Peak:
    """Adds a teacher of this peak, cost and settings, for a student that takes so many tokens at once.

    The teacher's passes come before the student's, and so take the room of its gradients and activations.
    """
    spec, size = cost.spec, cost.compute_bytes
    is_copied = settings.sharding.uses_fsdp or cost.frozen_bytes != size or cost.trains_head
    is_copied |= bool(head_padding(spec.vocab_size, machine.is_gpu))
    held = teacher.weights + is_copied * spec.vocab_size * spec.hidden_size * size
    in_loss = size * (_chunk_logits(cost, machine, tokens) + tokens * spec.hidden_size)
    beyond = teacher.activations + teacher.buffers - step.gradients - step.activations - step.buffers
    temporary = max(in_loss, beyond)
    waste = overhead(cost, machine, 0, temporary) - overhead(cost, machine, 0, 0)
    return step._replace(teacher=held + temporary, overhead=step.overhead + waste)


def host_bytes(cost: ModelCost, settings: Settings, machine: Machine, on_device: Peak) -> float:
    """Estimates the memory of the node that writes the result, one parameter and one file at a time."""
    if not machine.is_gpu:
        return on_device.total * machine.local_size
    largest = max(weight.values for weight in cost.weights)
    writing = cost.method.bytes_to_write(cost.result_bytes, largest) if cost.trained_values else 0
    return machine.local_size * (_GPU_PROCESS + settings.sharding.offload * sum(state(cost, settings))) + writing


def checkpoint_bytes(trained_values: int, settings: Settings) -> int:
    return 3 * state_bytes(settings) * trained_values


def state(cost: ModelCost, settings: Settings) -> tuple[float, float, float]:
    shares = {w: n * cost.held_bytes(w, settings) * w.share(settings.sharding.shards) for w, n in cost.weights.items()}
    trained = sum(share for weight, share in shares.items() if weight.trained)
    return sum(shares.values()) + cost.objective.copies_weights * trained, trained, 2 * trained


def _gathered(cost: ModelCost, settings: Settings, *, kept: bool = True) -> float:
    """Counts the all-gathered weights: the embedding and head, the next block, and one or all of the others."""
    if not settings.sharding.uses_fsdp:
        return 0
    blocks = {
        unit: sum(cost.gathered_bytes(w, settings) for w in unit if _in_fsdp(w, settings)) for unit in cost.blocks
    }
    root, largest = sum(cost.gathered_bytes(weight, settings) for weight in cost.root), max(blocks.values())
    if settings.sharding.reshard or not kept:
        return root + 2 * largest
    return root + sum(blocks[unit] * count for unit, count in cost.blocks.items()) + largest


def _in_fsdp(weight: Weight, settings: Settings) -> bool:
    return settings.sharding.uses_fsdp and not (weight.routed and settings.sharding.keeps_experts_whole)


def _copies(cost: ModelCost, unit: Unit, settings: Settings, machine: Machine) -> float:
    """Counts the copies of trained weights, in the compute dtype, that a block saves for backward."""
    if cost.is_full:
        casts = machine.is_gpu and not settings.sharding.uses_fsdp and state_bytes(settings) != cost.compute_bytes
        return casts * cost.compute_bytes * sum(weight.values for weight in unit if not weight.routed)
    routed = sum(computed_values(weight, settings) for weight in unit if weight.routed)
    # The experts' B is copied to take LoRA's scale, and is about 0.6 of their factors. A is copied only to be cast.
    return cost.compute_bytes * routed * (0.6 if state_bytes(settings) == cost.compute_bytes else 1)


def of_weights_in_use(cost: ModelCost, unit: Unit, settings: Settings, machine: Machine) -> float:
    """Counts a block's gradients before they are accumulated, and one weight that is unpacked or widened."""
    degree = settings.sharding.expert_degree
    converted = [
        weight.values / ((degree if machine.is_gpu else weight.shape[0] / 2) if weight.routed else 1)
        for weight in unit
        if cost.held_bytes(weight, settings) != weight.values * cost.compute_bytes
    ]
    reduced = sum(computed_values(weight, settings) for weight in unit if _in_fsdp(weight, settings))
    others = [computed_values(weight, settings) for weight in unit if not _in_fsdp(weight, settings)]
    # FSDP holds them as computed, then in float32 to be reduced, while the last block's still is. Gloo reduces a copy.
    moving = reduced * (cost.compute_bytes + 4 + 4 / settings.sharding.shards + 4 * (not machine.is_gpu))
    moving += max(others, default=0) * state_bytes(settings)
    return moving + 1.5 * cost.compute_bytes * max(converted, default=0)


def _chunk_logits(cost: ModelCost, machine: Machine, tokens: int) -> int:
    return min(tokens * cost.spec.vocab_size, GPU_CHUNK_LOGITS if machine.is_gpu else CPU_CHUNK_LOGITS)


def at_the_ends(cost: ModelCost, settings: Settings, machine: Machine, tokens: int) -> float:
    """Counts the loss's chunk of logits, and the gradients of the head and the embedding."""
    size, head = cost.compute_bytes, cost.spec.vocab_size * cost.spec.hidden_size
    logits = _chunk_logits(cost, machine, tokens)
    softmax = logits * size if cost.compiled else 8 * min(logits, GPU_SOFTMAX_LOGITS)
    is_cast = (state_bytes(settings) if cost.trains_head else cost.frozen_bytes) != size
    is_cast &= not (cost.is_full and settings.sharding.uses_fsdp)  # which gathers it in the compute dtype
    copies = is_cast + bool(head_padding(cost.spec.vocab_size, machine.is_gpu))
    in_loss = logits * size + softmax * machine.is_gpu + head * (size * copies + (4 + size) * cost.trains_head)
    trained = sum(weight.values for weight in cost.root if weight.trained)
    return max(in_loss + 4 * size * tokens * cost.spec.hidden_size, trained * (size + 4) * settings.sharding.uses_fsdp)
