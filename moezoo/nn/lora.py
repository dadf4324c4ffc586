"""Finds the projections that can take LoRA, and adds it to them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from moezoo.errors import UsageError, suggest
from moezoo.nn.decoder import Decoder, unwrap
from moezoo.nn.experts import Experts
from moezoo.nn.linear import Lora
from moezoo.nn.parts import train_whole, whole_parts
from moezoo.nn.roles import Role, Slot, slots
from moezoo.recipe import MOST_RANK

GROUPS = ("attention", "mlp", "experts")
_GATES = {Role.ROUTER: "gate", Role.GATE: "shared_expert_gate"}
_PUBLISHED_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_PUBLISHED_NAMES |= {"input_linear": "gate_up_proj", "output_linear": "down_proj"}


@dataclass(frozen=True)
class Site:
    """A projection that can take LoRA: one matrix, or one projection of all the routed experts of a layer."""

    group: str
    name: str  # as PEFT knows it, such as "q_proj"
    slot: Slot  # of its weight

    @property
    def is_routed(self) -> bool:
        return self.slot.role is Role.EXPERT

    @property
    def module(self) -> nn.Module:
        return self.slot.module

    @property
    def parameter(self) -> str:
        return self.slot.name

    @property
    def lora(self) -> Lora | None:
        return getattr(self.module, self._attribute)

    def attach(self, lora: Lora | None) -> None:
        setattr(self.module, self._attribute, lora and lora.train(self.module.training))

    @property
    def sibling(self) -> Lora | None:
        """The LoRA of the experts' gate projection, if this site is the other half of that stack."""
        return getattr(self.module, "gate_proj", None) if self.is_routed and self.name == "up_proj" else None

    @property
    def a(self) -> Tensor:
        """Returns the site's A factor, which the experts' up projection may share with their gate projection."""
        owner = self.lora if self.lora and self.lora.a is not None else self.sibling
        assert isinstance(owner, Lora) and owner.a is not None
        return owner.a

    @property
    def weight(self) -> Tensor:
        return self.slot.tensor

    @property
    def rows(self) -> slice:
        """The outputs of `weight` that belong to this projection."""
        outputs = self.weight.shape[-2]
        if self.slot.attribute != "gate_up":
            return slice(0, outputs)
        return slice(0, outputs // 2) if self.name == "gate_proj" else slice(outputs // 2, outputs)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slot.shape

    def shapes(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the shapes of A and B."""
        *experts, _, inputs = self.shape
        return (*experts, rank, inputs), (*experts, self.rows.stop - self.rows.start, rank)

    @property
    def path(self) -> str:
        """Returns the name of the site's `Lora` module in the decoder."""
        return f"{self.parameter.rpartition('.')[0]}.{self._attribute}"

    @property
    def _attribute(self) -> str:
        return self.name if self.is_routed else "lora"


def sites(model: Decoder) -> Iterator[Site]:
    for path, sublayer in model.sublayers.items():
        found = [site for slot in slots(sublayer, path) for site in _sites_of(slot, sublayer.GROUP)]
        yield from sorted(found, key=lambda site: (*GROUPS, "gates").index(site.group))


def _sites_of(slot: Slot, group: str) -> list[Site]:
    if slot.role is Role.PROJECTION:
        return [Site(group, slot.name.split(".")[-2], slot)]
    if slot.role is Role.EXPERT:
        stacks = cast(Experts, slot.module).STACKS
        return [Site("experts", name, slot) for name, stack in stacks.items() if stack == slot.attribute]
    return [Site("gates", _GATES[slot.role], slot)] if slot.role in _GATES else []


def adapted(model: Decoder) -> list[Site]:
    return [site for site in sites(model) if site.lora]


def lora_scale(alpha: float, rank: int, rank_stabilized: bool) -> float:
    return alpha / (rank**0.5 if rank_stabilized else rank)


def add_lora(
    model: nn.Module,
    *,
    rank: int = 16,
    alpha: float = 32,
    dropout: float = 0.0,
    targets: Iterable[str] = GROUPS,
    expert_rank: int | None = None,
    rank_stabilized: bool = False,
    also_train: Iterable[str] = (),
) -> None:
    """Adds float32 LoRA factors in place and freezes everything else.

    A target is "attention" (any mixer), "mlp" (dense layers and shared experts), "experts" (the routed ones),
    "all-linear", or a projection's name such as "q_proj". "gate_proj", "up_proj" and "down_proj" include the routed
    experts. Those have `expert_rank`, if given. An update is scaled by `alpha` over its rank, or with
    `rank_stabilized` over the rank's square root. `also_train` may name "routers" and "embeddings", which then train
    whole, in float32.
    """
    decoder = unwrap(model)
    for name, value in {"rank": rank, "expert_rank": rank if expert_rank is None else expert_rank}.items():
        if not (isinstance(value, int) and 0 < value <= MOST_RANK):
            raise UsageError(f"LoRA's {name} must be a whole number from 1 to {MOST_RANK:,}, not {value!r}.")
    if not (isinstance(alpha, int | float) and alpha > 0):
        raise UsageError(f"LoRA's alpha must be above 0, not {alpha!r}.")
    if not (isinstance(dropout, int | float) and 0 <= dropout < 1):
        raise UsageError(f"LoRA's dropout must be at least 0 and below 1, not {dropout!r}.")
    if adapted(decoder):
        raise UsageError("The model already has LoRA. Train that, or call moezoo.merge_lora(model) first.")
    if not decoder.shard_added and any(type(parameter) is not nn.Parameter for parameter in decoder.parameters()):
        raise UsageError(
            "The model is already sharded, and FSDP would not see new weights. Call add_lora before fully_shard, or "
            "with mesh=, before the first forward pass."
        )
    chosen = _select(decoder, [targets] if isinstance(targets, str) else list(targets))
    whole = whole_parts(decoder, also_train)
    decoder.requires_grad_(False)
    train_whole(decoder, whole)
    for site in chosen:
        own_rank = (site.is_routed and expert_rank) or rank
        (a_shape, b_shape), scale = site.shapes(own_rank), lora_scale(alpha, own_rank, rank_stabilized)
        empty = partial(torch.empty, dtype=torch.float32, device=site.weight.device)
        lora = Lora(None if site.sibling else empty(a_shape), empty(b_shape), scale, dropout)
        if not lora.b.is_meta:
            lora.reset_parameters()
        site.attach(lora)
    if decoder.shard_added:
        # FSDP gathers a module's parameters when it is called, and the experts never call their factors.
        for module in dict.fromkeys(site.module if site.is_routed else site.lora for site in chosen):
            decoder.shard_added(cast(nn.Module, module))
        decoder.shard_added = None


def _select(model: Decoder, targets: list[str]) -> list[Site]:
    everything = [site for site in sites(model) if site.group != "gates"]  # only an adapter brings LoRA to those
    targets = [_PUBLISHED_NAMES.get(str(target), target) for target in targets]
    known = [*GROUPS, "all-linear", *dict.fromkeys(site.name for site in everything)]
    for target in targets:
        if target not in known:
            raise UsageError(f"This model has no LoRA target {target!r}. {suggest(str(target), known)}")

    def is_in_group(site: Site) -> bool:
        return site.name not in model.spec.unadapted and (site.group in targets or "all-linear" in targets)

    chosen = [site for site in everything if site.name in targets or is_in_group(site)]
    if not chosen:
        present = dict.fromkeys(site.group for site in everything)
        raise UsageError(f"The LoRA targets {targets} match nothing in this model. It has: {', '.join(present)}.")
    return chosen
