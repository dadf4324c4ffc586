"""Folding LoRA and patches into the base weights."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from moezoo.errors import UsageError
from moezoo.nn.decoder import Decoder, unwrap
from moezoo.nn.lora import Site, adapted
from moezoo.nn.parts import patches, values_name
from moezoo.weights.dtypes import keeps_float32
from moezoo.weights.export import check_not_packed
from moezoo.weights.shards import local_rows, reshard, whole

Read = Callable[[str], Tensor]  # a whole parameter, by name


@torch.no_grad()
def merge_lora(model: nn.Module) -> None:
    """Adds each `scale * B @ A` to its weight in float32, in place, and removes the factors."""
    decoder = unwrap(model)
    reshard(decoder)
    if not (present := adapted(decoder)):
        raise UsageError("The model has no LoRA to merge. Call moezoo.add_lora, or load it with adapter=...")
    check_not_packed(decoder)
    for site in present:
        _fold(site, *local_rows(site.weight))
    for name, patch in patches(decoder).items():
        table, rows = local_rows(decoder.get_parameter(name))
        for token, row in zip(patch.ids, whole(patch.values), strict=True):
            if rows.start <= token < rows.stop:
                table[token - rows.start] = row
    for site in present:
        site.attach(None)
    dtype, weights = decoder.weights_dtype, dict(decoder.named_parameters())
    for name in decoder.replaced:  # back from float32, but for a router that is stored so
        if type(weights.get(name)) is nn.Parameter and not keeps_float32(name, decoder.origin.dtypes[name]):
            weights[name].data = weights[name].data.to(dtype)
    if decoder.embed_tokens.weight.dtype != dtype:  # a sharded one stays as wide as it is
        decoder.compute_dtype = decoder.compute_dtype or dtype
    decoder.patches.clear()
    decoder.replaced = []
    decoder.requires_grad_(True)
    decoder.origin = replace(decoder.origin, name=None, revision=None)


def merged(model: Decoder, read: Read) -> Read:
    """With any LoRA of `model` folded in. The model needs no other weights."""
    present = adapted(model)

    def read_merged(name: str) -> Tensor:
        weight = read(name)
        for site in present:
            if site.parameter == name:
                _fold(site, weight, slice(None))
        return weight

    return read_merged


def as_trained(model: Decoder, read_base: Read, read_trained: Read) -> Read:
    """The base, with what `model` has trained of it: some rows, or whole tensors. All else keeps its bits."""
    patched = patches(model)

    def read(name: str) -> Tensor:
        if name in model.replaced:
            return read_trained(name)
        weight = read_base(name)
        if name in patched:
            weight[patched[name].ids] = read_trained(values_name(name)).to(weight).view(-1, *weight.shape[1:])
        return weight

    return read


@torch.no_grad()
def _fold(site: Site, weight: Tensor, rows: slice) -> None:
    """`weight` is these rows of the site's."""
    assert site.lora is not None
    a, b = whole(site.a).float(), whole(site.lora.b).float()[rows]
    # One expert at a time keeps the float32 copy small.
    matrices = zip(weight[:, site.rows], a[rows], b, strict=True) if weight.ndim == 3 else [(weight, a, b)]
    for matrix, a, b in matrices:
        matrix.copy_(torch.addmm(matrix.float(), b, a, alpha=site.lora.scale))
