"""Runs a model over rows of tokens that grow, and computes each token once.

R rows, C tokens in each, T tokens in a pass, D hidden size, V vocab, L MoE layers, K experts per token.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import zip_longest
from os.path import commonprefix
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from moezoo.distributed.memory import spare_memory
from moezoo.distributed.sync import reshard, whole
from moezoo.kernels.compile import missing_compiler, set_within
from moezoo.kernels.gemm import Packer, linear
from moezoo.kernels.loss import capped
from moezoo.nn.batch import Batch, Cache, Decoding, Sublayer
from moezoo.nn.decoder import Decoder, Trace
from moezoo.nn.linear import Lora
from moezoo.quant.format import IS_DEQUANTIZE_COMPILED

PASS_TOKENS = 4096  # of prompts in one forward pass, unless one alone has more
_LENGTH_MULTIPLE = 16  # of a row's capacity and of the keys that a step reads, so that there are few shapes
_GRAPH_LENGTH_MULTIPLE = 128  # of a row's capacity on a GPU, so that a later sampling is likely to want the same
_PACKED_SHARE = 0.25  # of a host's free memory, for packed copies of the weights
MIN_SHARED = 16  # tokens. Each level of sharing is one more pass over the weights, which fewer would not pay for
_MAX_SPREAD = 4  # prompts from the first that has a part to the last, for each that has it


@dataclass(eq=False)
class Part:
    """A run of tokens that some prompts have in common, as they have everything before it."""

    start: int
    ids: Sequence[int]
    waiting: int  # the prompts that have it and are not yet in a row
    kept: list[Tensor] | None = None  # for those, a copy of a row as it was after this part


def split_shared(prompts: Sequence[list[int]]) -> list[list[Part]]:
    """Cuts each prompt into parts, which are the same objects wherever prompts share them."""
    paths: list[list[Part]] = [[] for _ in prompts]
    pending = [(0, list(range(len(prompts))))]
    while pending:
        start, members = pending.pop()
        groups = defaultdict(list)
        for member in members:
            if ahead := tuple(prompts[member][start : start + MIN_SHARED]):
                groups[ahead].append(member)
        for group in groups.values():
            part = Part(start, commonprefix([prompts[member][start:] for member in group]), len(group))  # noqa: RUF071
            for member in group:
                paths[member].append(part)
            pending.append((start + len(part.ids), group))
    return paths


def split_in_order(prompts: Sequence[list[int]]) -> list[list[Part]]:
    """Shares only the parts of prompts that are near each other, as a part takes a row's memory while any waits."""
    paths, spans = split_shared(prompts), dict[Part, range]()
    for number, path in enumerate(paths):
        for part in path:
            spans[part] = range(spans[part].start if part in spans else number, number + 1)
    for prompt, path in zip(prompts, paths, strict=True):
        for level, part in enumerate(path):
            if len(spans[part]) > _MAX_SPREAD * part.waiting:
                path[level:] = [Part(part.start, prompt[part.start :], 1)]
    return paths


class Capacity(NamedTuple):
    rows: int
    length: int  # the tokens that a row has room for at first
    limit: int  # and the most that it may need
    keeps_experts: bool = False

    def rounded(self, device: torch.device) -> Self:
        multiple = _GRAPH_LENGTH_MULTIPLE if device.type == "cuda" else _LENGTH_MULTIPLE
        return self._replace(length=_rounded(self.length, multiple), limit=_rounded(self.limit, multiple))


class CachedModel:
    """Holds the caches of some rows. Those in use come first, and there is one of `lengths` for each."""

    def __init__(self, model: Decoder, capacity: Capacity) -> None:
        self.model, self.lengths, self._lockstep = model, list[int](), Lockstep(model)
        rows, length, limit, keeps_experts = self._capacity = capacity.rounded(model.device)
        # Making a cache may read weights, which the ranks of a sharded model can do only together.
        self._length = limit if self._lockstep.is_sharded else length
        self._head_VD = whole(model.patched_head())
        self._caches: dict[Sublayer, Cache] = {}
        for block in model.layers:
            with self._lockstep.gathered(block):
                self._caches |= model.new_caches(rows, self._length, block)
        zeros, moes = partial(torch.zeros, device=model.device), model.spec.moes * keeps_experts
        self._hidden_RD = zeros(rows, model.spec.hidden_size, dtype=model.dtype_in_use())
        self._experts_RCLK = zeros(rows, limit, len(moes), moes[0].router.top_k, dtype=torch.int16) if moes else None
        self._inputs_2R = zeros(2, rows, dtype=torch.long)  # a step's ids and positions
        self._takes_graphs = model.device.type == "cuda" and model.stays_on_device and not self._lockstep.is_sharded
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by the number of rows
        self._compiles = model.device.type == "cuda" and model.may_compile and not missing_compiler("cuda")
        is_resident = not (self._lockstep.is_sharded or model.streams)
        self._factors, self._packer = (
            _Factors(model.modules() if is_resident else (), self._hidden_RD.dtype),
            Packer((), 0),
        )
        if model.device.type == "cpu" and is_resident:
            ranks = dist.get_world_size() if dist.is_initialized() else 1
            self._packer = Packer(model.parameters(), int(_PACKED_SHARE * spare_memory() / ranks))

    def renew(self, capacity: Capacity) -> bool:
        """Makes this as a new one would be after an update of the weights in place, and keeps its CUDA graphs.

        Returns False if a new one would have other shapes, and so might round another way.
        """
        if not self._graphs or capacity.rounded(self.model.device) != self._capacity._replace(length=self._length):
            return False
        for tensor in (self._inputs_2R, *self._tensors()):
            tensor.zero_()
        for block in self.model.layers:
            for sublayer, fresh in self.model.new_caches(0, self._length, block).items():
                _copy(fresh.fixed, self._caches[sublayer].fixed)
        self._factors.refresh()
        self.lengths = []
        return True

    def idle(self) -> None:
        """Lets the other ranks of a sharded model take a pass, while this one has no row in use."""
        if self._lockstep.is_sharded:
            self._lockstep.before_pass()
            self._lockstep.idle_pass()

    def finish(self) -> None:
        """Waits for the other ranks of a sharded model."""
        self._lockstep.finish()

    def experts(self, row: int) -> Tensor | None:
        """Returns the experts that each of a row's tokens went to, [tokens, L, K], if they are kept."""
        return None if self._experts_RCLK is None else self._experts_RCLK[row, : self.lengths[row]].to("cpu", copy=True)

    def logits(self, rows: Sequence[int]) -> Tensor:
        """Returns the logits of the token that comes next in each of these rows."""
        with self._packer.in_use():
            return capped(linear(self._hidden_RD[list(rows)], self._head_VD).float(), self.model.spec.logit_cap)

    def add(self, prompts: Sequence[Sequence[Part]]) -> None:
        """Gives each prompt the next free row. A part is computed in one row, and copied to others that have it."""
        first = len(self.lengths)
        self.lengths += [parts[-1].start + len(parts[-1].ids) for parts in prompts]
        while max(self.lengths) > self._length:
            self._grow()
        for tensor in self._tensors():
            tensor[first : len(self.lengths)] = 0
        for level in zip_longest(*prompts):
            takers: dict[Part, list[int]] = defaultdict(list)
            for row, part in enumerate(level, first):
                if part is not None:
                    takers[part].append(row)
            new = [(part, rows[0]) for part, rows in takers.items() if part.kept is None]
            for pieces in _in_passes(new, self.model.tile_tokens):
                self._prefill(*map(list, zip(*pieces, strict=True)))
            for part, rows in takers.items():
                self._hand_out(part, rows)

    def set_aside(self, row: int) -> Part:
        """Copies a row to the host, as the first part of a prompt that `add` may be given later."""
        return Part(0, (), 1, [tensor.to("cpu", copy=True) for tensor in self._row(row)])

    def remove(self, row: int) -> None:
        """Frees a row by moving the last one into its place."""
        length = self.lengths.pop()
        if row < len(self.lengths):
            self.lengths[row] = length
            _copy(self._row(len(self.lengths)), self._row(row))

    def append(self, ids: Sequence[int]) -> None:
        """Takes one step, which adds a token to each row in use."""
        if max(self.lengths) >= self._length:
            self._grow()
        self._inputs_2R[:, : len(ids)] = torch.tensor([ids, self.lengths])
        self.lengths = [length + 1 for length in self.lengths]
        if self._takes_graphs:
            # Up to the next power of two, free rows take the step too, and `add` clears what they leave.
            self._replay(min(1 << (len(ids) - 1).bit_length(), len(self._hidden_RD)))
        else:
            with self._packer.in_use():
                self._step(len(ids), _rounded(max(self.lengths)))

    def _step(self, rows: int, max_position: int) -> None:
        """Decodes one token a row. For a CUDA graph, it uses fixed tensors, and its arguments decide all shapes."""
        ids_T, positions_T = self._inputs_2R[:, :rows]
        batch = Batch(ids_T, positions_T, ids_T[:0], ids_T[:0], (1,) * rows)
        rows_T = torch.arange(rows, device=ids_T.device)
        with set_within(IS_DEQUANTIZE_COMPILED, self._compiles), self._factors.in_use():
            self._hidden_RD[:rows] = self._forward(batch, Decoding(self._caches, max_position=max_position), rows_T)

    def _forward(self, batch: Batch, decoding: Decoding, rows_T: Tensor) -> Tensor:
        self._lockstep.before_pass()
        hidden_TD, _ = self.model.hidden_states(batch, decoding, trace := Trace(None, []))
        if self._experts_RCLK is not None:
            experts_TLK = torch.stack([routing.experts_TK for routing in trace.routings], dim=1)
            self._experts_RCLK[rows_T, batch.positions_T] = experts_TLK.short()
        return hidden_TD

    def _replay(self, rows: int) -> None:
        """Takes the first step of each size eagerly, which warms its kernels up. Recording it then runs nothing."""
        with torch.cuda.device(self.model.device):
            if rows in self._graphs:
                self._graphs[rows].replay()
                return
            self._step(rows, self._length)
            pool = next((graph.pool() for graph in self._graphs.values()), None)
            self._graphs[rows], stream = torch.cuda.CUDAGraph(), _recording_stream(self.model.device)
            with torch.cuda.graph(self._graphs[rows], pool, stream, capture_error_mode="thread_local"):
                self._step(rows, self._length)

    def _prefill(self, parts: Sequence[Part], rows: list[int]) -> None:
        lengths, starts = [len(part.ids) for part in parts], tuple(part.start for part in parts)
        batch = Batch.pack(torch.tensor([token for part in parts for token in part.ids]), None, lengths)
        lengths_N = torch.tensor(lengths)
        batch = replace(batch, positions_T=batch.positions_T + torch.tensor(starts).repeat_interleave(lengths_N))
        decoding = Decoding(self._caches, tuple(rows), starts=starts)
        hidden_TD = self._forward(
            batch.to(self.model.device), decoding, torch.tensor(rows).repeat_interleave(lengths_N)
        )
        self._hidden_RD[rows] = hidden_TD[lengths_N.cumsum(dim=0) - 1]

    def _hand_out(self, part: Part, rows: list[int]) -> None:
        """Copies a part to the rows that lack it, and keeps it for as long as other prompts wait for it."""
        source = self._row(rows[0]) if part.kept is None else part.kept
        for row in rows[1:] if part.kept is None else rows:
            _copy(source, self._row(row))
        part.waiting -= len(rows)
        part.kept = (part.kept or [tensor.clone() for tensor in source]) if part.waiting else None

    def _grow(self) -> None:
        self._graphs.clear()
        self._length, old = _rounded(self._length * 3 // 2), self._caches
        self._caches = self.model.new_caches(len(self._hidden_RD), self._length)
        for sublayer, kept in old.items():
            _copy(kept.by_row, self._caches[sublayer].by_row)

    def _tensors(self) -> list[Tensor]:
        own = [tensor for tensor in (self._hidden_RD, self._experts_RCLK) if tensor is not None]
        return own + [tensor for kept in self._caches.values() for tensor in kept.by_row]

    def _row(self, row: int) -> list[Tensor]:
        return [tensor[row] for tensor in self._tensors()]


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs reuse each other's memory only if they are recorded on the same stream."""
    return torch.cuda.Stream(device)


class _Factors:
    """Holds LoRA's factors in the compute dtype, with the scale in B, so that a step need not cast them."""

    def __init__(self, modules: Iterable[nn.Module], dtype: torch.dtype) -> None:
        self._copies = {
            lora: {name: torch.empty_like(factor, dtype=dtype) for name, factor in lora.named_parameters()}
            for lora in modules
            if isinstance(lora, Lora)
        }
        self.refresh()

    def refresh(self) -> None:
        for lora, copies in self._copies.items():
            for name, copy in copies.items():
                copy.copy_(lora.b * lora.scale if name == "b" else getattr(lora, name))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hides each module's own values behind plain attributes of the same names."""
        scales = [lora.scale for lora in self._copies]
        for lora, copies in self._copies.items():
            vars(lora).update(copies, scale=1.0)
        try:
            yield
        finally:
            for (lora, copies), scale in zip(self._copies.items(), scales, strict=True):
                lora.scale = scale
                for name in copies:
                    del vars(lora)[name]


def _rounded(length: int, multiple: int = _LENGTH_MULTIPLE) -> int:
    return length + -length % multiple


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Copies each tensor to the start of its target, which may have grown."""
    for source, target in zip(sources, targets, strict=True):
        target[tuple(map(slice, source.shape))] = source


def _in_passes(parts: Sequence[tuple[Part, int]], tile_tokens: int | None) -> Iterator[list[tuple[Part, int]]]:
    """Groups parts, each with its row, into forward passes. A part is cut only if it is longer than a tile."""
    taken: list[tuple[Part, int]] = []
    for part, row in parts:
        for start in range(0, len(part.ids), size := tile_tokens or len(part.ids)):
            piece = Part(part.start + start, part.ids[start : start + size], 0)
            if taken and sum(len(each.ids) for each, _ in taken) + len(piece.ids) > (tile_tokens or PASS_TOKENS):
                yield taken
                taken = []
            taken.append((piece, row))
    if taken:
        yield taken


class Lockstep:
    """Lets a sharded model decode. Each forward pass is a collective, so a rank that has finished runs idle ones.

    Every rank makes one, calls `before_pass` for each of its passes, and then calls `finish`.
    """

    def __init__(self, model: Decoder) -> None:
        reshard(model)
        self._model = model
        meshes = [weight.device_mesh for weight in model.parameters() if isinstance(weight, DTensor)]
        self._groups = max(meshes, key=lambda mesh: mesh.size()).get_all_groups() if meshes else []
        if self.is_sharded:
            model(torch.zeros(1, 1, dtype=torch.long))  # FSDP sets itself up from the first module that is called
        if self.is_sharded and isinstance(model, FSDPModule):
            model.unshard()  # the embedding and the head, which decoding reads outside the model's own forward

    @property
    def is_sharded(self) -> bool:
        return bool(self._groups)

    @contextmanager
    def gathered(self, module: nn.Module) -> Iterator[None]:
        """Gathers a module's weights outside its forward pass."""
        for unit in module.modules():
            if self.is_sharded and isinstance(unit, FSDPModule):
                unit.unshard()
        yield
        reshard(module)

    def before_pass(self) -> None:
        self._is_any_busy(True)

    def finish(self) -> None:
        while self._is_any_busy(False):
            self.idle_pass()
        reshard(self._model)

    def idle_pass(self) -> None:
        self._model.hidden_states(Batch.pack(torch.zeros(1), None, [1]).to(self._model.device))

    def _is_any_busy(self, is_busy: bool) -> bool:
        if not self.is_sharded:
            return is_busy
        busy = torch.tensor(int(is_busy), device=self._model.device)
        for group in self._groups:
            dist.all_reduce(busy, group=group)
        return bool(busy)
