"""Folding LoRA into the base weights."""

from dataclasses import replace

import torch
from torch import nn

from moezoo.errors import UsageError
from moezoo.nn.decoder import unwrap
from moezoo.nn.lora import adapted
from moezoo.weights.shards import local_rows, reshard, whole


@torch.no_grad()
def merge_lora(model: nn.Module) -> None:
    """Adds each `scale * B @ A` to its weight in float32, in place, and removes the factors."""
    decoder = unwrap(model)
    reshard(decoder)
    if not (present := adapted(decoder)):
        raise UsageError("The model has no LoRA to merge. Call moezoo.add_lora, or load it with adapter=...")
    for site in present:
        assert site.lora is not None
        weight, mine = local_rows(site.weight)
        a, b = whole(site.a).float(), whole(site.lora.b).float()[mine]
        # One expert at a time keeps the float32 copy small.
        matrices = zip(weight[:, site.rows], a[mine], b, strict=True) if weight.ndim == 3 else [(weight, a, b)]
        for matrix, a, b in matrices:
            matrix.copy_(torch.addmm(matrix.float(), b, a, alpha=site.lora.scale))
    for site in present:
        site.attach(None)
    decoder.requires_grad_(True)
    decoder.origin = replace(decoder.origin, name=None, revision=None)
