"""Reads an adapter in PEFT's format."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.errors import ModelError, some
from moezoo.hf.files import open_tensors
from moezoo.hf.hub import ADAPTER_CONFIG, Repository
from moezoo.hf.layout import EMBEDDING, HEAD, Layout, transformers_layout
from moezoo.hf.metadata import Tower, take_tower
from moezoo.hf.peft_names import (
    CHECK_IT,
    PREFIX,
    Pair,
    factor_keys,
    layout_to_write,
    layouts_to_read,
    module_names,
    stack_name,
    table_name,
    tokens_key,
)
from moezoo.hf.source import BASE_DIGEST_FILE, adapter_file
from moezoo.nn.decoder import Decoder
from moezoo.nn.linear import Lora
from moezoo.nn.lora import Site, add_patches, embedding_names, lora_scale, sites, train_whole

_MERGE_IN_PEFT = "Merge it into its base with PEFT, and load the result."
# Settings that are honoured, or that only say where factors were put or how they began. Any other must be off.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("peft_type", "bias", "init_lora_weights", "eva_config"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping", "peft_version"),
    *("megatron_core", "qalora_group_size"),
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others rewrite the base's weights
}


class Edit(NamedTuple):
    """Holds new values for some rows of a base's tensor, or for all of it."""

    rows: list[int] | None
    values: Tensor


def attach_adapter(
    model: Decoder, layouts: Sequence[Layout], repository: Repository, is_carried: Callable[[str], bool]
) -> tuple[dict[str, list[Edit]], Tower]:
    """Reads an adapter into a model that has no weights yet, and freezes the rest.

    Returns its edits to the base, and what it holds for a vision tower.
    """
    config = _read_config(repository)
    scale = _rank_and_scale(config, "")[1]
    with open_tensors(adapter_file(repository)) as file:
        tensors = {key: file.get_tensor(key).to(torch.float32, copy=True) for key in file.keys()}  # noqa: SIM118
    model.requires_grad_(False)
    tower = take_tower(tensors, is_carried, lambda module: _rank_and_scale(config, module)[1], repository.name)
    layouts = layouts_to_read(layouts, tensors)
    edits = _take_parts(model, layouts, repository.name, config, tensors)
    found = list(_unpack(model, layouts, repository.name, config, tensors))
    # A model has one rank for its routed experts and one for the rest. Ranks that are only padding could never learn.
    ranks = {True: 1, False: 1}
    for site, (a, b) in found:
        used = (a.any(dim=-1) | b.any(dim=-2)).reshape(-1, b.shape[-1]).any(dim=0).nonzero()
        ranks[site.is_routed] = max(ranks[site.is_routed], int(used.max()) + 1 if len(used) else 0)
    for site, (a, b) in found:
        rank = ranks[site.is_routed]
        gain = max(ranks.values()) / rank  # as add_lora has it, with one alpha for both
        a, b = F.pad(a, (0, 0, 0, rank - b.shape[-1])), F.pad(b, (0, rank - b.shape[-1])) / gain
        gate = site.sibling
        shares_a = isinstance(gate, Lora) and gate.a is not None and torch.equal(gate.a, a)
        if a.any() or b.any():
            site.attach(Lora(None if shares_a else a.contiguous(), b.contiguous(), scale * gain))
    return edits, tower


def fits_base(adapter: Repository, weights_digest: str) -> bool:
    """Tells whether the adapter was trained on these weights, or does not record its base's."""
    return not adapter.has(BASE_DIGEST_FILE) or adapter.json(BASE_DIGEST_FILE).get("weights_digest") == weights_digest


def _read_config(repository: Repository) -> dict[str, Any]:
    config = repository.json(ADAPTER_CONFIG)
    for key, value in config.items():
        if (value and key not in _UNDERSTOOD) or value not in _CHOICES.get(key, (value,)):
            raise ModelError(
                f"The adapter {repository.name} sets {key} = {value!r}, which is not implemented. {_MERGE_IN_PEFT}"
            )
    try:
        patterns = [dict(config.get(key) or {}) for key in ("rank_pattern", "alpha_pattern")]
        for key in (*patterns[0], *patterns[1]):
            re.compile(key)
    except (TypeError, ValueError, re.error) as error:
        raise ModelError(f"{ADAPTER_CONFIG} of {repository.name} has a pattern that is not valid: {error}.") from error
    ranks, alphas = [config.get("r"), *patterns[0].values()], [config.get("lora_alpha"), *patterns[1].values()]
    if not all(isinstance(r, int) and r > 0 for r in ranks) or not all(
        isinstance(a, int | float) and a for a in alphas
    ):
        raise ModelError(f"{ADAPTER_CONFIG} of {repository.name} needs a rank r and a lora_alpha, both numbers.")
    return config


def _rank_and_scale(config: dict[str, Any], target: str) -> tuple[int, float]:
    def setting(patterns: str, general: str) -> Any:
        listed = (config.get(patterns) or {}).items() if target else ()
        return next((value for key, value in listed if re.fullmatch(rf"(.*\.)?({key})", target)), config[general])

    rank, alpha = setting("rank_pattern", "r"), setting("alpha_pattern", "lora_alpha")
    return rank, lora_scale(alpha, rank, bool(config.get("use_rslora")))


def _unpack(
    model: Decoder, layouts: Sequence[Layout], name: str, config: dict[str, Any], tensors: dict[str, Tensor]
) -> Iterator[tuple[Site, Pair]]:
    layout, in_memory, used = layouts[0], transformers_layout(layouts), set[str]()
    stack_suffixes = tuple(f".{target}" for target in config.get("target_parameters") or ())
    # A plain list of targets says which factors must be there. With a pattern or exclusions, the file decides.
    listed, layers = config.get("target_modules"), config.get("layers_to_transform")
    layers = layers if isinstance(layers, list) else [] if layers is None else [layers]
    narrowed = config.get("layers_pattern") not in (None, "layers", ["layers"]) or config.get("exclude_modules")
    suffixes = tuple(f".{target}" for target in listed) if isinstance(listed, list) and not narrowed else ()

    def take(module: str, target: str, shapes: Callable[[int], tuple[tuple[int, ...], ...]]) -> Pair:
        """Returns a module's factors, with B at the adapter's general scale. PEFT's patterns match `target`."""
        rank, scale = _rank_and_scale(config, target)
        for key, shape in zip(factor_keys(module), shapes(rank), strict=True):
            if key not in tensors:
                raise ModelError(f"The adapter {name} lacks {key}. {CHECK_IT}")
            if tensors[key].shape != shape:
                raise ModelError(f"{name}: {key} has shape {list(tensors[key].shape)}, not {list(shape)}. {CHECK_IT}")
        used.update(keys := factor_keys(module))
        return tensors[keys[0]], tensors[keys[1]] * (scale / _rank_and_scale(config, "")[1])

    for site in sites(model):
        modules, routed = module_names(site, layout), site.is_routed
        if not routed and factor_keys((own := module_names(site, in_memory))[0])[0] in tensors:
            is_parameter = f".{own[0]}.weight".endswith(stack_suffixes)
            yield site, take(own[0], f"{own[0]}.weight" if is_parameter else own[0], site.shapes)
            continue
        stored = any(key in tensors for module in modules for key in factor_keys(module))
        targets = [in_memory.in_moe(site.parameter, in_memory.stack(stack)) for stack in ("gate_up", "down")]
        stacks = [f".{target}".endswith(stack_suffixes) for target in targets]
        only_stacked = stack_suffixes or layout_to_write(layouts).stacked
        is_listed = f".{modules[0]}".endswith(suffixes) and (not layers or site.layer in layers)
        due = stored or (is_listed and not (routed and only_stacked))
        if due and not routed:
            yield site, take(modules[0], modules[0], site.shapes)
        elif due:
            pairs = [take(module, module, partial(_shapes_of_one, site)) for module in modules]
            if len({a.shape for a, _ in pairs}) > 1:
                raise ModelError(f"The experts of {name} differ in their ranks, which is not implemented.")
            yield site, (torch.stack([a for a, _ in pairs]), torch.stack([b for _, b in pairs]))
        elif routed and stacks[is_down := site.name == "down_proj"]:
            experts, outputs, inputs = site.shape
            a, b = take(stack_name(site, in_memory, all(stacks)), targets[is_down], partial(_shapes_of_stack, site))
            b = in_memory.outputs(site.slot.attribute).decode(b.view(outputs, -1, experts).permute(2, 0, 1))
            yield site, (a.view(experts, -1, inputs), b[:, site.rows])
    if unused := tensors.keys() - used:
        on_tables = all(re.search(r"\.(lm_head|embed_tokens|embeddings)\.", key) for key in unused)
        advice = f"LoRA on the embedding or the head is not implemented. {_MERGE_IN_PEFT}" if on_tables else CHECK_IT
        raise ModelError(f"The model has no place for {some(unused)} of the adapter {name}. {advice}")
    if not used:
        raise ModelError(f"The adapter {name} holds no tensors of LoRA for the text model. {CHECK_IT}")


def _shapes_of_one(site: Site, rank: int) -> tuple[tuple[int, ...], ...]:
    return tuple(shape[1:] for shape in site.shapes(rank))


def _shapes_of_stack(site: Site, rank: int) -> tuple[tuple[int, ...], ...]:
    experts, outputs, inputs = site.shape
    return (experts * rank, inputs), (outputs, rank * experts)


def _take_parts(
    model: Decoder, layouts: Sequence[Layout], name: str, config: dict[str, Any], tensors: dict[str, Tensor]
) -> dict[str, list[Edit]]:
    """Takes whole modules and trained tokens out of `tensors`, and makes room for them in a model without weights."""
    parameters = [name for name, slot in model.slots().items() if not slot.role.is_by_expert]
    places = {PREFIX + layout.key(each): each for layout in layouts for each in (*parameters, HEAD)}
    for key in [key for key in tensors if re.search(r"\.(modules_to_save|original_module)\.", key)]:
        del tensors[key]  # copies, which PEFT adds to a table that was resized
    plain = {key: re.sub(r"\.(token_adapter\.)?base_layer\.", ".", key) for key in tensors}
    whole = {places[plain[key]]: tensors.pop(key) for key in plain if plain[key] in places}
    saved = tuple(f".{module}" for module in config.get("modules_to_save") or ())
    for key, parameter in places.items():
        if key.rpartition(".")[0].endswith(saved) and parameter in parameters and parameter not in whole:
            raise ModelError(f"The adapter {name} lacks {key}, which its modules_to_save lists. {CHECK_IT}")
    if model.spec.tied_head and whole.keys() & {EMBEDDING, HEAD}:
        head, embedding = whole.pop(HEAD, None), whole.get(EMBEDDING)
        if embedding is None or not (config.get("ensure_weight_tying") if head is None else head.equal(embedding)):
            raise ModelError(f"The adapter {name} unties the head from the embedding, which is not implemented.")
    edits = {parameter: [Edit(None, values)] for parameter, values in whole.items()}
    rows = _token_rows(model, transformers_layout(layouts), name, config, tensors)
    sizes = {len(whole[table]) if table in whole else model.spec.vocab_size for table in embedding_names(model)}
    model.resize(max([*sizes, *(max(edit.rows or [0]) + 1 for edit in rows.values())]))
    for parameter, values in whole.items():
        if values.shape != (shape := model.state_dict()[parameter].shape):
            raise ModelError(f"{name}: its {parameter} has shape {list(values.shape)}, not {list(shape)}. {CHECK_IT}")
    train_whole(model, whole)
    add_patches(model, {table: edit.rows or () for table, edit in rows.items()})
    for table, edit in rows.items():
        edits.setdefault(table, []).append(edit)
    return edits


def _token_rows(
    model: Decoder, layout: Layout, name: str, config: dict[str, Any], tensors: dict[str, Tensor]
) -> dict[str, Edit]:
    listed = config.get("trainable_token_indices") or {}
    if model.spec.tied_head:
        tensors.pop(tokens_key(HEAD, layout), None)  # a copy of the embedding's
    rows, embedding = {}, table_name(EMBEDDING, layout)
    for module, ids in (listed if isinstance(listed, dict) else {embedding: listed}).items():
        table = {embedding: EMBEDDING, "lm_head": HEAD}.get(module.rpartition(".")[2], "")
        is_tied_copy = table == HEAD and model.spec.tied_head and ids == listed.get(embedding)
        if is_tied_copy:
            continue
        if table not in embedding_names(model) or not (
            isinstance(ids, list) and all(type(i) is int and i >= 0 for i in ids)
        ):
            raise ModelError(
                f"The trainable_token_indices of {name} for {module} are not implemented. {_MERGE_IN_PEFT}"
            )
        values = tensors.pop(key := tokens_key(table, layout), None)
        if values is None or values.shape != (len(ids), model.spec.hidden_size):
            raise ModelError(f"The adapter {name} lacks {key} with {len(ids)} rows of the model's size. {CHECK_IT}")
        rows[table] = Edit(ids, values)
    return rows
