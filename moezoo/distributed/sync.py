"""How ranks agree outside a step: on small values, on one error, and on a sharded parameter's whole value.

Values and errors go through the process group's key-value store. Unlike a collective, a wait there has no timeout, lets
signal handlers run, and ends as soon as any rank fails.
"""

import os
import pickle
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from operator import attrgetter
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from moezoo.console import is_reporter, print_error
from moezoo.errors import MoezooError, ResourceError, UsageError

Value = TypeVar("Value")

_MAX_BYTES = 2**22  # in one message to the store, which refuses 8 MiB
HEAD_START = 2  # seconds for the first rank to report an error that others have too
GRACE = 10  # seconds for a rank to notice another's error, before it counts as stuck
SILENCE = 120  # seconds without a rank's heartbeat, after which it counts as dead


class _Meeting:
    """The store's keys for one outermost `together`. Each has its own, so that ranks start afresh after an error."""

    current: "_Meeting | None" = None
    _prefixes: ClassVar[WeakKeyDictionary[dist.ProcessGroup, Iterator[str]]] = WeakKeyDictionary()

    def __init__(self, owns_process: bool) -> None:
        group = dist.group.WORLD
        assert group is not None
        if group not in self._prefixes:
            # torchrun keeps its store when it restarts the ranks, and its nodes count restarts differently.
            dist.broadcast_object_list(names := [uuid.uuid4().hex])
            self._prefixes[group] = (f"moezoo/{names[0]}/{number}" for number in count())
        self.store = dist.PrefixStore(next(self._prefixes[group]), group.get_group_store())
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.rounds, self.over = count(), threading.Event()
        threading.Thread(target=self._watch, args=[owns_process], daemon=True).start()

    def exchange(self, value: Value) -> list[Value]:
        number = next(self.rounds)
        keys = [f"{number}/{rank}" for rank in range(self.size)]
        pickled = pickle.dumps(value)
        for start in range(0, len(pickled), _MAX_BYTES):
            self.store.append(f"{keys[self.rank]}/value", pickled[start : start + _MAX_BYTES])  # type: ignore[attr-defined]
        self.store.set(keys[self.rank], "whole")
        _wait(lambda: self.store.check(keys) or self.has_failed())
        if not self.store.check(keys):
            raise self._failure()
        return [pickle.loads(each) for each in self.store.multi_get([f"{key}/value" for key in keys])]

    def has_failed(self) -> bool:
        return self.store.check(["failure"])

    def settle(self, error: Exception) -> Exception:
        """Returns the error that this rank should raise: its own if it is the first to fail, or else that rank's."""
        if self.rank and _wait(self.has_failed, HEAD_START):
            return self._failure()
        place = f"On rank {self.rank} ({socket.gethostname()}): "
        if isinstance(error, MoezooError):
            told = type(error)(f"{place * (self.rank > 0)}{error}")
        else:
            told = ResourceError(f"{place}{type(error).__name__}: {error}")
        self._post(told)
        first = self._failure()
        is_bug = first.reporter == self.rank and not isinstance(error, MoezooError | OSError)
        return error if is_bug else first

    def leave(self) -> None:
        """Leaves the meeting. The first rank may be the store's host, so it is the last to go."""
        self.store.add("left", 1)
        if self.rank == 0:
            _wait(lambda: self.store.add("left", 0) == self.size, HEAD_START)

    def _watch(self, owns_process: bool) -> None:
        """Shows that this rank lives, and checks that the next one does: a killed rank tells nobody."""
        neighbour, beats, heard = (self.rank + 1) % self.size, 0, time.monotonic()
        with suppress(dist.DistError):  # the store has gone with its host
            self.store.add(f"beats/{self.rank}", 1)
            while not (self.over.wait(1) or self.has_failed()):
                self.store.add(f"beats/{self.rank}", 1)
                if (latest := self.store.add(f"beats/{neighbour}", 0)) != beats or not latest:
                    beats, heard = latest, time.monotonic()
                elif time.monotonic() - heard > SILENCE:
                    self._post(ResourceError(f"Rank {neighbour} no longer answers. See its node's log for the cause."))
        if owns_process and not self.over.wait(GRACE):
            try:
                error = self._failure()
            except dist.DistError:
                error = ResourceError("The first node no longer answers. See its log for the cause.")
            if is_reporter(error, self.rank):
                print_error(error)
            os._exit(2)

    def _post(self, error: MoezooError) -> None:
        error.reporter = self.rank
        self.store.compare_set("failure", "", pickle.dumps(error))  # type: ignore[arg-type]

    def _failure(self) -> MoezooError:
        return pickle.loads(self.store.get("failure"))


def _wait(condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
    started = time.monotonic()
    while not (met := condition()) and (waited := time.monotonic() - started) < seconds:
        time.sleep(min(0.001 + waited / 10, 0.5))
    return met


def _alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


def is_first() -> bool:
    return _alone() or dist.get_rank() == 0


@contextmanager
def together(*, owns_process: bool = False) -> Iterator[None]:
    """Makes the ranks fail together: if one raises inside, all do, with the same message.

    A rank that is in a collective by then cannot raise. If this `owns_process`, it ends that rank's process.
    """
    if _alone() or _Meeting.current:
        yield
        return
    meeting = _Meeting.current = _Meeting(owns_process)
    try:
        yield
        meeting.exchange(None)
        meeting.leave()
    except Exception as error:
        settled = error
        with suppress(dist.DistError):  # the store has gone with its host
            settled = meeting.settle(error)
            meeting.leave()
        raise settled from error.__cause__
    finally:
        meeting.over.set()
        _Meeting.current = None


def exchange(value: Value) -> list[Value]:
    """Gathers every rank's value, in the order of the ranks."""
    with together():
        return _Meeting.current.exchange(value) if _Meeting.current else [value]


@contextmanager
def raising_together(*kinds: type[BaseException]) -> Iterator[None]:
    """Raises an error of these kinds on all ranks if any meets one, so that they can still save together."""
    error = None
    try:
        yield
    except kinds as met:
        error = met
    if error := next(filter(None, exchange(error)), None):
        raise error


def on_any_rank(name: str, is_so: bool) -> bool:
    """Returns whether any rank has yet said that this is so. It waits for none, and any thread may call it."""
    if (meeting := _Meeting.current) and is_so:
        meeting.store.set(name, "true")
    return meeting.store.check([name]) if meeting else is_so


def barrier() -> None:
    """Waits for all ranks. Call it before collectives begin, so that a failed rank leaves none waiting in them."""
    exchange(None)


def on_rank_zero(action: Callable[[], Value], *, lockstep: Iterable[Any] = ()) -> Value:
    """Runs `action` on one rank, and gives its result or its error to all.

    `lockstep` is an iterator that runs collectives and that `action` consumes. Every rank takes it to its end.
    """
    if _alone():
        return action()
    with together():
        result: Any = None
        try:
            result = action() if is_first() else None
        except MoezooError as error:
            result = error
        for _ in lockstep:
            pass
        if isinstance(result, MoezooError):
            raise result
        return exchange(result)[0]


def leaders_first(action: Callable[[], Value]) -> Value:
    """Runs `action` on one rank of each node, and then on the others, which find its downloads in the cache."""
    if _alone():
        return action()
    with together():
        nodes = exchange(node := (socket.gethostname(), os.environ.get("GROUP_RANK")))
        results = [action()] if nodes.index(node) == dist.get_rank() else []
        barrier()
        results = results or [action()]
        barrier()
        return results[0]


# Reads and writes parameters that FSDP2 may have sharded along their first dimension.


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a tensor."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def local_rows(parameter: Tensor) -> tuple[Tensor, slice]:
    """Returns this rank's part of a parameter, and which rows of the whole it is."""
    if not isinstance(parameter, DTensor):
        return parameter.detach(), slice(0, len(parameter))
    start, rows = 0, len(parameter)
    # Where FSDP cuts up what expert parallelism has already cut, its placement is a strided one, and applies last.
    for axis, placement in sorted(enumerate(parameter.placements), key=lambda pair: hasattr(pair[1], "split_factor")):
        if getattr(placement, "dim", None) == 0:
            each = -(-rows // parameter.device_mesh.size(axis))
            skipped = min(rows, each * parameter.device_mesh.get_local_rank(axis))
            start, rows = start + skipped, min(each, rows - skipped)
        elif not placement.is_replicate():
            raise UsageError(f"Only parameters sharded along their first dimension are supported, not {placement}.")
    return local(parameter), slice(start, start + rows)


def whole(tensor: Tensor) -> Tensor:
    """All-gathers a tensor if it is sharded, in which case every rank must call this."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):  # an offloaded one is on the host, and its collectives are not
        return tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    return tensor


def gather(model: nn.Module, name: str) -> Tensor:
    """All-gathers a parameter by its name in the decoder, whatever wrappers a live model has been given."""
    return whole(attrgetter(name)(model))


def reshard(model: nn.Module) -> None:
    """Drops the gathered copies that FSDP keeps after a forward pass. They may be narrower than the true weights."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
