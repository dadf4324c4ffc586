"""Writes an adapter in PEFT's format, or merges it into the base's weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.console import progress
from moezoo.distributed.sync import gather, local_rows, on_rank_zero, reshard, whole
from moezoo.errors import UsageError
from moezoo.hf.folder import result_folder, write_files, write_tensors
from moezoo.hf.hub import ADAPTER_CONFIG, json_bytes
from moezoo.hf.layout import ALL_ROWS, EMBEDDING, HEAD, Layout, transformers_layout
from moezoo.hf.metadata import ModelMetadata, adapted_modules, pack_tower, tower_rank, whole_tensors
from moezoo.hf.peft_names import (
    PREFIX,
    Pair,
    factor_keys,
    layout_to_write,
    module_names,
    stack_name,
    table_name,
    tokens_key,
)
from moezoo.hf.source import ADAPTER_FILES, BASE_DIGEST_FILE, PACKED_BASE_FILE, Name
from moezoo.hf.tensors import rounded
from moezoo.hf.write import ExportOptions, check_not_packed, check_saveable, companion_files
from moezoo.nn.decoder import Decoder, unwrap
from moezoo.nn.lora import Site, adapted, patch_names, patches, sites
from moezoo.nn.roles import Role

Read = Callable[[str], Tensor]  # a whole parameter, by name


class ReadRows(Protocol):
    def __call__(self, name: str, rows: slice = ALL_ROWS, /) -> Tensor:
        """Returns a parameter, or some of its first dimension."""


def save_adapter(model: nn.Module, folder: Name, *, overwrite: bool = False) -> None:
    """Writes the model's LoRA factors for PEFT, with the tokenizer. With several ranks, every rank calls this."""
    decoder = unwrap(model)
    check_saveable(decoder)
    write_adapter(decoder, decoder.metadata, partial(gather, decoder), ExportOptions(folder, overwrite=overwrite))


def write_adapter(decoder: Decoder, metadata: ModelMetadata, read: Read, options: ExportOptions) -> None:
    """Writes an adapter without reading the base's weights. `read` gives what was trained beside LoRA."""
    options.check_fits_adapter()
    if not (present := adapted(decoder)):
        raise UsageError("The model has no LoRA. Call moezoo.add_lora first, or save it with moezoo.save_pretrained.")
    # One rank and one scale, which every reader takes: lower ranks are padded, and other scales go into B.
    widest = max((site.lora for site in present if site.lora), key=lambda lora: lora.b.shape[-1])
    tower, layouts = metadata.tower if metadata.carried else {}, metadata.layouts
    rank, scale = max(widest.b.shape[-1], tower_rank(tower)), widest.scale
    if not tower:  # one that has it fits only the class that has the tower
        layouts = tuple(replace(each, prefix=each.causal_prefix or each.prefix) for each in layouts)
    layout, in_memory = layout_to_write(layouts), transformers_layout(layouts)
    if layout.stacked:  # gate and up are one matrix there, so two As lie side by side
        rank = max([rank, *(2 * site.a.shape[-2] for site in present if _is_apart_from_gate(site))])
    written, targets = _targets(decoder, layout, in_memory, present, has_tower=bool(tower))
    part_settings, parts = _pack_parts(decoder, in_memory, read)
    targets["target_modules"] += adapted_modules(tower)
    if saved := {key.rpartition(".")[0] for key in whole_tensors(tower)}:
        part_settings["modules_to_save"] = sorted(saved.union(part_settings.get("modules_to_save", ())))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": metadata.name,
        "revision": metadata.revision,
        "r": rank,
        "lora_alpha": round(alpha) if (alpha := round(scale * rank, 10)) % 1 == 0 else alpha,
        "lora_dropout": 0.0,  # PEFT refuses dropout on stacked experts
        "bias": "none",
        "inference_mode": True,
        **targets,
        **part_settings,
    }
    pairs = _pack(written, layout, in_memory, rank, scale)
    factors = (each for module, pair in pairs for each in zip(factor_keys(module), pair, strict=True))
    everything = chain(factors, parts, pack_tower(tower, rank, scale))

    files = companion_files(metadata.without_file(PACKED_BASE_FILE))

    def write() -> None:
        with result_folder(options.output, options.overwrite) as staging:
            tensors = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in everything}
            write_tensors(staging / ADAPTER_FILES[0], tensors)
            write_files(staging, {**files, ADAPTER_CONFIG: json_bytes(config)})
            if metadata.digest:
                write_files(staging, {BASE_DIGEST_FILE: json_bytes({"weights_digest": metadata.digest})})

    on_rank_zero(write, lockstep=everything)


def _targets(
    model: Decoder, layout: Layout, in_memory: Layout, present: list[Site], *, has_tower: bool
) -> tuple[list[Site], dict[str, list[Any]]]:
    """Returns the sites to write and PEFT's target lists. A matched site without LoRA is written as zeros."""
    everything, layers = list(sites(model)), {site.layer for site in present}
    kinds = {(site.group, site.name) for site in present}
    skips_layers = any(site.layer not in layers and (site.group, site.name) in kinds for site in everything)
    narrow = skips_layers and None not in layers and not has_tower  # PEFT would count a tower's blocks as layers too
    routed = any(site.is_routed for site in present)
    qualify = (narrow or not routed) and any(site.is_routed for site in everything)  # or "up_proj" would match experts

    def is_parameter(site: Site) -> bool:  # in transformers 5, a router is no linear layer
        return bool(layout.stacked) if site.is_routed else site.slot.role is Role.ROUTER

    def targets(site: Site) -> set[str]:
        """PEFT's `layers_to_transform` does not hold for parameters, so their names must say the layer."""
        if site.is_routed and layout.stacked:
            stack = in_memory.stack(site.slot.attribute)
            return {_from_layer(in_memory.in_moe(site.parameter, stack)) if narrow else stack}
        if site.is_routed and narrow:  # each expert for transformers 4, and for 5 what PEFT renames to the stack
            stack = in_memory.in_moe(site.parameter, f"experts.{layout.projection(site.name)}")
            return {_from_layer(stack), *(".".join(name.split(".")[-3:]) for name in module_names(site, layout))}
        if site.is_routed:
            return {layout.projection(site.name)}
        if is_parameter(site):
            key = in_memory.key(site.parameter)
            return {_from_layer(key) if narrow else ".".join(key.split(".")[-3:])}
        path = module_names(site, layout)[0].split(".")
        return {".".join(path if layout.whole_targets else path[-2 if qualify and site.group == "mlp" else -1 :])}

    allowed = [site for site in everything if site.layer in layers or not narrow]
    # Serving engines want all three projections of an expert or none.
    needed = [site for site in allowed if site.lora or (routed and site.is_routed)]
    names = {name for site in needed for name in targets(site)}
    parameters = {name for site in filter(is_parameter, needed) for name in targets(site)}
    lists: dict[str, list[Any]] = {"target_modules": sorted(names - parameters)}
    lists |= {"target_parameters": sorted(parameters)} if parameters else {}
    lists |= {"layers_to_transform": sorted(layers, key=lambda n: n or 0)} if narrow and names - parameters else {}
    return [site for site in allowed if targets(site) <= names], lists


def _from_layer(key: str) -> str:
    return key[key.index("layers.") :]


def _is_apart_from_gate(site: Site) -> bool:
    """Returns whether a site is the experts' up projection, with an A of its own beside the gate's."""
    return site.sibling is not None and site.lora is not None and site.lora.a is not None


def _pack(
    written: list[Site], layout: Layout, in_memory: Layout, rank: int, scale: float
) -> Iterator[tuple[str, Pair]]:
    def factors(site: Site) -> Pair:
        if site.lora is None:
            a_shape, b_shape = site.shapes(rank)
            return torch.zeros(a_shape), torch.zeros(b_shape)
        a, b, missing = whole(site.a).float().cpu(), whole(site.lora.b).float().cpu(), rank - site.lora.b.shape[-1]
        return F.pad(a, (0, 0, 0, missing)), F.pad(b * (site.lora.scale / scale), (0, missing))

    remaining = iter(written)
    for site in remaining:
        a, b = factors(site)
        if not site.is_routed:
            yield module_names(site, in_memory if site.slot.role is Role.ROUTER else layout)[0], (a, b)
        elif not layout.stacked:
            yield from zip(module_names(site, layout), zip(a, b, strict=True), strict=True)
        else:
            if site.name == "gate_proj":
                up_a, up_b = factors(up := next(remaining))
                if _is_apart_from_gate(up):
                    a, up_b = a + up_a.roll(up.a.shape[-2], dims=1), up_b.roll(up.a.shape[-2], dims=2)
                a, b = a if site.lora else up_a, torch.cat([b, up_b], dim=1)
            b = layout.outputs(site.slot.attribute).encode(b)
            yield stack_name(site, layout, nested=True), (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1))


def _pack_parts(model: Decoder, layout: Layout, read: Read) -> tuple[dict[str, Any], Iterator[tuple[str, Tensor]]]:
    """Returns the adapter config's settings for whole modules and trained tokens, and their tensors."""
    whole = {name: name for name in model.trained_whole}
    if EMBEDDING in whole and model.spec.tied_head:
        whole[HEAD] = EMBEDDING  # PEFT makes a copy of each module, which undoes the tie
    config: dict[str, Any] = {}
    modules = {name: layout.key(name).rpartition(".")[0] for name in whole}
    if saved := {module for name, module in modules.items() if name.endswith(".weight")}:
        config["modules_to_save"] = sorted(saved)
    if rows := {table_name(name, layout): patch.ids for name, patch in patches(model).items()}:
        config["trainable_token_indices"] = rows
    stored = {PREFIX + layout.key(name): source for name, source in whole.items() if modules[name] in saved}
    stored |= {tokens_key(name, layout): values for name, values in patch_names(model).items()}
    return config, ((key, read(name).to("cpu", torch.float32)) for key, name in stored.items())


@torch.no_grad()
def merge_lora(model: nn.Module) -> None:
    """Adds each `scale * B @ A` to its weight in place, and removes the factors.

    The sum is taken in float32, and rounded stochastically to a 16-bit weight, the same way each time.
    """
    decoder = unwrap(model)
    reshard(decoder)
    if not (present := adapted(decoder)):
        raise UsageError("The model has no LoRA to merge. Call moezoo.add_lora, or load it with adapter=...")
    check_not_packed(decoder)
    with progress("merging", len(present)) as advance:
        for site in present:
            _fold(site, *local_rows(site.weight))
            advance(1)
    for name, patch in patches(decoder).items():
        table, rows = local_rows(decoder.get_parameter(name))
        for token, row in zip(patch.ids, rounded(whole(patch.values), table.dtype, name), strict=True):
            if rows.start <= token < rows.stop:
                table[token - rows.start] = row
    for site in present:
        site.attach(None)
    dtype, weights = decoder.weights_dtype, dict(decoder.named_parameters())
    for name in decoder.trained_whole:  # back from float32, but for a router that is stored so
        if type(weights.get(name)) is nn.Parameter and name not in decoder.metadata.always_float32:
            weights[name].data = rounded(weights[name].data, dtype, 0, name, 0)  # with the noise of an export
    if decoder.embed_tokens.weight.dtype != dtype:  # a sharded one stays as wide as it is
        decoder.compute_dtype = decoder.compute_dtype or dtype
    decoder.patches.clear()
    decoder.trained_whole = []
    decoder.train_all()
    decoder.metadata = replace(decoder.metadata.with_tower_merged(), name=None, revision=None, digest=None)


def merged(model: Decoder, read: ReadRows, metadata: ModelMetadata) -> ReadRows:
    """Returns a reader that folds in any LoRA of `model`, which needs no other weights."""
    present = adapted(model)

    def read_merged(name: str, rows: slice = ALL_ROWS) -> Tensor:
        weight = read(name, rows)
        if weight.dtype != metadata.dtypes[name]:  # so that the sum is rounded only once, as it is written
            weight = weight.float()
        for site in present:
            if site.parameter == name:
                _fold(site, weight, rows)
        return weight

    return read_merged


def as_trained(model: Decoder, read_base: ReadRows, read_trained: Read) -> ReadRows:
    """Returns a reader of the base with the rows and tensors that `model` has trained. All else keeps its bits."""
    patched, values = patches(model), patch_names(model)

    def read(name: str, rows: slice = ALL_ROWS) -> Tensor:
        if name in model.trained_whole:
            return read_trained(name)[rows]
        weight = read_base(name, rows)
        if name in patched:
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32))  # it is rounded as it is written
            ids_N = torch.tensor(patched[name].ids) - (rows.start or 0)
            is_read_N = (ids_N >= 0) & (ids_N < len(weight))
            trained = read_trained(values[name]).cpu().view(-1, *weight.shape[1:])
            weight[ids_N[is_read_N]] = trained[is_read_N].to(weight)
        return weight

    return read


@torch.no_grad()
def _fold(site: Site, weight: Tensor, rows: slice) -> None:
    """Adds a site's LoRA to `weight`, which holds these rows of the site's parameter."""
    assert site.lora is not None
    a, b = whole(site.a).float(), whole(site.lora.b).float()[rows]
    # One expert at a time keeps the float32 copy small.
    matrices = zip(weight[:, site.rows], a[rows], b, strict=True) if site.is_routed else [(weight, a, b)]
    for first, (matrix, a, b) in enumerate(matrices, rows.start or 0):
        matrix.copy_(rounded(torch.addmm(matrix.float(), b, a, alpha=site.lora.scale), weight.dtype, site.path, first))
