"""Writes a checkpoint of random weights, however large, with little memory."""

import json
import math
from pathlib import Path
from typing import Any

import torch

from moezoo.loading.blueprint import Blueprint
from moezoo.weights.export import ExportOptions, write_model
from moezoo.weights.source import Source

_DRAWN = 2**24 + 43  # values, which are then repeated; a prime, so that no two rows are alike


def write_random_model(config: dict[str, Any], folder: Path) -> None:
    (source := folder.with_name(f"{folder.name}-config")).mkdir()
    (source / "config.json").write_text(json.dumps(config))
    blueprint, generator = Blueprint(Source(source), torch.device("meta")), torch.Generator().manual_seed(0)
    shapes = {name: tensor.shape for name, tensor in blueprint.model.state_dict().items()}
    pool = (blueprint.model.spec.init_std * torch.randn(_DRAWN, generator=generator)).bfloat16()

    def draw(name: str) -> torch.Tensor:
        if len(shape := shapes[name]) == 1:
            return torch.full(shape, float("norm" in name))
        shifted = pool.roll(int(torch.randint(_DRAWN, (), generator=generator)))
        return shifted.repeat(math.ceil(shape.numel() / _DRAWN))[: shape.numel()].view(shape)

    write_model(blueprint.model.spec, blueprint.metadata(torch.bfloat16), draw, ExportOptions(folder))
