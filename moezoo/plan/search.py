"""Finds the fastest settings that fit, among those that the recipe leaves open."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, product
from typing import Any, get_args

from moezoo.data.batching import CPU_TOKENS, GPU_TOKENS, LENGTH_MULTIPLE
from moezoo.distributed.fsdp import Sharding, shardings
from moezoo.errors import UsageError
from moezoo.experts import decode
from moezoo.hf.tensors import STORED
from moezoo.plan import memory, streaming
from moezoo.plan.context import allowed_degrees
from moezoo.plan.costs import ModelCost, Settings, StepTime, gather_time, step_time, teacher_recipe
from moezoo.plan.machine import GPUS_A_NODE, Machine
from moezoo.recipe import Auto, Recipe, changed
from moezoo.recipe_file import as_toml
from moezoo.spec import Recompute
from moezoo.stream.weights import DEVICE, Streaming

COMFORTABLE = 0.9  # of the memory
_AS_FAST = 1.03  # within this ratio of the fastest, the usual settings win
_SLACK_SECONDS = 0.05  # and this much more, where the estimate is roughest: between layouts, and on a CPU
_EXACT = (
    *("model.stream", "train.micro_batch_tokens", "train.tile_tokens", "train.recompute"),
    *("parallel.replicas", "parallel.expert_degree", "parallel.context_degree", "parallel.reshard"),
)
_MAX_DEVICES = 2048
_LARGE_MICRO_BATCHES, _SMALL_MICRO_BATCHES = (8192, 16384), (1024, 512)
_CACHED_MICRO_BATCHES = 16  # sampling holds the keys and values of as many tokens as these have
_MAX_SWEEP = {True: 2**16, False: 2**13}  # tokens, on a GPU or not, where there are no steps
_PACKING = 0.98  # how full micro-batches get, when a step is divided among several


@dataclass(frozen=True)
class Problem:
    cost: ModelCost
    recipe: Recipe
    machine: Machine
    largest_step: int | None = None  # in tokens, if the data is known: no micro-batch is larger
    longest_example: int | None = None  # in computed tokens, likewise
    longest_record: str = ""  # the file and the line of that example
    is_alone: bool = False  # it cannot be sharded or offloaded, as when it generates
    step_examples: float | None = None  # their mean number, if the data is known
    degree: int = 1  # so many ranks count as one in its counts of tokens, as they divide each micro-batch
    teacher: ModelCost | None = None  # of a frozen model that runs on the same devices
    is_teacher: bool = False

    def fastest(self) -> "Plan":
        """Returns the fastest plan in the recipe's own precision. It goes a block at a time only where it must."""
        if self.teacher:
            return self._with_teacher()
        if self.must_sweep:
            return self._best(self._sweeps())
        usual = self._least_divided()
        if (usual.fits and (usual.has_room or self.machine.ranks > 1)) or not self._may_sweep:
            return usual
        swept = self._best(self._sweeps())
        return min(usual, swept, key=lambda plan: (not plan.fits, not plan.has_room, plan.fits or plan.peak.total))

    def _with_teacher(self) -> "Plan":
        """Tries a few ways to divide the memory between the two models, unless each has room for its fastest plan."""
        alone, room = replace(self, teacher=None), self.machine.room
        usual = alone.fastest()
        held, host = usual.least_peak.weights + usual.least_peak.optimizer, usual.host_bytes * self.machine.is_gpu

        def beside(teacher: Plan) -> Iterator[Plan]:
            """Yields the student's usual plan with this teacher, and then its fastest in the memory that is left."""
            yield (plan := Plan(self, replace(usual.settings, teacher=teacher.settings)))
            rest = self.machine.less(
                (plan.least_peak.total - usual.least_peak.total) / COMFORTABLE, teacher.waiting_bytes
            )
            yield Plan(self, replace(replace(alone, machine=rest).fastest().settings, teacher=teacher.settings))

        def teacher_without(taken: float, stream: bool | Auto = self.recipe.model.stream) -> Plan:
            problem = replace(self.of_teacher.given({"model.stream": stream}), machine=self.machine.less(taken, host))
            plan, is_packed = problem.fastest(), STORED in problem.cost.smaller_formats
            lacks_room = plan.streamed or not plan.has_room
            return problem.given({"model.quantize": STORED}).fastest() if is_packed and lacks_room else plan

        first = next(beside(largest := teacher_without(held)))
        if first.fits and first.has_room and not largest.streamed:
            return first
        smallest = list(beside(teacher_without(room)))
        teachers = [largest]
        if min(plan.least_peak.total for plan in smallest) <= room:
            may_stream = self.recipe.model.stream is not False
            teachers += [teacher_without(usual.least_peak.total - usual.least_peak.overhead)]
            teachers += [teacher_without(taken, may_stream) for taken in (held, 0.75 * room)]
        distinct = {teacher.settings: teacher for teacher in teachers}.values()
        return self._best(plan.settings for plans in (*map(beside, distinct), smallest) for plan in plans)

    @cached_property
    def of_teacher(self) -> "Problem":
        """The problem of the teacher by itself, which takes the same tokens."""
        assert self.teacher is not None
        sizes = self.step_tokens, self.longest_example or self.longest
        recipe = teacher_recipe(self.recipe, self.cost.objective)
        return Problem(self.teacher, recipe, self.machine, *sizes, is_teacher=True)

    def _least_divided(self) -> "Plan":
        """Has more ranks divide a micro-batch only while the longest example does not fit, or others would be idle."""
        first, *others = allowed_degrees(self.recipe, self.cost.mixers, self.machine.ranks)
        best, longest = self._best(self._candidates(first)), min(self.longest_example or self.longest, self.step_tokens)
        is_too_long = not best.fits and Plan(replace(self, largest_step=1), best.settings).fits
        usual = GPU_TOKENS if self.machine.is_gpu else CPU_TOKENS
        for degree in others:
            lacks_room = is_too_long and not best.has_room and longest >= degree * min(_SMALL_MICRO_BATCHES)
            if lacks_room or (best.fits and degree <= min(longest / usual, self.machine.ranks / self._takers)):
                best = self._best([best.settings, *self._candidates(degree)])
        return best

    @property
    def _takers(self) -> float:
        """The ranks that a usual step has work for, if each example goes whole to one."""
        if self.step_examples:
            return self.step_examples * self.cost.objective.answers
        return math.ceil(self.step_tokens / self.longest)

    def _best(self, candidates: Iterable[Settings]) -> "Plan":
        """Returns the fastest of these, or the smallest if none leaves room to spare."""
        plans = [Plan(self, settings) for settings in candidates]
        fitting = [plan for plan in plans if plan.fits]
        roomy = [plan for plan in fitting if plan.has_room]
        if not roomy:
            return min(fitting or plans, key=lambda plan: plan.peak.total)
        layout = _first_as_fast(roomy, _SLACK_SECONDS).settings.sharding
        alike = [plan for plan in roomy if plan.settings.sharding == layout]
        return _first_as_fast(alike, 0 if self.machine.is_gpu else _SLACK_SECONDS)

    def solve(self) -> "Plan":
        """Returns the fastest plan, with a lower precision if only that fits and the recipe does not set one."""
        if packed := self.kept_packed():
            return replace(packed.fastest(), needs=("model.quantize",))
        may_narrow = self.cost.trained_values and "precision" not in self.recipe.optimizer.model_fields_set
        formats = self.cost.smaller_formats if self._may_quantize else ()
        for quantize, precision in product((None, *formats), (None, "bfloat16") if may_narrow else (None,)):
            lowered = {"optimizer.precision": precision, "model.quantize": quantize}
            needs = {key: value for key, value in lowered.items() if value}
            plan = replace(self.given(needs).fastest(), needs=tuple(needs))
            if plan.fits:
                break
        return plan

    def kept_packed(self) -> "Problem | None":
        """Returns the problem with a quantized checkpoint kept packed, unless it fits widened. The two agree."""
        if not (STORED in self.cost.smaller_formats and self._may_quantize):
            return None
        if (widened := self.fastest()).fits and not widened.settings.streaming:
            return None
        packed = self.given({"model.quantize": STORED})
        return packed if packed.fastest().fits else None

    @property
    def _may_quantize(self) -> bool:
        return not self.cost.is_full and "quantize" not in self.recipe.model.model_fields_set

    def on_fewest_devices(self) -> "Plan | None":
        counts = (*range(1, GPUS_A_NODE), *range(GPUS_A_NODE, 128, GPUS_A_NODE), *range(128, _MAX_DEVICES + 1, 64))
        for count in (count for count in counts if count > self.machine.ranks and self.machine.is_gpu):
            with suppress(UsageError):  # the recipe's layout does not divide so many
                if (plan := replace(self, machine=self.machine.sized(count)).solve()).fits:
                    return plan
        return None

    def longest_that_fits(self) -> int | None:
        """Returns a `data.max_length` with which the run would fit, if it is the longest example that does not."""
        sides, answer = self.cost.objective.documents, self.answer_tokens

        def is_too_long(length: int) -> bool:
            shorter = replace(self.given({"data.max_length": length}), longest_example=sides * length + answer)
            return not shorter.fastest().fits

        lengths = range(LENGTH_MULTIPLE, ((self.longest_example or 0) - answer) // sides, LENGTH_MULTIPLE)
        return lengths[count - 1] if (count := bisect_left(lengths, True, key=is_too_long)) else None

    def smaller_adapter(self) -> dict[str, int] | None:
        """Returns the largest lower rank of the experts' LoRA with which the run would fit, if any does."""
        if self.recipe.lora is None or not any(each.trained and each.routed for each in self.cost.weights):
            return None
        usual = self.recipe.lora.expert_rank or self.recipe.lora.rank
        for rank in (usual >> halvings for halvings in range(1, usual.bit_length())):
            if replace(self, cost=self.cost.with_experts_factors(rank / usual)).fastest().fits:
                return {"lora.expert_rank": rank}
        return None

    def given(self, values: dict[str, Any]) -> "Problem":
        recipe = changed(self.recipe, values)
        return replace(self, recipe=recipe, machine=self.machine.within(recipe.train.max_memory_gib))

    def values_for(self, plan: "Plan") -> dict[str, Any]:
        """Returns the keys to set for `fastest` to choose that plan. Setting one can move the `auto` of another."""
        values: dict[str, Any] = {}
        while moved := plan.settings.by_key().items() - self.given(values).fastest().settings.by_key().items():
            if moved <= values.items():
                break
            values |= sorted(moved)
        return values

    def with_autos(self) -> "Problem":
        """Returns the problem with `auto` for every key that the planner may choose without changing the result."""
        return self.given(dict.fromkeys(_EXACT, "auto"))

    @property
    def longest(self) -> int:
        """The tokens that a micro-batch must have room for. A preference pair is never split."""
        if self.longest_example and self.recipe.data.max_length == "auto":
            return self.longest_example
        length = self.recipe.data.planned_length
        return max(length, self.longest_example or self.cost.objective.documents * length + self.answer_tokens)

    @property
    def answer_tokens(self) -> int:
        """The most tokens that the run samples after an example."""
        return self.cost.objective.answer_tokens

    def with_answers(self, tokens: int, examples: int) -> int:
        """Returns the most tokens that a step trains on, for examples with this many in all."""
        return self.cost.objective.answers * (tokens + examples * self.answer_tokens)

    @property
    def step_tokens(self) -> int:
        length = self.longest - self.answer_tokens
        tokens = self.recipe.train.planned_tokens(length)
        return self.largest_step or self.with_answers(tokens, -(-tokens // length))

    @property
    def _teams(self) -> int:
        return self.machine.ranks // self.degree

    @property
    def tokens_a_rank(self) -> float:
        """The tokens that a rank usually takes in a step."""
        return max(self.step_tokens / self._teams, min(self.step_tokens, self.longest))

    @property
    def most_tokens_a_rank(self) -> int:
        """The most tokens that a rank can get of a step, as each example goes whole to the emptiest rank."""
        ranks, longest = self._teams, min(self.step_tokens, self.longest)
        return -(-(self.step_tokens + longest * (ranks - 1)) // ranks)

    def passes(self, micro_batch_tokens: int) -> int:
        """Estimates how many micro-batches a rank takes in a step."""
        if self.most_tokens_a_rank <= micro_batch_tokens:
            return 1
        return math.ceil(self.step_tokens / self._teams / (_PACKING * micro_batch_tokens))

    def _candidates(self, degree: int) -> Iterator[Settings]:
        """Yields all the settings that the recipe allows with this context degree, the usual ones first."""
        recipe, machine, trains = self.recipe, self.machine, bool(self.cost.trained_values)
        recomputes = get_args(Recompute) if recipe.train.recompute == "auto" else [recipe.train.recompute]
        layouts = shardings(recipe.parallel, self.cost.spec, machine.ranks, machine.local_size)
        layouts = [replace(each, context_degree=degree) for each in layouts]
        for sharding, recompute, tokens in product(layouts, recomputes, replace(self, degree=degree)._micro_batches()):
            for once in (True, False) if trains and sharding.uses_fsdp and not sharding.reshard else (False,):
                yield Settings(tokens, recompute, sharding, once, recipe.optimizer.precision, recipe.model.quantize)

    def _micro_batches(self) -> list[int]:
        if (given := self.recipe.train.micro_batch_tokens) != "auto":
            return [given]
        most = math.inf if (tile := self.recipe.train.tile_tokens) == "auto" else tile
        sizes = [CPU_TOKENS, *_SMALL_MICRO_BATCHES]  # more gains a CPU nothing
        if self.machine.is_gpu:
            large = (size for size in _LARGE_MICRO_BATCHES if self.passes(self.degree * size // 2) > 1)
            sizes = [GPU_TOKENS, *large, *sizes]
        return list(dict.fromkeys(max(self.degree * int(min(size, most)), self.longest) for size in sizes))

    @property
    def must_sweep(self) -> bool:
        """Whether the recipe itself asks for a block at a time."""
        tile = self.recipe.train.tile_tokens
        return self._stream is True or (tile != "auto" and tile < min(self._micro_batches()))

    @property
    def _may_sweep(self) -> bool:
        return self.recipe.train.recompute in ("auto", "full") and not self._against_replicas

    @property
    def _stream(self) -> bool | Auto:
        recipe, machine = self.recipe, self.machine
        if recipe.model.stream != "auto":
            return recipe.model.stream
        if self.cost.is_full:  # its state is eight times its weights, which no host is assumed to have room for
            return "auto" if machine.host_memory and machine.ranks == 1 and not recipe.parallel.offload else False
        return True if recipe.parallel.offload and machine.is_gpu and machine.ranks == 1 else "auto"

    @property
    def _against_replicas(self) -> list[str]:
        """Lists the keys of [parallel] that rule out a whole model on each rank, which sweeping needs."""
        ranks = self.machine.ranks
        allowed = {
            "replicas": ranks,
            "expert_degree": 1,
            "context_degree": 1,
            "offload": ranks == 1 and self._stream is True,
        }
        return [key for key, value in self.recipe.parallel if value not in ("auto", False, allowed.get(key, value))]

    def _sweeps(self) -> Iterator[Settings]:
        recipe, machine, train = self.recipe, self.machine, self.recipe.train
        if keys := self._against_replicas:
            asked = "model.stream" if self._stream is True else "train.tile_tokens"
            raise UsageError(
                f"With {asked}, each rank runs the whole model a block at a time, so parallel.{keys[0]} cannot be "
                f"{as_toml(getattr(recipe.parallel, keys[0]))}. Remove one of the two."
            )
        tiles: Sequence[int] = streaming.GPU_TILES if machine.is_gpu else streaming.CPU_TILES
        tiles = (
            sorted(tiles, reverse=True) if self.longest > 4 * max(tiles) else tiles
        )  # few, as each sees all before it
        most = math.inf if train.micro_batch_tokens == "auto" else train.micro_batch_tokens
        sizes = [int(min(size, most)) for size in (tiles if train.tile_tokens == "auto" else [train.tile_tokens])]
        tokens = self.most_tokens_a_rank
        tokens = tokens if self.cost.trained_values or self.is_teacher else min(tokens, _MAX_SWEEP[machine.is_gpu])
        sweep = max(tokens + -tokens % LENGTH_MULTIPLE, self.longest)
        how = Streaming(sweep, sizes[0], (DEVICE,) * len(self.cost.spec.layers))
        sharding = Sharding(machine.ranks, 1, 1, reshard=True, offload=False, is_whole=True)
        precision, quantize = recipe.optimizer.precision, recipe.model.quantize
        first = Plan(self, Settings(self._micro_batches()[0], "full", sharding, False, precision, quantize, how))
        assert first.streamed is not None
        sizes = list(dict.fromkeys(sizes))
        return streaming.candidates(first.streamed, lambda each: Plan(self, each).has_room, sizes, self._stream)


@dataclass(frozen=True)
class Plan:
    problem: Problem
    settings: Settings
    needs: tuple[str, ...] = ()  # the keys that the planner set, and that change the result
    folded_moes: int | None = None  # that have `room_for_lora`, if a resumed run must round as it did

    @cached_property
    def _by_team(self) -> Problem:
        return replace(self.problem, degree=self.settings.sharding.context_degree)

    @property
    def pass_tokens(self) -> int:
        """The most tokens that a layer computes at once."""
        how, problem = self.settings.streaming, self._by_team
        tokens = min(how.tile_tokens if how else self.settings.micro_batch_tokens, problem.most_tokens_a_rank)
        return -(-tokens // problem.degree)

    @property
    def passes(self) -> int:
        return self._by_team.passes(self.settings.pass_limit)

    @cached_property
    def streamed(self) -> streaming.Streamed | None:
        problem, tokens = self.problem, self.problem.most_tokens_a_rank
        if self.settings.streaming is None:
            return None
        return streaming.Streamed(problem.cost, self.settings, problem.machine, tokens, problem.longest)

    @cached_property
    def teacher(self) -> "Plan | None":
        return Plan(self.problem.of_teacher, self.settings.teacher) if self.settings.teacher else None

    @cached_property
    def _step_peak(self) -> memory.Peak:
        if not (teacher := self.teacher):
            return self._own_peak
        cost, machine = teacher.problem.cost, self.problem.machine
        tokens = min(self.settings.pass_limit, self._by_team.most_tokens_a_rank)
        peak = memory.with_teacher(self._own_peak, teacher.peak, cost, teacher.settings, machine, tokens)
        return peak if machine.is_gpu else peak._replace(teacher=peak.teacher + self._target_bytes)

    @property
    def _target_bytes(self) -> int:
        """The teacher's hidden states for a step, which wait on the host, by example and by micro-batch."""
        cost = self.problem.teacher
        return 2 * self._by_team.most_tokens_a_rank * cost.spec.hidden_size * cost.compute_bytes if cost else 0

    @property
    def _own_peak(self) -> memory.Peak:
        if self.streamed:
            return self.streamed.peak
        problem, accumulates = self.problem, self.settings.micro_batch_tokens < self._by_team.most_tokens_a_rank
        return memory.peak(problem.cost, self.settings, problem.machine, self.pass_tokens, accumulates=accumulates)

    @cached_property
    def peak(self) -> memory.Peak:
        return self.least_peak._replace(weights=self.least_peak.weights + sum(self.room_for_lora))

    @cached_property
    def room_for_lora(self) -> list[int]:
        """The bytes that the first MoEs grow by, so that their GEMMs apply LoRA too. Only spare memory goes to that."""
        cost, machine, settings = self.problem.cost, self.problem.machine, self.settings
        if not (machine.is_gpu and cost.compiled) or settings.sharding.uses_fsdp or settings.streaming:
            return []
        sizes, spare = cost.room_bytes(settings), COMFORTABLE * machine.room - self.least_peak.total
        count = bisect_left(list(accumulate(sizes)), spare) if self.folded_moes is None else self.folded_moes
        return sizes[:count] if any(sizes) else []

    @cached_property
    def least_peak(self) -> memory.Peak:
        """The peak without `room_for_lora`."""
        if not self.problem.answer_tokens:
            return self._step_peak
        return self._decoding_peak(self.decoding_rows, self._decoded_length, self.gathers_once, self.keeps_graphs)

    @cached_property
    def keeps_graphs(self) -> bool:
        """Whether sampling's caches and CUDA graphs stay on the device through training, as there is room for both."""
        machine, is_resident = self.problem.machine, not (self.settings.sharding.uses_fsdp or self.settings.streaming)
        if not (machine.is_gpu and is_resident and self.problem.cost.objective.answers > 1):
            return False
        return (
            self._decoding_peak(self.decoding_rows, self._decoded_length, False, True).total
            <= COMFORTABLE * machine.room
        )

    @cached_property
    def gathers_once(self) -> bool:
        """Whether a run's sharded model is gathered whole for each step's sampling."""
        return self.has_room_to_gather(self.decoding_rows, self._decoded_length)

    def has_room_to_gather(self, rows: int, length: int) -> bool:
        """Whether the model is sharded, and yet each rank can hold all of it while it decodes so many rows."""
        is_sharded, room = self.settings.sharding.uses_fsdp, COMFORTABLE * self.problem.machine.room
        return is_sharded and self._decoding_peak(rows, length, True).total <= max(room, self._step_peak.total)

    def _decoding_peak(self, rows: int, length: int, gathers_once: bool, stays: bool = False) -> memory.Peak:
        cost, machine = self.problem.cost, self.problem.machine
        return memory.with_sampling(self._step_peak, cost, self.settings, machine, rows, length, gathers_once, stays)

    @property
    def _decoded_length(self) -> int:
        return self.problem.longest_example or self.problem.longest

    @property
    def decoding_rows(self) -> int:
        """How many answers a rank samples at once. It follows the micro-batch, which a resumed run keeps."""
        problem, length, most = self.problem, self._decoded_length, decode.MAX_ON_GPU
        if examples := problem.recipe.train.batch_examples:
            most = min(most, -(-examples // problem.machine.ranks) * problem.cost.objective.answers)
        return max(
            1, min(most, _CACHED_MICRO_BATCHES * self.settings.micro_batch_tokens // self._by_team.degree // length)
        )

    @cached_property
    def time(self) -> StepTime:
        own = self._own_time
        return own._replace(total=own.total + self.teacher.time.total) if self.teacher else own

    @property
    def _own_time(self) -> StepTime:
        problem, passes = self._by_team, self.passes
        if self.streamed:
            time, rows = self.streamed.time(problem.tokens_a_rank, passes), self.decoding_rows
            rounds = -(-problem.tokens_a_rank // (rows * self._decoded_length))
            return time._replace(
                total=time.total + rounds * problem.answer_tokens * self.streamed.decoding_seconds(rows)
            )
        time = step_time(problem.cost, self.settings, problem.machine, problem.tokens_a_rank / problem.degree, passes)
        if not problem.answer_tokens:
            return time
        gathers = problem.answer_tokens if self.settings.sharding.reshard and not self.gathers_once else 1
        return time._replace(total=time.total + gathers * gather_time(problem.cost, self.settings, problem.machine))

    @property
    def seconds_a_token(self) -> float:
        return self.time.total / self.problem.step_tokens

    def with_larger_batch(self) -> "Plan | None":
        """Plans the smallest batch that fits and keeps the GPUs busy, if this one leaves them waiting."""
        best, problem = self, replace(self.problem, largest_step=None, step_examples=None)
        hiding = []
        if self.streamed and self.waits_for_weights:  # a step gains nothing beyond the largest sweep that fits
            enough = 1 << (self.streamed.hiding_tokens - 1).bit_length()
            largest = replace(self.problem, largest_step=enough * problem.machine.ranks).fastest().settings.pass_limit
            hiding = [min(enough, 1 << largest.bit_length() - 1)]
        for tokens in (size * problem.machine.ranks for size in hiding or (GPU_TOKENS, *_LARGE_MICRO_BATCHES)):
            if (hiding or best.time.waits_for_host) and tokens >= self.problem.step_tokens:
                values = {
                    "train.batch_tokens": tokens,
                    "train.batch_examples": None,
                    "train.micro_batch_tokens": "auto",
                }
                if (plan := problem.given(values).fastest()).fits and plan.seconds_a_token < 0.9 * best.seconds_a_token:
                    best = plan
        return None if best is self else best

    @property
    def waits_for_weights(self) -> bool:
        tokens = min(self.settings.pass_limit, self.problem.tokens_a_rank)
        return self.streamed is not None and tokens < self.streamed.hiding_tokens

    @property
    def host_bytes(self) -> float:
        return memory.host_bytes(self.problem.cost, self.settings, self.problem.machine, self.peak) + self.waiting_bytes

    @property
    def waiting_bytes(self) -> float:
        """What the ranks of a node with GPUs keep on its host, to stream or to learn from."""
        machine, streamed = self.problem.machine, self.streamed.host_bytes if self.streamed else 0
        own = (streamed + self._target_bytes) * machine.local_size * machine.is_gpu
        return own + (self.teacher.waiting_bytes if self.teacher else 0)

    @property
    def fits(self) -> bool:
        machine = self.problem.machine
        return self.peak.total <= machine.room and self.host_bytes <= (machine.host_memory or float("inf"))

    @property
    def has_room(self) -> bool:
        return self.peak.total <= COMFORTABLE * self.problem.machine.room

    def recompute_when_eager(self) -> str:
        """Chooses the recomputation for a run that loses its compiler, as uncompiled layers save more."""
        problem, levels = self.problem, get_args(Recompute)
        if self.streamed:  # which recomputes by itself
            return "none"
        if problem.recipe.train.recompute != "auto":
            return self.settings.recompute
        machine = problem.machine.less(sum(self.room_for_lora) / COMFORTABLE)  # as the stacks stay as they are
        eager = replace(problem, cost=problem.cost.uncompiled(), machine=machine)
        more = levels[levels.index(self.settings.recompute) :]
        return next((each for each in more if Plan(eager, replace(self.settings, recompute=each)).has_room), more[-1])

    def next_smaller(self) -> dict[str, Any] | None:
        """Returns the keys to set if this plan runs out of memory all the same. They may overrule the recipe's."""
        problem, limit = self.problem, self.peak.total
        for _ in range(10):  # a smaller plan may differ only in what has no key
            limit *= 0.95
            machine = replace(problem.machine, memory=int(limit / problem.machine.room * problem.machine.memory))
            if not (smaller := replace(problem.with_autos(), machine=machine).solve()).fits:
                break
            values: dict[str, Any] = dict(sorted(smaller.settings.by_key().items() - self.settings.by_key().items()))
            by_limit = {key: each for key, each in values.items() if key in smaller.needs}
            by_limit |= {"train.max_memory_gib": math.floor(10 * limit / 2**30) / 10} if limit >= 2**30 else {}
            if smaller.streamed or smaller.teacher:  # no key says how many blocks stay, or how a teacher runs
                ways = [by_limit]
            else:  # nor how much goes to `room_for_lora`
                ways = [values | problem.given(values).values_for(smaller), *[by_limit] * bool(self.room_for_lora)]
            for way in filter(None, ways):
                if problem.given(way).fastest().peak.total <= 0.95 * self.peak.total:
                    return way
        return None


def _first_as_fast(plans: list[Plan], seconds: float) -> Plan:
    limit = min(plan.time.total for plan in plans) * _AS_FAST + seconds
    return next(plan for plan in plans if plan.time.total <= limit)
