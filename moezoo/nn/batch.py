"""What a forward pass is given: documents in one row, end to end or as a tree, and each sublayer's context.

B rows, T tokens and N labels in the row, U tokens and M labels of all the documents, K experts per token. L is a
row's length, and in `experts_LTK` the MoE layers.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.errors import UsageError
from moezoo.kernels.compile import REST
from moezoo.kernels.tree import Tree
from moezoo.nn.tiles import Part, Tile
from moezoo.spec import IGNORE

Value = TypeVar("Value")

_MOST_READ = 0.75  # of a row. For more, leaving the other tokens out would hardly repay routing twice


@dataclass(frozen=True)
class Sharing:
    """Says which documents each token and each label of a tree stands for."""

    shared: tuple[int, ...]  # as given to `Batch.pack`
    tree: Tree
    ends_T: Tensor  # the place after a token's last descendant
    first_T: Tensor  # the first document that has a token
    copies_T: Tensor  # and how many have it. They are consecutive
    weights_N: Tensor  # how many documents have a label
    labels_M: Tensor  # `losses_N[labels_M]` are the losses of each document's labels in turn, as if none were shared


@dataclass(frozen=True)
class Batch:
    """A micro-batch. It is built on the host, so that the device is never asked for a length or a count."""

    input_ids_T: Tensor
    positions_T: Tensor
    predictors_N: Tensor  # the tokens whose successor has a label
    targets_N: Tensor
    lengths: tuple[int, ...]  # of the documents, whole; any tokens after theirs are padding
    sharing: Sharing | None = None  # without it, the documents lie end to end
    experts_LTK: Tensor | None = None  # for each MoE layer, the experts to use in place of the router's, or -1
    predictors_on_host: Sequence[int] | np.ndarray = ()  # a copy that `to` leaves there
    embeds_TD: Tensor | None = None  # a caller's, in place of the embedding's output
    read_N: Tensor | None = None  # the only tokens whose final states are right, if not all

    @classmethod
    def pack(
        cls, input_ids_U: Tensor, labels_U: Tensor | None, lengths: list[int], size: int = 1, shared: Sequence[int] = ()
    ) -> Self:
        """Packs documents of these lengths, with padding up to `size` tokens.

        `shared` says for each how many of its first tokens it has in common with the document before it.
        """
        padding = max(0, size - len(input_ids_U) + sum(shared))
        positions_U = torch.cat([torch.arange(length) for length in (*lengths, padding)])
        if labels_U is None:
            labels_U = torch.full_like(input_ids_U, IGNORE)
        labelled_M = ((labels_U != IGNORE) & (positions_U[: len(labels_U)] > 0)).nonzero().flatten()
        input_ids_U = F.pad(input_ids_U.long(), (0, padding))
        batch = cls(input_ids_U, positions_U, labelled_M - 1, labels_U[labelled_M].long(), tuple(lengths))
        batch = batch._merged(shared) if any(shared) else batch
        return replace(batch, predictors_on_host=batch.predictors_N.numpy())

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def computed_tokens(self) -> int:
        """The tokens of the row before its padding. A shared one counts once."""
        return self.tokens - (0 if self.sharing is None else sum(self.sharing.shared))

    @property
    def tree(self) -> Tree:
        """The shape of the row, with the padding as a last document."""
        if self.sharing is not None:
            return self.sharing.tree
        padding = len(self.input_ids_T) - self.tokens
        return Tree.flat((*self.lengths, padding) if padding else self.lengths)

    @property
    def spans(self) -> tuple[int, ...]:
        return self.tree.spans

    def for_labels(self) -> Self:
        """Lets the last block's feed-forward half leave out the tokens that predict no label."""
        read_N = torch.from_numpy(np.unique(self.predictors_on_host))
        return replace(self, read_N=read_N) if 1 < len(read_N) <= _MOST_READ * len(self.input_ids_T) else self

    def to(self, device: torch.device) -> Self:
        return replace(_moved(self, device), sharing=None if self.sharing is None else _moved(self.sharing, device))

    def _merged(self, shared: Sequence[int]) -> Self:
        lengths, shared_and_padding = self.spans, (*shared, 0)[: len(self.spans)]
        tree, places_U = Tree.grow(lengths, shared_and_padding)
        input_ids_T = np.empty(sum(tree.spans), np.int64)
        input_ids_T[places_U] = self.input_ids_T.numpy()
        pairs_M = places_U[self.predictors_N.numpy()] * 2**32 + self.targets_N.numpy()
        pairs_N, labels_M, weights_N = np.unique(pairs_M, return_inverse=True, return_counts=True)
        first_T = np.repeat(np.arange(len(lengths)), np.subtract(lengths, shared_and_padding))
        arrays = tree.ends(), first_T, np.bincount(places_U), weights_N, labels_M
        return replace(
            self,
            input_ids_T=torch.from_numpy(input_ids_T),
            positions_T=torch.from_numpy(tree.positions()),
            predictors_N=torch.from_numpy(pairs_N // 2**32),
            targets_N=torch.from_numpy(pairs_N % 2**32),
            sharing=Sharing(tuple(shared), tree, *map(torch.from_numpy, arrays)),
        )


def _moved(holder: Any, device: torch.device) -> Any:
    tensors = {name: x.to(device, non_blocking=True) for name, x in vars(holder).items() if isinstance(x, Tensor)}
    return replace(holder, **tensors)


# What a block gives each of its sublayers: a mixer such as attention, an MLP, or a mixture of experts.


class CacheShape(NamedTuple):
    """Gives the size, dtype and device of the cache that a sublayer makes for decoding."""

    rows: int
    length: int  # the tokens in each
    dtype: torch.dtype  # in which the model computes
    device: torch.device


class Cache(NamedTuple):
    """What a sublayer remembers while decoding. It updates the tensors in place, so that a CUDA graph can hold them.

    Those `by_row` have the rows as their first dimension, and are zero for an empty row. The caller clears and copies
    rows, and to make more room copies each tensor to the start of a larger one.
    """

    by_row: tuple[Tensor, ...] = ()
    fixed: tuple[Tensor, ...] = ()


class Decoding(NamedTuple):
    """A forward pass that continues the rows of the caches: with parts of prompts, or as a step.

    In a step, token i continues row i. A step has static shapes, and neither reads from the device nor copies to it.
    """

    caches: Mapping["Sublayer", Cache]
    rows: tuple[int, ...] | None = None  # the row that each document continues, or None in a step
    max_position: int = 0  # in a step, a bound on the positions
    starts: tuple[int, ...] = ()  # the position of each document's first token


@dataclass(frozen=True)
class Context:
    """One forward pass over one micro-batch, or over one tile of it."""

    batch: Batch
    device: torch.device
    dtype: torch.dtype
    may_compile: bool = False
    backend: str = ""  # for the experts, if a timing has already chosen one
    decoding: Decoding | None = None
    replayed: Mapping[Any, Tensor] = field(default_factory=dict)  # by MoE, the experts that it must use
    tile: Tile | Part | None = None
    choices: dict[int, Tensor] = field(default_factory=dict)  # by layer, the blocks that its indexer has picked
    _cached: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of_one_document(cls, x_TD: Tensor) -> Self:
        """Serves a layer that is called by itself."""
        if x_TD.ndim != 2:
            raise UsageError(f"A layer takes the rows of one document, [tokens, hidden size], not {list(x_TD.shape)}.")
        batch = Batch.pack(torch.zeros(len(x_TD)), None, [len(x_TD)])
        return cls(batch.to(x_TD.device), x_TD.device, x_TD.dtype)

    @property
    def rows(self) -> slice:
        """The tokens of the batch that this pass computes."""
        return slice(None) if self.tile is None else self.tile.rows

    @property
    def positions_T(self) -> Tensor:
        return self.batch.positions_T[self.rows]

    @property
    def input_ids_T(self) -> Tensor:
        return self.batch.input_ids_T[self.rows]

    def of_tile(self, tile: Tile | Part, cached: dict[Hashable, Any]) -> Self:
        """Returns the context of one tile. `cached` holds what its passes through earlier blocks have made."""
        replayed = {moe: experts_TK[tile.rows] for moe, experts_TK in self.replayed.items()}
        return replace(self, replayed=replayed, tile=tile, _cached=cached)

    def cached(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Makes a value, such as an attention mask, once for all the layers that ask with the same key."""
        if key not in self._cached:
            self._cached[key] = make()
        return self._cached[key]


class Sublayer(nn.Module):
    """A residual branch, called as `layer(x, inputs)`. It returns its output, alone or followed by a record."""

    GROUP: ClassVar[str]  # the LoRA target that names its projections
    PROFILE_LABEL: ClassVar[str] = REST
    PARTS: ClassVar[tuple[str, ...]] = ()  # the methods that compile, if the whole cannot
    chooser: int | None = None  # the number of the layer whose indexer picks its keys

    def prepare(self, context: Context) -> Any:
        """Makes the `inputs` for one micro-batch."""
        return context

    def new_cache(self, shape: CacheShape) -> Cache:
        return Cache()

    def paths(self, context: Context) -> dict[str, str]:
        """Names the kernels that it takes on this device, which are checked on their first use."""
        return {}
