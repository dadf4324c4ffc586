"""The planner's view of a run: the sizes of its weights under each setting, and a rough time for a step."""

import math
from collections import Counter
from copy import copy
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from moezoo.distributed.fsdp import Sharding
from moezoo.hf.tensors import DTYPES, STORED
from moezoo.load.meta_model import MetaModel
from moezoo.methods import method_for
from moezoo.nn.batch import CacheShape
from moezoo.nn.decoder import Block
from moezoo.nn.moe import Moe
from moezoo.nn.roles import ParamRef, Role, slots
from moezoo.plan.context import added, mixer_of
from moezoo.plan.layers import (
    Conditions,
    Memory,
    block_memory,
    carried_by,
    layer_memory,
    mixing_flops,
    routed_flops,
    weight_flops,
)
from moezoo.plan.machine import Machine
from moezoo.quant import FORMATS
from moezoo.recipe import ModelSettings, ParallelSettings, Recipe
from moezoo.spec import Recompute
from moezoo.stream.weights import Streaming, can_stream

_LOSSY_FORMATS = ("int8", "nf4", "nf4-all")  # the values of model.quantize that a plan may need, the most exact first
_CACHE_LENGTHS = [2**power for power in range(4, 23)]
_EFFICIENCY = {True: 0.7, False: 0.45}  # of the peak FLOP/s, on a GPU or not
_MOVED = 5.5  # bytes of activations that a GPU reads and writes, for as many FLOPs as the model is wide
_HOST_SECONDS = 6.5e-3  # to launch one layer's forward and backward pass; 5 to 8 ms in dry runs
_HIDDEN = 0.6  # of the compute time, behind which FSDP's traffic can hide
_REPEATED = {"none": 0.0, "selective": 0.65, "full": 1.0}  # of a forward pass


@dataclass(frozen=True)
class Needs:
    """What an objective asks of the plan and of the setup. The defaults are those of supervised tuning."""

    documents: int = 1  # in an example, each of up to data.max_length tokens. A micro-batch holds them together
    answers: int = 1  # that train for each example
    answer_tokens: int = 0  # the most that the model samples for one answer
    batch_examples: int | None = None  # to plan for, if neither the recipe nor the data gives a batch
    rewards: tuple[str, ...] = ()  # the functions that score the answers
    starting_model: bool = False  # so that even a resumed full fine-tune must load its base
    all_states: bool = False  # its loss reads the final states of tokens that predict no label
    copies_weights: bool = False  # it keeps a second copy of the trained weights
    teacher: str | None = None  # the name of a frozen model that it runs beside the one that trains


def teacher_recipe(recipe: Recipe, needs: Needs) -> Recipe:
    """Returns the settings of a run's teacher: the student's dtype and limits on memory, and a layout of its own."""
    model = ModelSettings(name=needs.teacher, dtype=recipe.model.dtype, stream=recipe.model.stream)
    train = recipe.train.model_copy(update={"compile": False, "recompute": "auto"})
    return Recipe(model=model, data=recipe.data, train=train, parallel=ParallelSettings(context_degree=1))


@dataclass(frozen=True)
class Settings:
    """The settings that the planner chooses."""

    micro_batch_tokens: int
    recompute: str
    sharding: Sharding
    reduce_once: bool  # gradients stay whole on each rank until a step's last micro-batch
    precision: str
    quantize: str
    streaming: Streaming | None = None  # if it runs a block at a time
    teacher: "Settings | None" = None

    @property
    def pass_limit(self) -> int:
        """The most tokens that the model is given at once. A sweep takes the place of a micro-batch."""
        return self.streaming.sweep_tokens if self.streaming else self.micro_batch_tokens

    def by_key(self) -> dict[str, int | str | bool]:
        tile = self.streaming.tile_tokens if self.streaming else 0
        streams = {bool(each.streaming and each.streaming.moves_weights) for each in (self, self.teacher or self)}
        return {
            "model.stream": streams.pop() if len(streams) == 1 else "auto",  # true or false would hold for both models
            **({"train.tile_tokens": tile} if tile else {}),
            "train.micro_batch_tokens": max(self.micro_batch_tokens, tile),  # which bounds a tile too
            "train.recompute": self.recompute,
            **{f"parallel.{key}": getattr(self.sharding, key) for key in ParallelSettings.model_fields},
            "optimizer.precision": self.precision,
            "model.quantize": self.quantize,
        }


class Weight(NamedTuple):
    shape: tuple[int, ...]
    trained: bool
    routed: bool  # so that expert parallelism divides it
    formats: tuple[tuple[str, str], ...]  # the values of model.quantize that pack it, each with its storage
    streams: bool = False  # so that it may wait off the device
    added: bool = False  # by a method. It is in float32, unless it trains in another dtype

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    def share(self, shards: int) -> float:
        """Returns the share that one rank holds. A weight is cut along its first dimension alone, and padded."""
        return -(-self.shape[0] // shards) / self.shape[0]

    def in_group(self, sharding: Sharding) -> float:
        """Returns the share that the ranks of one all-gather hold together, padding included."""
        return self.share(sharding.shards) * sharding.shards / (sharding.expert_degree if self.routed else 1)


Unit = tuple[Weight, ...]  # what FSDP gathers at once


class ModelCost:
    def __init__(self, meta_model: MetaModel, recipe: Recipe, objective: Needs, machine: Machine) -> None:
        """The recipe's method must already have been applied to the meta model."""
        model, dtype = meta_model.model, DTYPES.get(recipe.model.dtype, machine.dtype)
        frozen = meta_model.frozen_dtype(dtype, machine.is_gpu)
        self.method, self.objective, self.spec = method_for(recipe), objective, model.spec
        self.compiled = machine.compiles and recipe.train.compile is not False
        self.compute_bytes, self.stored_bytes = dtype.itemsize, meta_model.stored_dtype.itemsize
        self.frozen_bytes, self.base_values = (frozen or meta_model.stored_dtype).itemsize, meta_model.parameter_count
        self.trains_head = model.head_VD.requires_grad or bool(model.patches)
        self.table_bytes = sum(slot.values for slot in model.tables) * self.stored_bytes  # mapped from the base's files
        self.base_bytes = meta_model.stored_bytes
        self.smaller_formats = (STORED, *_LOSSY_FORMATS) if meta_model.packed else _LOSSY_FORMATS
        formats = {
            quantize: meta_model.formats(quantize) for quantize in (recipe.model.quantize, *self.smaller_formats)
        }
        in_blocks = {module for block in model.blocks for module in block.modules()}

        def packings(name: str) -> tuple[tuple[str, str], ...]:
            return tuple((quantize, storages[name]) for quantize, storages in formats.items() if name in storages)

        def weights(found: list[ParamRef]) -> Unit:
            return tuple(
                Weight(
                    slot.shape,
                    slot.tensor.requires_grad,
                    slot.role.is_by_expert,
                    packings(slot.name),
                    slot.module in in_blocks and can_stream(slot, meta_model.edited),
                    slot.role.is_added,
                )
                for slot in found
                if slot.role not in (Role.STATE, Role.TABLE)
            )

        units = [weights(slots(block, f"layers.{index}")) for index, block in enumerate(model.blocks)]
        kinds, self.blocks = dict(zip(units, model.blocks, strict=True)), Counter(units)  # most blocks are alike
        # The blocks are asked now, for every way to run them, because a plan must not keep its model in memory.
        ways = [Conditions(self.compute_bytes, *flags) for flags in product((False, True), repeat=4)]
        below = model.frozen_blocks
        placed = Counter((unit, number >= below) for number, unit in enumerate(units))

        def memory(unit: Unit, has_backward: bool, way: Conditions, recompute: str) -> Memory:
            own = block_memory(kinds[unit], self.spec.hidden_size, way, recompute)
            return own if has_backward else Memory(0, own.working + own.saved, own.held)

        self._memory = {
            (way, recompute): [(memory(*kind, way, recompute), n) for kind, n in placed.items()]
            for way, recompute in product(ways, get_args(Recompute))
        }
        layers = [each for block in kinds.values() for each in block.sublayers.values()]
        self._branches = {
            (way, is_moe): max((sum(layer_memory(x, way)) for x in layers if isinstance(x, Moe) == is_moe), default=0)
            for way, is_moe in product(ways, (False, True))
        }
        self._units, self._streamed_bytes = units, dict[tuple[str, str], NDArray[np.float64]]()
        self.carried = [(carried_by(kinds[unit], self.compute_bytes), n) for unit, n in self.blocks.items()]
        self.frozen_values_N = np.array(
            [sum(w.values for w in unit if w.streams and not (w.trained or w.added)) for unit in units]
        )
        self.state_values = self.spec.residual_size  # of a token's residual stream
        self.mixers = Counter(mixer_of(each, self.compute_bytes) for each in model.sublayers.values())
        decodes = objective.answer_tokens or not any(weight.trained for unit in units for weight in unit)
        self._cache_bytes = [
            sum(
                n * _cache_bytes(kinds[unit], CacheShape(1, length, dtype, model.device))
                for unit, n in self.blocks.items()
            )
            for length in (_CACHE_LENGTHS if decodes else ())
        ]
        lengths_N = np.array([recipe.data.planned_length])
        self.flops_a_token = model.head_VD.numel() * (6 if self.trains_head else 4) + sum(
            weight_flops(each) + mixing_flops(each, lengths_N) / recipe.data.planned_length
            for each in model.sublayers.values()
        )
        for each in model.frozen_sublayers:  # which have no backward pass
            mixing = mixing_flops(each, lengths_N) / recipe.data.planned_length
            self.flops_a_token -= weight_flops(each) / 2 + mixing * 2 / 3
        routed = sum(routed_flops(moe) / (2 if n < below else 1) for n, moe in model.moes.items())
        self.routed_share = routed / self.flops_a_token
        self.root: Unit = weights([slot for slot in slots(model) if slot.module not in in_blocks])
        self.weights: Counter[Weight] = Counter(weight for unit in (self.root, *units) for weight in unit)
        self.trained_values = sum(weight.values * count for weight, count in self.weights.items() if weight.trained)
        self.result_bytes = self.method.result_bytes(self.trained_values, self.base_values, self.stored_bytes)
        self.is_full = model.trains_all
        self._room_values = [_room_values(moe, self.compute_bytes) for moe in model.moes.values()]

    def uncompiled(self) -> Self:
        eager = copy(self)
        eager.compiled = False
        return eager

    def with_experts_factors(self, share: float) -> Self:
        """Returns the cost of a run whose LoRA has this share of its rank on the routed experts."""

        def thinned(weight: Weight) -> Weight:
            is_factor = weight.trained and weight.routed
            return (
                weight._replace(shape=(weight.shape[0], int(share * math.prod(weight.shape[1:]))))
                if is_factor
                else weight
            )

        other = copy(self)
        other._units, other._streamed_bytes = [tuple(map(thinned, unit)) for unit in self._units], {}
        other.blocks = Counter(other._units)
        other.weights = Counter(weight for unit in (self.root, *other._units) for weight in unit)
        return other

    def memory_of_blocks(self, settings: Settings, is_gpu: bool) -> list[tuple[Memory, int]]:
        """Returns the activations that each kind of block declares, with the number of such blocks."""
        is_cut = settings.streaming is not None or settings.sharding.context_degree > 1
        conditions = Conditions(self.compute_bytes, is_gpu, self.compiled, settings.sharding.expert_degree > 1, is_cut)
        return self._memory[conditions, settings.recompute]

    def branch_bytes(self, is_gpu: bool, *, of_moe: bool) -> float:
        """Returns a token's activations in the largest MoE, or in the largest of the other sublayers."""
        return self._branches[Conditions(self.compute_bytes, is_gpu, self.compiled, is_cut=True), of_moe]

    def cache_bytes(self, length: int) -> float:
        """Returns what sampling keeps for one row of this many tokens."""
        return float(np.interp(length, _CACHE_LENGTHS, self._cache_bytes))

    def held_bytes(self, weight: Weight, settings: Settings) -> int:
        """Returns the bytes of a weight before it is sharded."""
        if weight.trained:
            return weight.values * state_bytes(settings)
        if storage := dict(weight.formats).get(settings.quantize):
            return _packed_bytes(storage, weight.shape)
        return weight.values * (4 if weight.added else self.frozen_bytes)

    def room_bytes(self, settings: Settings) -> list[int]:
        """Lists what each MoE's frozen stacks would grow by, for their GEMMs to apply LoRA's factors too."""
        stacks = (weight for weight in self.weights if weight.routed and not (weight.trained or weight.added))
        is_plain = all(self.held_bytes(weight, settings) == weight.values * self.compute_bytes for weight in stacks)
        return [self.compute_bytes * values for values in self._room_values if is_plain]

    def streamed_bytes(self, settings: Settings) -> NDArray[np.float64]:
        """Returns the bytes that may leave the device, by whether they are trained, whether routed, and the block."""
        if (key := (settings.quantize, settings.precision)) not in self._streamed_bytes:
            sizes = self._streamed_bytes[key] = np.zeros((2, 2, len(self._units)))
            for number, unit in enumerate(self._units):
                for weight in unit:
                    kind = +(weight.trained or weight.added), +weight.routed
                    sizes[*kind, number] += weight.streams * self.held_bytes(weight, settings)
        return self._streamed_bytes[key]

    def whole_bytes(self, weight: Weight, settings: Settings) -> int:
        """Returns the bytes of a weight with all its shards and all its experts gathered."""
        return weight.values * self.compute_bytes if self.is_full else self.held_bytes(weight, settings)

    def gathered_bytes(self, weight: Weight, settings: Settings) -> float:
        """Returns the bytes of a weight that a rank computes with, after the all-gather."""
        return self.whole_bytes(weight, settings) * weight.in_group(settings.sharding)

    def moved_bytes(self, weight: Weight, settings: Settings) -> float:
        """Returns the bytes that one use of a weight moves. A packed one is widened, and then read."""
        storage = dict(weight.formats).get(settings.quantize)
        widened = 2 * self.compute_bytes * weight.values if storage and not FORMATS[storage].has_own_gemm else 0
        return self.gathered_bytes(weight, settings) + widened * weight.in_group(settings.sharding)


def _room_values(moe: Moe, itemsize: int) -> int:
    stacks = moe.experts.room(moe.spec.router.top_k, itemsize)
    return sum(len(x) * (x.shape[1] + rows) * (x.shape[2] + columns) - x.numel() for x, rows, columns in stacks)


def _cache_bytes(block: Block, shape: CacheShape) -> int:
    return sum(tensor.nbytes for each in block.sublayers.values() for tensor in each.new_cache(shape).by_row)


@cache
def _packed_bytes(storage: str, shape: tuple[int, ...]) -> int:
    return FORMATS[storage].empty(shape, torch.bfloat16).nbytes


def state_bytes(settings: Settings) -> int:
    """Returns the bytes of one trained value. Its gradient and each of its two moments take as many."""
    return 2 if settings.precision == "bfloat16" else 4


def computed_values(weight: Weight, settings: Settings) -> float:
    """Returns how many values of a weight's gradient a rank sends to be reduced."""
    return weight.values * weight.in_group(settings.sharding) if weight.trained else 0


class StepTime(NamedTuple):
    total: float  # seconds
    waits_for_host: bool  # the GPU finishes its kernels faster than the host can launch them


def compute_time(
    cost: ModelCost, settings: Settings, machine: Machine, tokens: float, passes: int, routed_passes: int = 0
) -> StepTime:
    """Estimates the forward and backward passes of this many tokens, in so many micro-batches or tiles.

    `routed_passes` is how often each routed expert computes, if that is less.
    """
    usual = 3 if cost.is_full else 2  # sweeps over the weights, in a micro-batch
    sweeps = usual + _REPEATED[settings.recompute] if cost.trained_values else 1
    flops = tokens * cost.flops_a_token * sweeps / usual
    read = sum(
        count * cost.moved_bytes(weight, settings) * (weight.routed * routed_passes or passes)
        for weight, count in cost.weights.items()
    )
    moved = sweeps * read + machine.is_gpu * _MOVED * flops / cost.spec.hidden_size
    compute = flops / (_EFFICIENCY[machine.is_gpu] * machine.flops) + moved / machine.bandwidth
    host = passes * len(cost.spec.layers) * _HOST_SECONDS
    host *= 1 + _REPEATED[settings.recompute] / 2 if cost.trained_values else 0.5
    return StepTime(max(compute, host), host > compute) if machine.is_gpu else StepTime(compute + host, False)


def step_time(cost: ModelCost, settings: Settings, machine: Machine, tokens: float, passes: int) -> StepTime:
    """Estimates a step of this many tokens and micro-batches a rank."""
    spec, sharding = cost.spec, settings.sharding
    compute, waits_for_host = compute_time(cost, settings, machine, tokens, passes)
    gathers, reductions = 2 * passes if sharding.reshard else 1, 1 if settings.reduce_once else passes
    traffic = 0.0
    for weight, count in cost.weights.items():
        apart, gradient = sharding.expert_degree if weight.routed else 1, 4 * computed_values(weight, settings)
        sent = gathers * cost.gathered_bytes(weight, settings) + reductions * gradient
        traffic += count * _ring(sent, sharding.shards // apart, apart, machine)
        traffic += count * _ring(2 * gradient * apart / sharding.shards, sharding.replicas, sharding.shards, machine)
    uploads = 0.0
    if sharding.offload and machine.is_gpu:
        own = sum(
            count * (gathers * cost.held_bytes(w, settings) + reductions * 4 * w.values * w.trained)
            for w, count in cost.weights.items()
        )
        # With one GPU to a replica, FSDP2 uploads on the stream that computes, so none of it is hidden.
        uploads = own / sharding.shards / machine.host_link
        traffic, uploads = (traffic, uploads) if sharding.shards == 1 else (traffic + uploads, 0.0)
    degree = sharding.expert_degree  # a token goes once to each rank that has any of its experts
    visits = sum(degree * (1 - (1 - 1 / degree) ** moe.router.top_k) for moe in spec.moes)
    rows = visits * tokens * (4 if settings.recompute == "none" else 5)
    all_to_all = _ring(rows * spec.hidden_size * cost.compute_bytes, sharding.expert_degree, 1, machine)
    exchanged = tokens * sum(added(mixer, sharding.context_degree).sent * n for mixer, n in cost.mixers.items())
    all_to_all += _ring(exchanged * (3 if settings.recompute == "full" else 2), sharding.context_degree, 1, machine)
    return StepTime(compute + all_to_all + uploads + max(traffic - _HIDDEN * compute, 0), waits_for_host)


def gather_time(cost: ModelCost, settings: Settings, machine: Machine) -> float:
    """Estimates one gathering of the weights, with no compute to hide behind, as in sampling."""
    sharding, seconds = settings.sharding, 0.0
    for weight, count in cost.weights.items():
        apart = sharding.expert_degree if weight.routed else 1
        seconds += count * _ring(cost.gathered_bytes(weight, settings), sharding.shards // apart, apart, machine)
        if sharding.offload and machine.is_gpu:
            seconds += count * cost.held_bytes(weight, settings) / sharding.shards / machine.host_link
    return seconds


def _ring(size: float, ranks: int, apart: int, machine: Machine) -> float:
    """Seconds for `ranks`, each `apart` from the next, to gather `size` bytes. A node's ranks pool their links out."""
    within, across = (link or float("inf") for link in machine.links)
    if ranks * apart > machine.local_size:
        within = min(within, across * max(1, machine.local_size // apart))
    return size * (1 - 1 / ranks) / within
