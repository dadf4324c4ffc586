"""The names that PEFT gives to LoRA's factors.

Routed experts come in two forms. The per-expert form has a pair of factors for each expert and projection. The stacked
form has a pair for all of a layer's gate/up and another for all of its down; a family stored stacked is written so.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moezoo.errors import ModelError
from moezoo.hf.layout import Layout, transformers_layout
from moezoo.nn.decoder import Decoder
from moezoo.nn.lora import Site, add_patches, embedding_names, patch_names, patches, train_whole

PREFIX = "base_model.model."
CHECK_IT = "Check that the adapter is whole and was trained on this base model."
MERGE_IN_PEFT = "Merge it into its base with PEFT, and load the result."

Pair = tuple[Tensor, Tensor]


def factor_keys(module: str) -> tuple[str, str]:
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


def layout_to_write(layouts: Sequence[Layout]) -> Layout:
    """Returns the published layout, which serving engines read, unless PEFT cannot."""
    return layouts[0] if layouts[0].has_per_expert_adapters else transformers_layout(layouts)


def layouts_to_read(layouts: Sequence[Layout], keys: Collection[str]) -> list[Layout]:
    """Returns the layouts under the prefix that an adapter's keys have, of those that the family knows."""
    known = (each.prefix for each in layouts if any(key.startswith(f"{PREFIX}{each.prefix}layers.") for key in keys))
    prefix = next(known, layouts[0].prefix)
    return [replace(layout, prefix=prefix) for layout in layouts]


def module_names(site: Site, layout: Layout) -> list[str]:
    """Returns PEFT's module name for a site, or one for each expert if it is routed."""
    if not site.is_routed:
        return [layout.key(site.parameter).removesuffix(".weight")]
    experts, projection = layout.in_moe(site.parameter, "experts"), layout.projection(site.name)
    return [f"{experts}.{e}.{projection}" for e in range(len(site.weight))]


def stack_name(site: Site, layout: Layout, nested: bool) -> str:
    """Returns PEFT's module name for stacked experts, which it wraps once for each stack, gate/up innermost."""
    inner = nested and site.name != "down_proj"
    return layout.in_moe(site.parameter, "experts.base_layer" if inner else "experts")


# Reads and writes what an adapter holds beside LoRA: PEFT's `modules_to_save` and its trainable tokens.


_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class Edit(NamedTuple):
    """Holds new values for some rows of a base's tensor, or for all of it."""

    rows: list[int] | None
    values: Tensor


def pack_parts(
    model: Decoder, layout: Layout, read: Callable[[str], Tensor]
) -> tuple[dict[str, Any], Iterator[tuple[str, Tensor]]]:
    """Returns the adapter config's settings for whole modules and trained tokens, and their tensors."""
    whole = {name: name for name in model.trained_whole}
    if _EMBEDDING in whole and model.spec.tied_head:
        whole[_HEAD] = _EMBEDDING  # PEFT makes a copy of each module, which undoes the tie
    config: dict[str, Any] = {}
    modules = {name: layout.key(name).rpartition(".")[0] for name in whole}
    if saved := {module for name, module in modules.items() if name.endswith(".weight")}:
        config["modules_to_save"] = sorted(saved)
    if rows := {_table_name(name, layout): patch.ids for name, patch in patches(model).items()}:
        config["trainable_token_indices"] = rows
    stored = {PREFIX + layout.key(name): source for name, source in whole.items() if modules[name] in saved}
    stored |= {_tokens_key(name, layout): values for name, values in patch_names(model).items()}
    return config, ((key, read(name).to("cpu", torch.float32)) for key, name in stored.items())


def take_parts(
    model: Decoder, layouts: Sequence[Layout], name: str, config: dict[str, Any], tensors: dict[str, Tensor]
) -> dict[str, list[Edit]]:
    """Takes whole modules and trained tokens out of `tensors`, and makes room for them in a model without weights."""
    parameters = [name for name, slot in model.slots().items() if not slot.role.is_by_expert]
    places = {PREFIX + layout.key(each): each for layout in layouts for each in (*parameters, _HEAD)}
    for key in [key for key in tensors if re.search(r"\.(modules_to_save|original_module)\.", key)]:
        del tensors[key]  # copies, which PEFT adds to a table that was resized
    plain = {key: re.sub(r"\.(token_adapter\.)?base_layer\.", ".", key) for key in tensors}
    whole = {places[plain[key]]: tensors.pop(key) for key in plain if plain[key] in places}
    saved = tuple(f".{module}" for module in config.get("modules_to_save") or ())
    for key, parameter in places.items():
        if key.rpartition(".")[0].endswith(saved) and parameter in parameters and parameter not in whole:
            raise ModelError(f"The adapter {name} lacks {key}, which its modules_to_save lists. {CHECK_IT}")
    if model.spec.tied_head and whole.keys() & {_EMBEDDING, _HEAD}:
        head, embedding = whole.pop(_HEAD, None), whole.get(_EMBEDDING)
        if embedding is None or not (config.get("ensure_weight_tying") if head is None else head.equal(embedding)):
            raise ModelError(f"The adapter {name} unties the head from the embedding, which is not implemented.")
    edits = {parameter: [Edit(None, values)] for parameter, values in whole.items()}
    rows = _token_rows(model, layouts[0], name, config, tensors)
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
        tensors.pop(_tokens_key(_HEAD, layout), None)  # a copy of the embedding's
    rows, embedding = {}, _table_name(_EMBEDDING, layout)
    for module, ids in (listed if isinstance(listed, dict) else {embedding: listed}).items():
        table = {embedding: _EMBEDDING, "lm_head": _HEAD}.get(module.rpartition(".")[2], "")
        is_tied_copy = table == _HEAD and model.spec.tied_head and ids == listed.get(embedding)
        if is_tied_copy:
            continue
        if table not in embedding_names(model) or not (
            isinstance(ids, list) and all(type(i) is int and i >= 0 for i in ids)
        ):
            raise ModelError(f"The trainable_token_indices of {name} for {module} are not implemented. {MERGE_IN_PEFT}")
        values = tensors.pop(key := _tokens_key(table, layout), None)
        if values is None or values.shape != (len(ids), model.spec.hidden_size):
            raise ModelError(f"The adapter {name} lacks {key} with {len(ids)} rows of the model's size. {CHECK_IT}")
        rows[table] = Edit(ids, values)
    return rows


def _table_name(table: str, layout: Layout) -> str:
    return layout.key(table).split(".")[-2]


def _tokens_key(table: str, layout: Layout) -> str:
    return f"{PREFIX}{layout.key(table).removesuffix('.weight')}.token_adapter.trainable_tokens_delta"
