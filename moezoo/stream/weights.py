"""Where each weight waits, and how it visits the device while its block or its group of experts computes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moezoo.distributed.memory import pin
from moezoo.kernels.compile import COMMUNICATION, marked
from moezoo.nn.decoder import Decoder
from moezoo.nn.roles import ParamRef, Role, slots
from moezoo.quant import QuantFormat
from moezoo.stream.link import NOTHING, Copy, Link

DEVICE, HOST, FILES = "device", "host", "files"
_ALIGNMENT = 256  # bytes

Read = Callable[[str, slice, QuantFormat, Tensor], None]  # fills a tensor with some rows of the weight of this name


@dataclass(frozen=True)
class Streaming:
    """The planner's settings for running a block at a time."""

    sweep_tokens: int  # pass each block while it is on the device: a rank's whole step, if that fits
    tile_tokens: int
    homes: tuple[str, ...]  # of each block's frozen weights
    group: int = 0  # how many routed experts visit at once, if not their whole block
    trained_on_host: bool = False  # with their gradients and the optimizer's state
    inputs_on_host: bool = False  # of each block, between forward and backward

    @property
    def moves_weights(self) -> bool:
        return self.trained_on_host or set(self.homes) != {DEVICE}

    def away(self, model: Decoder, edited: Collection[str]) -> dict[str, str]:
        """Returns the torch device that holds each weight which waits elsewhere: "cpu", or "meta" for its files."""
        homes = {
            slot.name: (HOST if self.trained_on_host else DEVICE) if is_trained(slot) else self.homes[number]
            for number, block in enumerate(model.blocks)
            for slot in slots(block, f"layers.{number}")
            if can_stream(slot, edited)
        }
        return {name: "cpu" if home == HOST else "meta" for name, home in homes.items() if home != DEVICE}


def can_stream(slot: ParamRef, edited: Collection[str]) -> bool:
    """Tells whether one of a block's weights may leave the device. Small ones, such as norms and routers, stay."""
    is_matrix = slot.role.is_quantizable or slot.role is Role.AUXILIARY
    return slot.role.is_added or (is_matrix and slot.name not in edited)


def is_trained(slot: ParamRef) -> bool:
    """Tells whether a weight trains, or was trained as part of an adapter. The base's files do not hold it."""
    return slot.tensor.requires_grad or slot.role.is_added


class Unit(NamedTuple):
    """Weights that visit the device together."""

    slots: Sequence[ParamRef]
    experts: Sequence[int] | None = None  # the only rows that come, in ascending order


class _Visit(NamedTuple):
    visitors: list[nn.Parameter]
    arrival: Future[Copy]


class Weights:
    def __init__(self, model: Decoder, read: Read) -> None:
        self.device, self._read = model.device, read
        self._in, self._out = Link(self.device), Link(self.device)
        self._thread = ThreadPoolExecutor(1, "moezoo-weights")
        self._staging, self._staged, self._unpin = torch.empty(0, dtype=torch.uint8), NOTHING, pin((), self)
        self._gradients: dict[Tensor, Tensor] = {}  # by weight. They are kept from step to step, as pinning is slow
        self._summed: set[Tensor] | None = None  # in backward, the weights that had a gradient before it
        self._leaving, self._expected = NOTHING, list[tuple[Unit, _Visit]]()
        self._trained = [each for each in model.parameters() if each.requires_grad]
        if self.device.type == "cuda":
            pin((slot.tensor for slot in slots(model) if slot.tensor.is_cpu and self.is_away(slot)), self)

    def is_away(self, slot: ParamRef) -> bool:
        return slot.tensor.device != self.device and slot.role is not Role.TABLE  # whose rows the host looks up

    def expect(self, units: Sequence[Unit]) -> None:
        """Starts to fetch the first units of a later call of `each`."""
        self._expected = [(unit, self._invite(unit)) for unit in units[:2]]

    def each(self, units: Sequence[Unit], work: Callable[[int], None]) -> None:
        """Calls `work` with the number of each unit, while its weights are in their modules and the next are coming."""
        waiting, visits = [unit for unit in reversed(units) if unit.slots], list[_Visit]()
        while self._expected and waiting and self._expected[0][0] == waiting[-1]:
            visits.append(self._expected.pop(0)[1])
            waiting.pop()
        try:
            for number, unit in enumerate(units):
                while waiting and len(visits) < 1 + bool(unit.slots):
                    visits.append(self._invite(waiting.pop()))
                with self._in_place(unit, visits.pop(0)) if unit.slots else ExitStack():
                    work(number)
        finally:
            _abandon(visits)

    @contextmanager
    def sweep(self, *, backward: bool = False) -> Iterator[None]:
        """Surrounds a pass over the model. After it, the host may read its gradients and change its trained weights."""
        self._summed = {each for each in self._trained if each.grad is not None} if backward else None
        try:
            yield
        finally:
            _abandon([visit for _, visit in self._expected])
            self._summed, self._expected = None, []
            self._leaving.join()
            if any(each.device != self.device for each in self._trained):
                self._out.copy((), self._out.now()).wait()
            self._leaving = NOTHING

    def _invite(self, unit: Unit) -> _Visit:
        visitors, pairs, unread = [], [], []
        for slot in unit.slots:
            home = slot.tensor
            shape = len(unit.experts or home), *home.shape[1:]
            visitors.append(visitor := nn.Parameter(home.new_empty(shape, device=self.device), home.requires_grad))
            for own, rows in _runs(unit, home):
                if home.is_meta:
                    unread.append((slot.name, rows, slot.storage, visitor.detach()[own]))
                else:
                    pairs.append((visitor.detach()[own], home.detach()[rows]))
            if self._summed and home in self._summed:
                visitor.grad = torch.empty_like(visitor)
                pairs += [(visitor.grad[own], self._gradients[home][rows]) for own, rows in _runs(unit, home)]
        return _Visit(visitors, self._thread.submit(self._fetch, pairs, unread, self._in.now()))

    @torch.inference_mode()
    def _fetch(
        self,
        pairs: list[tuple[Tensor, Tensor]],
        unread: list[tuple[str, slice, QuantFormat, Tensor]],
        after: torch.cuda.Event | None,
    ) -> Copy:
        """Runs on a thread of its own. For a GPU, what it reads from the files passes through one pinned buffer."""
        if self.device.type == "cpu":
            for each in unread:
                self._read(*each)
            return self._in.copy(pairs, after)
        torch.cuda.set_device(self.device)
        for (name, rows, storage, target), staged in zip(
            unread, self._stage([each[-1] for each in unread]), strict=True
        ):
            self._read(name, rows, storage, staged)
            pairs.append((target, staged))
        copy = self._in.copy(pairs, after)
        self._staged = copy._replace(pairs=()) if unread else self._staged
        return copy

    def _stage(self, targets: list[Tensor]) -> list[Tensor]:
        starts = list(accumulate((x.nbytes + -x.nbytes % _ALIGNMENT for x in targets), initial=0))
        if targets:
            self._staged.wait()
        if starts[-1] > len(self._staging):
            self._unpin()
            self._staging = torch.empty(starts[-1], dtype=torch.uint8)
            self._unpin = pin([self._staging], self)
        places = zip(starts, targets, strict=False)
        return [self._staging[start : start + x.nbytes].view(x.dtype).view(x.shape) for start, x in places]

    @contextmanager
    def _in_place(self, unit: Unit, visit: _Visit) -> Iterator[None]:
        with marked(COMMUNICATION):
            visit.arrival.result().join()
        homes = [slot.tensor for slot in unit.slots]
        for slot, visitor in zip(unit.slots, visit.visitors, strict=True):
            setattr(slot.module, slot.attribute, visitor)
        try:
            yield
        finally:
            for slot, home in zip(unit.slots, homes, strict=True):
                setattr(slot.module, slot.attribute, home)
        trained = [pair for pair in zip(homes, visit.visitors, strict=True) if pair[0].requires_grad]
        if self._summed is not None and trained:
            pairs = []
            for home, visitor in trained:
                home.grad = self._gradient_of(home)
                gradient = torch.zeros_like(visitor) if visitor.grad is None else visitor.grad
                pairs += [(home.grad[rows], gradient[own]) for own, rows in _runs(unit, home)]
            self._leaving.join()
            self._leaving = self._out.copy(pairs, self._out.now())

    def _gradient_of(self, weight: Tensor) -> Tensor:
        if weight not in self._gradients:
            self._gradients[weight] = torch.empty_like(weight)
            pin([self._gradients[weight]] * (weight.device != self.device), self)
        return self._gradients[weight]


def _abandon(visits: Sequence[_Visit]) -> None:
    """Orders the device after copies that an error has left under way, so that their targets may be freed."""
    for visit in visits:
        if not visit.arrival.exception():
            visit.arrival.result().join()


def _runs(unit: Unit, home: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yields each run of consecutive rows, as a part of the visitor and as a part of the weight."""
    if unit.experts is None:
        yield slice(0, len(home)), slice(0, len(home))
    for offset, run in groupby(enumerate(unit.experts or ()), lambda pair: pair[1] - pair[0]):
        places = [place for place, _ in run]
        yield slice(places[0], places[-1] + 1), slice(places[0] + offset, places[-1] + offset + 1)
