"""Plans a run that goes a block at a time: where each weight waits, the size of a tile, and what that takes."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from moezoo.data.batching import LENGTH_MULTIPLE
from moezoo.hf.tensors import STORED
from moezoo.plan import memory
from moezoo.plan.costs import ModelCost, Settings, StepTime, Unit, compute_time, state_bytes
from moezoo.plan.machine import Machine
from moezoo.quant import DENSE
from moezoo.recipe import Auto
from moezoo.stream.weights import DEVICE, FILES, HOST, Streaming

GPU_TILES, CPU_TILES = (4096, 8192, 16384, 2048, 1024, 512), (2048, 1024, 512, 256)  # the usual one first
_DISK = 2e9  # bytes a second, by one reader from an NVMe disk
_CACHED = 5e9  # and from files that the host has cached
_PACKING = 2.5e8  # values a second, that are quantized on their way from the files
_HOST_UPDATE = 1e9  # values a second, of AdamW on the host
_STATES = 3  # copies of the residual stream that a sweep holds for all its tokens: its start, its end and a gradient
_HOST_SHARE = 0.95  # of the host's memory. What waits there has a known size
_UNHIDDEN = 0.1  # of the time that block inputs take to travel
_ONEDNN = 120 * 2**20  # of a CPU's bfloat16 kernels, beyond what the allocator's waste allows for in so small a step
_FLOAT = 4


@dataclass(frozen=True)
class Streamed:
    """Estimates one way of running a block at a time. Its arrays have the bytes of each block.  N blocks."""

    cost: ModelCost
    settings: Settings
    machine: Machine
    step_tokens: int  # the most that a rank takes
    longest: int  # example

    @property
    def how(self) -> Streaming:
        assert self.settings.streaming is not None
        return self.settings.streaming

    def but(self, **changes: Any) -> Self:
        return replace(self, settings=replace(self.settings, streaming=replace(self.how, **changes)))

    @cached_property
    def peak(self) -> memory.Peak:
        cost, settings, how, machine = self.cost, self.settings, self.how, self.machine
        weights, gradients, optimizer = memory.state(cost, settings)
        trained = float(self._trained_away_N.sum())
        weights -= float(self._frozen_away_N.sum()) + trained * (1 + cost.objective.copies_weights)
        trained *= bool(cost.trained_values)
        tokens, tile = self._tokens, min(self._tokens, how.tile_tokens)
        activations = tokens * _STATES * self._state + self._parked * (not how.inputs_on_host)
        blocks = cost.memory_of_blocks(settings, machine.is_gpu)
        in_block = tile * max(block.working + block.held for block, _ in blocks) + self._carried
        if how.group:  # a group's rows are those of so many tokens, if it is twice as busy as the mean
            in_moe = min(tile, 2 * tokens * self._group_share) * cost.branch_bytes(machine.is_gpu, of_moe=True)
            in_mixer = tile * (cost.branch_bytes(machine.is_gpu, of_moe=False) + 4 * self._state) + self._carried
            in_block = max(in_mixer, in_moe + tokens * self._in_moe)
        in_block += max(memory.of_weights_in_use(cost, self._in_use(unit), settings, machine) for unit in cost.blocks)
        in_block += tokens * self._routing
        if not cost.trained_values:  # routing statistics hold every layer's scores
            activations += tokens * self._routing * len(cost.spec.moes) / 2
        buffers = max(in_block + self._visitors, memory.at_the_ends(cost, settings, machine, tokens))
        if machine.is_gpu and self.step_tokens <= how.sweep_tokens and not how.inputs_on_host:
            # In a step's only sweep, each block's gradients take the place of what it parked.
            activations -= min(gradients - trained, self._parked) * (1 - 1 / len(how.homes))
        overhead = memory.overhead(cost, machine, gradients - trained, activations + buffers)
        overhead += _ONEDNN * (cost.compute_bytes == 2 and not machine.is_gpu)
        return memory.Peak(weights, gradients - trained, optimizer - 2 * trained, activations, buffers, overhead)

    @property
    def host_bytes(self) -> float:
        """Returns the bytes that one rank with a GPU keeps on the host."""
        frozen_N, how = self._frozen_away_N, self.how
        staging = frozen_N[self._homes_N == FILES].max(initial=0)
        trained = self._trained_away_N.sum() * (
            1 + 3 * bool(self.cost.trained_values) + self.cost.objective.copies_weights
        )
        parked = self._parked * how.inputs_on_host
        return float(frozen_N[self._homes_N == HOST].sum() + staging + trained + parked)

    @property
    def host_room(self) -> float:
        machine = self.machine
        if not (machine.is_gpu and machine.host_memory):
            return math.inf
        others = memory.host_bytes(self.cost, self.settings, machine, self.peak)
        return (_HOST_SHARE * machine.host_memory - others) / machine.local_size

    @property
    def copy_seconds(self) -> float:
        """The time that one sweep's weights take to arrive. Gradients and block inputs leave while they do."""
        cost, machine = self.cost, self.machine
        on_link = (self._frozen_away_N.sum() + self._trained_away_N.sum()) / machine.host_link * machine.is_gpu
        values = float(cost.frozen_values_N[self._homes_N == FILES].sum())
        stored = values * cost.base_bytes / cost.base_values
        own = self.host_bytes if machine.is_gpu else self.peak.total
        is_cached = stored + own * machine.local_size <= (machine.host_memory or 0)
        reading = stored / _CACHED if is_cached else stored * machine.local_size / _DISK
        packing = values / _PACKING * (self.settings.quantize not in (DENSE, STORED))
        return float((2 if cost.trained_values else 1) * (on_link + reading + packing))

    def decoding_seconds(self, rows: int) -> float:
        """Estimates the copies for one token in each of so many rows, which fetch only the experts that they choose."""
        dense, routed = (self.cost.streamed_bytes(self.settings)[0] * (self._homes_N != DEVICE)).sum(axis=1)
        chosen = max(
            (1 - (1 - moe.router.top_k / moe.router.experts) ** rows for moe in self.cost.spec.moes), default=0
        )
        return (
            self.copy_seconds
            / (2 if self.cost.trained_values else 1)
            * (dense + chosen * routed)
            / (dense + routed or 1)
        )

    def time(self, tokens: float, sweeps: int) -> StepTime:
        """Estimates a step of this many tokens a rank."""
        machine, size = self.machine, state_bytes(self.settings)
        compute, waits_for_host = self._compute(tokens / sweeps)
        waiting = max(0, self.copy_seconds - compute * self.hiding_share)
        parking = self._parked * self.how.inputs_on_host * _UNHIDDEN / machine.host_link
        if not machine.is_gpu:  # the cores that compute also read the files
            compute += 4 * self._frozen_away_N.sum() / machine.bandwidth
        update = self.cost.trained_values * self.how.trained_on_host / _HOST_UPDATE
        if machine.ranks > 1:  # the replicas sum their gradients
            update += 2 * self.cost.trained_values * size / min(filter(None, machine.links))
        return StepTime(float(sweeps * (compute + waiting + parking) + update), waits_for_host)

    @property
    def hiding_tokens(self) -> int:
        """The tokens that a sweep needs for its compute to last as long as its copies."""
        tile = self.how.tile_tokens
        return math.ceil(tile * self.copy_seconds / (self._compute(tile).total * self.hiding_share))

    def _compute(self, tokens: float) -> StepTime:
        tiles = (math.ceil(tokens * share / self.how.tile_tokens) for share in (1, self._group_share))
        return compute_time(self.cost, self.settings, self.machine, tokens, *tiles)

    @property
    def hiding_share(self) -> float:
        """The share of the compute that copies overlap. All but two groups of experts come while others run."""
        return self.cost.routed_share if self.how.group else 1.0

    @property
    def _tokens(self) -> int:
        return min(self.how.sweep_tokens, self.step_tokens)

    @property
    def _state(self) -> int:
        return self.cost.state_values * self.cost.compute_bytes

    @cached_property
    def _homes_N(self) -> NDArray[np.str_]:
        return np.array(self.how.homes)

    @cached_property
    def _frozen_away_N(self) -> NDArray[np.float64]:
        return self.cost.streamed_bytes(self.settings)[0].sum(axis=0) * (self._homes_N != DEVICE)

    @property
    def _trained_away_N(self) -> NDArray[np.float64]:
        return self.cost.streamed_bytes(self.settings)[1].sum(axis=0) * self.how.trained_on_host

    @property
    def _visitors(self) -> float:
        """Counts the weights that compute and those that are coming, and gradients that are made or leaving."""
        (dense_N, routed_N), (trained_dense_N, trained_routed_N) = self.cost.streamed_bytes(self.settings)
        share, is_away_N = self._group_share, self._homes_N != DEVICE
        trained_N = trained_dense_N * self.how.trained_on_host
        trained_N += trained_routed_N * (share if self.how.group else self.how.trained_on_host)
        return 2 * float((is_away_N * (dense_N + share * routed_N) + 2 * trained_N).max())

    @property
    def _group_share(self) -> float:
        return self.how.group / self.cost.spec.moes[0].router.experts if self.how.group else 1.0

    def _in_use(self, unit: Unit) -> Unit:
        group = self.how.group
        return tuple(each._replace(shape=(group, *each.shape[1:])) if group and each.routed else each for each in unit)

    @property
    def _kept_tokens(self) -> int:
        """The most tokens that later tiles look back on."""
        return min(self._tokens, (self._tokens - 1) // self.how.tile_tokens * self.longest)

    @property
    def _parked(self) -> float:
        cost, moes = self.cost, self.cost.spec.moes
        stages = len(cost.spec.layers) + len(moes) * bool(self.how.group)
        kept = sum(each.kept * count for each, count in cost.carried) * self._kept_tokens
        kept += sum(each.each_tile * count for each, count in cost.carried) * (self._tokens // self.how.tile_tokens)
        choices = sum(8 * moe.router.top_k * (1 + 2 * bool(self.how.group)) for moe in moes)
        indexed = sum(each.each_token * count for each, count in cost.carried)
        return (self._tokens * (stages * self._state + choices + indexed) + kept) * bool(cost.trained_values)

    @property
    def _carried(self) -> float:
        """Counts a block's kept rows with their gradients, and one tile's copies of those that it sees."""
        seen, wide = min(self._kept_tokens, self.longest), 1 + _FLOAT / self.cost.compute_bytes
        return max(self._kept_tokens * each.kept * wide + seen * each.seen for each, _ in self.cost.carried)

    @property
    def _routing(self) -> float:
        """Counts a token's logits and scores in one layer, by tile and joined."""
        return max((4 * _FLOAT * moe.router.experts for moe in self.cost.spec.moes), default=0)

    @property
    def _in_moe(self) -> float:
        """Counts a token in an MoE whose experts come in groups: its norm, its sums and its shared expert."""
        shared = max(moe.shared.width if moe.shared else 0 for moe in self.cost.spec.moes)
        return (
            self.cost.spec.hidden_size * (4 * self.cost.compute_bytes + _FLOAT)
            + 6 * shared * self.cost.compute_bytes
            + 8 * self._state * bool(self.cost.spec.streams)
        )


def candidates(
    first: Streamed, has_room: Callable[[Settings], bool], tiles: Sequence[int], stream: bool | Auto
) -> Iterator[Settings]:
    """Yields the settings that fit with room to spare, the usual ones first, and then the smallest, which may not.

    `first` has the largest sweep and keeps everything on the device. `stream` is the value of `model.stream`.
    """
    cost, is_gpu, (frozen, trained) = first.cost, first.machine.is_gpu, first.cost.streamed_bytes(first.settings)
    sweeps = [first.how.sweep_tokens]
    while sweeps[-1] > (least := max(first.longest, min(tiles))):
        sweeps.append(max(least, sweeps[-1] // (2 * LENGTH_MULTIPLE) * LENGTH_MULTIPLE))
    moves_frozen, moves_trained = bool(stream and frozen.any()), bool(stream and trained.any() and is_gpu)
    experts = cost.spec.moes[0].router.experts if cost.spec.moes and moves_frozen else 0
    groups = [0, *(size for size in range(experts // 2, 0, -1) if experts % size == 0)]
    on_host = [True] if stream is True and moves_trained and not moves_frozen else [False, True][: 1 + moves_trained]
    away = first.but(homes=(FILES if moves_frozen else DEVICE,) * len(first.how.homes))
    ways = [
        away.but(trained_on_host=trained, inputs_on_host=inputs)
        for trained, inputs in product(on_host, [False, True][: 1 + (is_gpu and bool(cost.trained_values))])
    ]
    ends = (ways[-1].but(sweep_tokens=sweeps[-1], tile_tokens=min(tiles), group=size) for size in (0, groups[-1]))
    smallest = min(ends, key=lambda each: each.peak.total)
    for sweep in sweeps if has_room(smallest.settings) else ():
        fitting: list[Streamed] = []
        for group in groups:
            tried = (way.but(sweep_tokens=sweep, group=group, tile_tokens=tile) for tile in tiles for way in ways)
            fitting = [each for each in tried if has_room(each.settings) and each.host_bytes <= each.host_room]
            for each in fitting:
                yield (_filled(each, has_room, must_stream=stream is True) if moves_frozen else each).settings
            if is_ample := any(each.how.tile_tokens == tiles[0] for each in fitting):
                break
        if is_ample:
            break
    yield (_on_host(smallest) if moves_frozen else smallest).settings


def _filled(away: Streamed, has_room: Callable[[Settings], bool], *, must_stream: bool) -> Streamed:
    """Keeps as many blocks on the device as fit, evenly spread, so that the others' copies overlap them.

    The last and the first are among them, as a pass starts there with nothing to overlap.
    """
    blocks = len(away.how.homes)

    def keeping(count: int) -> Streamed:
        kept = set(np.linspace(blocks - 1, 0, count).round().tolist())
        return away.but(homes=tuple(DEVICE if number in kept else FILES for number in range(blocks)))

    if away.how.group:
        return _on_host(away)
    if has_room(keeping(blocks).settings):
        return _on_host(away) if must_stream else keeping(blocks)
    return _on_host(
        keeping(bisect_left(range(1, blocks), True, key=lambda count: not has_room(keeping(count).settings)))
    )


def _on_host(plan: Streamed) -> Streamed:
    """Has a GPU's host hold as many of the blocks that stream as fit. The others come from their files."""
    away_N = np.flatnonzero(np.array(plan.how.homes) == FILES)
    for count in range(len(away_N) * plan.machine.is_gpu, 0, -1):
        held = set(away_N[np.linspace(0, len(away_N) - 1, count).round().astype(int)].tolist())
        other = plan.but(homes=tuple(HOST if number in held else home for number, home in enumerate(plan.how.homes)))
        if other.host_bytes <= other.host_room:  # several ranks each pin their own, but share the files' cache
            return min(other, plan, key=lambda each: each.copy_seconds)
    return plan
