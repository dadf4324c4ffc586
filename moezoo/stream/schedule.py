"""The schedule: all of a micro-batch's tokens pass one block, in tiles, before the next block's turn.

Forward keeps only each tile's input. Backward takes the blocks and the tiles in reverse, and computes each again.
To the caller it is one autograd function, so the trainer, the objectives and evaluation are the same as without it.

T tokens in the micro-batch or in a tile, D hidden size, L MoE layers, E experts, K experts per token.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moezoo.distributed.sync import raising_together
from moezoo.errors import ChangedFileError
from moezoo.kernels.compile import output_unwanted
from moezoo.kernels.loss import Balance
from moezoo.nn.batch import Batch, Cache, Context, Decoding, Sublayer
from moezoo.nn.decoder import Block, Decoder, Trace, no_autocast
from moezoo.nn.moe import Moe, Routing
from moezoo.nn.roles import ParamRef
from moezoo.nn.tiles import Carry, Tile, Tiles
from moezoo.nn.transforms import BoundMethod, may_skip_output, replay
from moezoo.stream.experts import Groups
from moezoo.stream.link import Link, Parking
from moezoo.stream.weights import Read, Streaming, Unit, Weights

_CACHED_TILES = 4  # in a document. The masks of a longer one's tiles would together grow with the square of its length


def stream(model: Decoder, settings: Streaming, read: Read) -> None:
    """Has a model run a block at a time. Its weights must already be where `settings.away` puts them."""
    schedule, model.tile_tokens = Schedule(model, settings, read), settings.tile_tokens
    vars(model).update(
        hidden_states=BoundMethod(schedule.hidden_states, model), new_caches=BoundMethod(schedule.new_caches, model)
    )


class _Stage(NamedTuple):
    """A block, or if its experts come in groups, one of its branches."""

    block: Block
    branch: int | None
    unit: Unit  # all its weights that are away, but those groups

    @property
    def sublayers(self) -> list[Sublayer]:
        sublayers = list(self.block.sublayers.values())
        return sublayers if self.branch is None else [sublayers[self.branch]]

    @property
    def has_groups(self) -> bool:
        return self.branch is not None and isinstance(self.sublayers[0], Moe)

    def __call__(self, x_TD: Tensor, inputs: list[Any]) -> tuple[Tensor, list[Routing]]:
        if self.branch is None:
            return self.block(x_TD, inputs)
        x_TD, routing = self.block.residual(x_TD, inputs[0], self.branch)
        is_last = self.branch == len(self.block.sublayers) - 1
        return self.block.scaled(x_TD) if is_last else x_TD, [routing] if routing else []


class Schedule:
    def __init__(self, model: Decoder, settings: Streaming, read: Read) -> None:
        self.settings, self.weights = settings, Weights(model, read)
        self.link = Link(model.device) if settings.inputs_on_host else None
        by_module = defaultdict[nn.Module, list[ParamRef]](list)
        for slot in model.slots().values():
            by_module[slot.module].append(slot)

        def within(*modules: nn.Module | None) -> list[ParamRef]:
            return [slot for module in modules if module for each in module.modules() for slot in by_module[each]]

        def away(*modules: nn.Module | None, but: Sequence[ParamRef] = ()) -> Unit:
            return Unit([slot for slot in within(*modules) if self.weights.is_away(slot) and slot not in but])

        self.groups: dict[Moe, Groups] = {}  # of the MoEs whose experts are away
        self.stages: list[_Stage] = []
        self._dense: dict[Block, Unit] = {}
        for block in model.blocks:
            routed: list[ParamRef] = []
            for moe in (
                each for each in block.sublayers.values() if isinstance(each, Moe) and away(each.experts).slots
            ):
                count, own = moe.spec.router.experts, within(moe.experts)
                self.groups[moe] = Groups(self.weights, own, count, settings.group or count, settings.tile_tokens)
                moe.make_dispatcher = self.groups[moe] if settings.group else None
                routed += own
            self._dense[block] = away(block, but=routed)
            if settings.group and routed:
                for index in range(len(block.sublayers)):
                    modules = block.mixer_at(index), *block.branch_modules(index)
                    self.stages.append(_Stage(block, index, away(*modules, but=routed)))
            else:
                self.stages.append(_Stage(block, None, away(block)))

    def hidden_states(
        self, model: Decoder, batch: Batch, decoding: Decoding | None = None, trace: Trace | None = None
    ) -> tuple[Tensor, Balance | None]:
        """Stands in for the decoder's own. A trace gets the routings alone."""

        def finish(part_TD: Tensor) -> Tensor:
            return model.finish(part_TD) * model.spec.logit_scale

        x_TD, routings = model.embed(batch.input_ids_T, batch.embeds_TD), trace.routings if trace else None
        with no_autocast(model.device):
            context = model.context(batch, x_TD.dtype, decoding)
            if decoding:
                return finish(self._decode(x_TD, context, routings)), None
            sweep = _Sweep(self, model, context, routings)
            x_TD, *sums = _AllBlocks.apply(sweep, x_TD.requires_grad_() if sweep.trains else x_TD)
            finished = partial(checkpoint, finish, use_reentrant=False) if sweep.trains else finish
            hidden_TD = torch.cat([finished(part) for part in x_TD.split(self.settings.tile_tokens)])
            return hidden_TD, Balance(*sums) if sums else None

    def new_caches(self, model: Decoder, rows: int, length: int, within: Block | None = None) -> dict[Sublayer, Cache]:
        """Stands in for the decoder's own, as a cache may be made from weights."""
        caches: dict[Sublayer, Cache] = {}
        blocks = [within] if within else model.blocks
        with self.weights.sweep():
            self.weights.each(
                [self._dense[block] for block in blocks],
                lambda number: caches.update(Decoder.new_caches(model, rows, length, blocks[number])),
            )
        return caches

    def _decode(self, x_TD: Tensor, context: Context, routings: list[Routing] | None) -> Tensor:
        """Fetches only the experts that the tokens choose."""
        blocks = list(self._dense)

        def visit(number: int) -> None:
            nonlocal x_TD
            x_TD, routed = blocks[number](x_TD, blocks[number].prepare(context))
            if routings is not None:
                routings.extend(routed)

        with self.weights.sweep(), ExitStack() as stack:
            for moe, groups in self.groups.items():
                stack.enter_context(_dispatching(moe, groups))
            self.weights.each(list(self._dense.values()), visit)
        return x_TD


class _Kept(NamedTuple):
    """Says what one stage has parked, beside the input of each tile."""

    carried: list[Any]  # the keys of its `Carry`
    dispatchers: list[Any]  # one for each MoE, with whose choices of experts it is parked
    first_moe: int
    choosers: list[int]  # the layers whose indexers' choices follow each tile's input


class _Sweep:
    """One micro-batch's way through all the stages, and back."""

    def __init__(self, schedule: Schedule, model: Decoder, context: Context, routings: list[Routing] | None) -> None:
        self._schedule, self._model, self._context, self._routings = schedule, model, context, routings
        self.trains, self._parking = torch.is_grad_enabled(), Parking(schedule.link)
        frozen = model.blocks[: model.frozen_blocks if self.trains else None]
        self._lowest = sum(stage.block in frozen for stage in schedule.stages)  # the first with a backward pass
        batch, size = context.batch, schedule.settings.tile_tokens
        self._tiles = Tiles(batch.tree, size, context.device)
        self._caches: list[dict[Any, Any]] | None = None
        if max(batch.lengths, default=0) <= _CACHED_TILES * size:
            self._caches = [{} for _ in self._tiles.rows]
        self._seed = int(torch.randint(2**31, ())) if self.trains else 0
        self._kept: list[_Kept] = []
        self._choices: list[dict[int, Tensor]] = [{} for _ in self._tiles.rows]  # the latest of an indexer, by tile

    def forward(self, x_TD: Tensor) -> Sequence[Tensor]:
        """Returns the last block's output, and the sums of the balance loss."""
        x_TD, stages = x_TD.clone(memory_format=torch.contiguous_format), self._schedule.stages
        balances: list[Balance] = []
        with self._sweeping(backward=False):
            self._schedule.weights.each([each.unit for each in stages], partial(self._forward, x_TD, balances))
        if not balances:
            return (x_TD,)
        counts, scores, by_document = zip(*balances, strict=True)
        return x_TD, torch.cat(counts), torch.cat(scores), torch.stack(by_document).sum()

    def backward(self, dx_TD: Tensor, *d_sums: Tensor | None) -> Tensor | None:
        dx_TD, stages = dx_TD.clone(memory_format=torch.contiguous_format), self._schedule.stages
        with self._sweeping(backward=True), no_autocast(dx_TD.device):
            units = [each.unit for each in reversed(stages[self._lowest :])]
            self._schedule.weights.each(units, lambda n: self._backward(dx_TD, d_sums[1:], len(stages) - 1 - n))
        return None if self._lowest else dx_TD

    def _forward(self, x_TD: Tensor, balances: list[Balance], number: int) -> None:
        stage, carry, by_tile = self._schedule.stages[number], Carry(), []
        keeps = number >= self._lowest
        self._expect(stage, number + 1)
        with self._keeping_output(stage) if keeps else nullcontext():
            for index, rows in enumerate(self._rows(stage)):
                own_TD = x_TD[rows].clone()
                # With a graph, though it is dropped, so that both passes run the same code and draw the same dropout.
                with torch.set_grad_enabled(self.trains):
                    y_TD, routings = stage(own_TD.requires_grad_(keeps), self._prepare(number, index, carry)[1])
                x_TD[rows] = y_TD
                by_tile.append(
                    [each._replace(logits_TE=each[0].detach(), scores_TE=each[1].detach()) for each in routings]
                )
                del y_TD, routings
                choices = self._choices[index]
                if choosers := [each.chooser for each in stage.sublayers if each.chooser in choices]:
                    choices = self._choices[index] = {layer: choices[layer] for layer in choosers}
                for tensor in (own_TD.detach(), *(choices[layer] for layer in choosers)) if keeps else ():
                    self._parking.push(tensor)
        whole = [_joined(parts) for parts in zip(*by_tile, strict=True)]
        self._kept.append(_Kept(list(carry.values), [each.dispatcher for each in whole], len(balances), choosers))
        balances += filter(None, (self._model.balance([each], self._context.batch) for each in whole))
        if self._routings is not None:
            self._routings += whole
        for tensor in (*carry.values.values(), *(each.experts_TK for each in whole)) if keeps else ():
            self._parking.push(tensor)

    def _backward(self, dx_TD: Tensor, d_sums: Sequence[Tensor | None], number: int) -> None:
        stage, kept = self._schedule.stages[number], self._kept.pop()
        if number > self._lowest:
            self._expect(stage, number - 1)
        choices = [self._parking.pop() for _ in kept.dispatchers][::-1]
        carry = Carry({key: self._parking.pop() for key in reversed(kept.carried)})
        for index, rows in reversed(list(enumerate(self._rows(stage)))):
            self._choices[index] = {layer: self._parking.pop() for layer in reversed(kept.choosers)}
            x_TD = self._parking.pop().requires_grad_()
            with torch.enable_grad():
                tile, inputs = self._prepare(number, index, carry)
                replay(inputs, [each[rows].clone() for each in choices], kept.dispatchers)
                with output_unwanted() if may_skip_output(stage.block, stage.branch) else nullcontext():
                    y_TD, routings = stage(x_TD, inputs)
                roots = [(y_TD, dx_TD[rows])]
                for layer, (routing, experts_TK) in enumerate(zip(routings, choices, strict=True), kept.first_moe):
                    roots += self._balance_roots(routing._replace(experts_TK=experts_TK), rows, layer, *d_sums)
            outputs, gradients = map(list, zip(*roots, strict=True))
            (tile.backward if tile else torch.autograd.backward)(outputs, gradients)
            assert x_TD.grad is not None
            dx_TD[rows] = x_TD.grad
            del x_TD, y_TD, routings, roots, outputs, tile, inputs

    def _balance_roots(
        self, routing: Routing, rows: slice, layer: int, d_scores_LE: Tensor | None, d_by_document: Tensor | None
    ) -> list[tuple[Tensor, Tensor]]:
        """Returns a tile's share of each sum of the balance loss that has a gradient, with that gradient."""
        if d_scores_LE is None and d_by_document is None:
            return []
        share = self._model.balance([routing], self._context.batch, rows.start)
        assert share is not None
        roots = [] if d_scores_LE is None else [(share.scores_LE[0], d_scores_LE[layer])]
        return roots if d_by_document is None else [*roots, (share.by_document, d_by_document)]

    def _expect(self, stage: _Stage, following: int) -> None:
        """Has the first groups of the following stage come while a mixer runs. Training takes all of them, in order."""
        stages = self._schedule.stages
        if self.trains and 0 <= following < len(stages) and stages[following].has_groups and not stage.has_groups:
            groups = self._schedule.groups[cast(Moe, stages[following].sublayers[0])]
            self._schedule.weights.expect(groups.units(range(groups.experts)))

    def _rows(self, stage: _Stage) -> list[slice]:
        """Experts that come in groups take all the tokens at once, and cut their rows into tiles themselves."""
        return [slice(0, self._tiles.rows[-1].stop)] if stage.has_groups else self._tiles.rows

    def _prepare(self, number: int, index: int, carry: Carry) -> tuple[Tile | None, list[Any]]:
        stage, context, tile = self._schedule.stages[number], replace(self._context, choices=self._choices[index]), None
        if len(self._rows(stage)) > 1:
            tile = Tile(self._tiles, self._tiles.rows[index], carry)
            context = context.of_tile(tile, self._caches[index] if self._caches else {})
        inputs = [each.prepare(context) for each in stage.sublayers]
        if self.trains:
            torch.manual_seed(self._seed + number * len(self._tiles.rows) + index)
        return tile, inputs

    def _keeping_output(self, stage: _Stage) -> Any:
        """Has experts that come in groups park their output, if recomputation would otherwise fetch them for it."""
        if not stage.has_groups or may_skip_output(stage.block, stage.branch):
            return nullcontext()
        moe: Any = stage.sublayers[0]
        return _dispatching(moe, replace(self._schedule.groups[moe], parking=self._parking))

    @contextmanager
    def _sweeping(self, *, backward: bool) -> Iterator[None]:
        try:
            with raising_together(ChangedFileError), self._schedule.weights.sweep(backward=backward):
                yield
        finally:
            self._parking.join()


class _AllBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sweep: _Sweep, x_TD: Tensor) -> Sequence[Tensor]:
        ctx.sweep = sweep
        ctx.set_materialize_grads(False)
        return sweep.forward(x_TD)

    @staticmethod
    def backward(ctx: Any, dx_TD: Tensor, *d_sums: Tensor | None) -> tuple[None, Tensor | None]:
        return None, ctx.sweep.backward(dx_TD, *d_sums)


@contextmanager
def _dispatching(moe: Moe, groups: Callable[[Tensor], Any]) -> Iterator[None]:
    usual, moe.make_dispatcher = moe.make_dispatcher, groups
    try:
        yield
    finally:
        moe.make_dispatcher = usual


def _joined(parts: Sequence[Routing]) -> Routing:
    logits_TE, scores_TE, experts_TK, dispatchers = zip(*parts, strict=True)
    return Routing(torch.cat(logits_TE), torch.cat(scores_TE), torch.cat(experts_TK), dispatchers[0])
