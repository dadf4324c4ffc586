"""Writes a checkpoint of random weights, however large, with little memory."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models

from moezoo.hf.source import Source
from moezoo.hf.write import ExportOptions, write_model
from moezoo.load.meta_model import MetaModel

_DRAWN = 2**24 + 43  # values, which are then repeated; a prime, so that no two rows are alike


def write_empty_tokenizer(folder: Path) -> None:
    """Lets a model with no vocabulary run GRPO, which gives its rewards text."""
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))


def write_random_model(config: dict[str, Any], folder: Path) -> None:
    (source := folder.with_name(f"{folder.name}-config")).mkdir()
    (source / "config.json").write_text(json.dumps(config))
    meta_model, generator = MetaModel(Source(source), torch.device("meta")), torch.Generator().manual_seed(0)
    slots = meta_model.model.slots()
    pool = (meta_model.model.spec.init_std * torch.randn(_DRAWN, generator=generator)).bfloat16()

    def draw(name: str) -> torch.Tensor:
        shape = slots[name].shape
        if not slots[name].role.decays:
            return slots[name].initial.expand(shape)
        shifted = pool.roll(int(torch.randint(_DRAWN, (), generator=generator)))
        return shifted.repeat(math.ceil(math.prod(shape) / _DRAWN))[: math.prod(shape)].view(shape)

    write_model(meta_model.model.spec, meta_model.metadata(torch.bfloat16), draw, ExportOptions(folder))
