"""Folds LoRA and patches into the base weights."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from moezoo.console import progress
from moezoo.errors import UsageError
from moezoo.nn.decoder import Decoder, unwrap
from moezoo.nn.lora import Site, adapted
from moezoo.nn.parts import patch_names, patches
from moezoo.weights.export import check_not_packed
from moezoo.weights.metadata import ModelMetadata
from moezoo.weights.rounding import rounded
from moezoo.weights.shards import local_rows, reshard, whole

Read = Callable[[str], Tensor]  # a whole parameter, by name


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
    decoder.requires_grad_(True)
    decoder.metadata = replace(decoder.metadata.with_tower_merged(), name=None, revision=None, digest=None)


def merged(model: Decoder, read: Read, metadata: ModelMetadata) -> Read:
    """Returns a reader that folds in any LoRA of `model`, which needs no other weights."""
    present = adapted(model)

    def read_merged(name: str) -> Tensor:
        weight = read(name)
        if weight.dtype != metadata.dtypes[name]:  # so that the sum is rounded only once, as it is written
            weight = weight.float()
        for site in present:
            if site.parameter == name:
                _fold(site, weight, slice(None))
        return weight

    return read_merged


def as_trained(model: Decoder, read_base: Read, read_trained: Read) -> Read:
    """Returns a reader of the base with the rows and tensors that `model` has trained. All else keeps its bits."""
    patched, values = patches(model), patch_names(model)

    def read(name: str) -> Tensor:
        if name in model.trained_whole:
            return read_trained(name)
        weight = read_base(name)
        if name in patched:
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32))  # it is rounded as it is written
            weight[patched[name].ids] = read_trained(values[name]).to(weight).view(-1, *weight.shape[1:])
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
