"""What trains in a frozen model: LoRA, some rows of a parameter (a patch), or a few whole parameters."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import cast

import torch
from torch import Tensor, nn

from moezoo.errors import UsageError, some, suggest
from moezoo.nn.decoder import Decoder, unwrap
from moezoo.nn.experts import Experts, TrainableRows, TunedExperts
from moezoo.nn.linear import Linear, Lora
from moezoo.nn.moe import Moe
from moezoo.nn.roles import ParamRef, Role, slots
from moezoo.recipe import MAX_RANK

GROUPS = ("attention", "mlp", "experts")
WHOLE_PARTS = ("routers", "embeddings")
_GATES = {Role.ROUTER: "gate", Role.GATE: "shared_expert_gate"}
_PUBLISHED_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_PUBLISHED_NAMES |= {"input_linear": "gate_up_proj", "output_linear": "down_proj"}
_disabled: list[nn.Module] = []  # the models within `disable_adapter`, which may nest


@dataclass(frozen=True)
class Site:
    """A projection that can take LoRA: one matrix, or one projection of all the routed experts of a layer."""

    group: str
    name: str  # as PEFT knows it, such as "q_proj"
    slot: ParamRef  # of its weight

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
    def layer(self) -> int | None:
        """The number of its block, if it is in one."""
        return int(self.parameter.split(".")[1]) if self.parameter.startswith("layers.") else None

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
    auxiliary = (slot for slot in slots(model) if slot.role is Role.AUXILIARY and isinstance(slot.module, Linear))
    yield from (Site("gates", slot.name.split(".")[-2], slot) for slot in auxiliary)


def _sites_of(slot: ParamRef, group: str) -> list[Site]:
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
    layers: Iterable[int] | int | None = None,
    expert_rank: int | None = None,
    rank_stabilized: bool = False,
    also_train: Iterable[str] = (),
) -> None:
    """Adds float32 LoRA factors in place and freezes everything else.

    A target is "attention" (any mixer), "mlp" (dense layers and shared experts), "experts" (the routed ones),
    "all-linear", or a projection's name such as "q_proj". "gate_proj", "up_proj" and "down_proj" include the routed
    experts. Those have `expert_rank`, if given. An update is scaled by `alpha` over its rank, or with
    `rank_stabilized` over the rank's square root. `also_train` may name "routers" and "embeddings", which then train
    whole, in float32. `layers` lists the blocks to adapt, from 0.
    """
    decoder = unwrap(model)
    for name, value in {"rank": rank, "expert_rank": rank if expert_rank is None else expert_rank}.items():
        if not (isinstance(value, int) and 0 < value <= MAX_RANK):
            raise UsageError(f"LoRA's {name} must be a whole number from 1 to {MAX_RANK:,}, not {value!r}.")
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
    chosen = chosen if layers is None else _in_layers(decoder, chosen, layers)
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


def _in_layers(model: Decoder, chosen: list[Site], layers: Iterable[int] | int) -> list[Site]:
    listed = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    for layer in listed:
        if isinstance(layer, bool | float) or layer not in range(len(model.layers)):
            raise UsageError(f"LoRA's layers has {layer!r}, but this model's blocks are 0 to {len(model.layers) - 1}.")
    if not (within := [site for site in chosen if site.layer in listed]):
        present = ", ".join(dict.fromkeys(str(site.layer) for site in chosen))
        raise UsageError(f"The LoRA targets match nothing in the layers {listed}. Choose from: {present}.")
    return within


def embedding_names(model: Decoder) -> list[str]:
    """Names the parameters that have a row for each token: the embedding, and the head unless it is tied."""
    return ["embed_tokens.weight", *["lm_head.weight"] * (model.lm_head is not None)]


def patch_names(model: Decoder) -> dict[str, str]:
    """Maps the name of each patched parameter to the name of the values that train in place of its rows."""
    names = {f"{table}.weight": f"patches.{table}.values" for table in model.patches}
    for path, moe in model.sublayers.items():
        if isinstance(moe, Moe) and moe.tuned:
            names |= {f"{path}.experts.{stack}": f"{path}.tuned.{stack}.values" for stack in moe.experts.stacks}
    return names


def patches(model: Decoder) -> dict[str, TrainableRows]:
    """Maps the name of each patched parameter to its patch."""
    return {name: attrgetter(values.removesuffix(".values"))(model) for name, values in patch_names(model).items()}


def add_patches(model: Decoder, rows: Mapping[str, Sequence[int]]) -> None:
    """Makes these rows of each named parameter train, in place of any that did."""
    named, layers = model.slots(), {id(moe.experts): layer for layer, moe in model.moes.items()}
    for name, ids in rows.items():
        if (slot := named[name]).role is Role.EXPERT:
            tune_experts(model, {layers[id(slot.module)]: ids})
        elif name not in model.trained_whole:
            model.patches[name.removesuffix(".weight")] = TrainableRows(slot.tensor, ids)


def tune_experts(model: Decoder, chosen: Mapping[int, Sequence[int]]) -> None:
    """Makes these experts of each layer train, in place of any that did."""
    for layer, ids in chosen.items():
        moe = model.moes[layer]
        moe.tuned = TunedExperts(moe.experts.stacks, ids)


def tuned_experts(model: Decoder) -> dict[int, list[int]]:
    return {layer: moe.tuned.down.ids for layer, moe in model.moes.items() if moe.tuned}


def whole_parts(model: Decoder, parts: Iterable[str]) -> list[str]:
    """Names the parameters that the values of `also_train` stand for."""
    names = []
    modules = [moe.router for moe in model.moes.values()]
    routers = [slot.name for slot in slots(model) if slot.module in modules and slot.role in (Role.ROUTER, Role.BIAS)]
    for part in [parts] if isinstance(parts, str) else parts:
        if part not in WHOLE_PARTS:
            raise UsageError(f"also_train cannot have {part!r}. {suggest(str(part), WHOLE_PARTS)}")
        if part == "routers" and not routers:
            raise UsageError("also_train has routers, but this model is dense. Leave them out.")
        names += embedding_names(model) if part == "embeddings" else routers
    if any(type(weight := model.get_parameter(n)) is not nn.Parameter and weight.itemsize < 4 for n in names):
        raise UsageError('A sharded weight cannot be widened for also_train. Load the model with dtype="float32".')
    return names


def train_whole(model: Decoder, names: Iterable[str]) -> None:
    """Makes these parameters of the base part of the adapter, and trainable in float32."""
    whole = dict.fromkeys([*model.trained_whole, *names])
    for name in list(whole):
        if isinstance(weight := attrgetter(name)(model), nn.Parameter):
            if weight.requires_grad_().dtype != torch.float32:
                weight.data = weight.data.float()
            # PEFT stores a module whole, and so a router's buffer with its weight.
            path = name.rpartition(".")[0]
            whole |= {slot.name: None for slot in slots(model.get_submodule(path), path) if slot.role is Role.STATE}
            if path in model.patches:
                del model.patches[path]
    model.trained_whole = list(whole)


@contextmanager
def disable_adapter(model: nn.Module) -> Iterator[None]:
    """Makes the model compute as its base does, until the block ends.

    It refuses a model whose base weights train in place, in a full fine-tune or through `also_train`.
    """
    decoder = unwrap(model)
    if decoder.trained_whole:
        raise UsageError(
            f"disable_adapter cannot undo also_train: the adapter has replaced {some(decoder.trained_whole)}, and the "
            "base's values are not kept. Train without also_train, or load the base as a second model."
        )
    if not (parts := list(_adapter_parts(decoder))) and decoder not in _disabled:
        raise UsageError(
            "The model has no adapter to disable, and a merge or a full fine-tune cannot be undone. Call "
            "moezoo.add_lora first, or load the base as a second model."
        )
    _disabled.append(decoder)
    try:
        with _without(parts):
            yield
    finally:
        _disabled.remove(decoder)


def without_lora(model: nn.Module) -> AbstractContextManager[None]:
    """Leaves out LoRA's factors alone, which changes no result while every B is zero."""
    return _without([each for each in _adapter_parts(model) if isinstance(each[-1], Lora)])


@contextmanager
def _without(parts: list[tuple[nn.Module, str, nn.Module]]) -> Iterator[None]:
    try:
        for owner, name, _ in parts:
            setattr(owner, name, None)
        yield
    finally:
        for owner, name, part in parts:
            setattr(owner, name, part.train(owner.training))


def _adapter_parts(module: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, Lora | TrainableRows | TunedExperts):
            yield module, name, child
        else:
            yield from _adapter_parts(child)
