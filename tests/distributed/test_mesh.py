"""`mesh=`: a user's own sharded loop = the plain one, and no rank holds the whole model."""

import json
from pathlib import Path

import pytest
import torch

import moezoo
from tests import tiny


def test_a_model_loaded_on_a_mesh_trains_and_saves(forked, checkpoint, own_checkpoint, tmp_path):
    deep = checkpoint(num_hidden_layers=16, moe_intermediate_size=64)
    hybrid = own_checkpoint("qwen3_5_moe", dtype=torch.bfloat16)  # which is published with some tensors in float32
    wide = {
        key: value.float() for key, value in tiny.tensors_in(hybrid).items() if "A_log" in key or "attn.norm" in key
    }
    tiny.edit_tensors(hybrid / "model.safetensors", lambda tensors: tensors.update(wide))
    forked(Path(__file__).with_name("mesh_loop.py"), checkpoint(tie_word_embeddings=True), deep, hybrid, ranks=4)
    for result in ("random", "full", "adapter", "merged"):
        for mesh in ("sharded", "replicated"):
            tiny.assert_close(*(tiny.tensors_in(tmp_path / f"{result}-{name}") for name in (mesh, "plain")))

    tiny.assert_close(tiny.tensors_in(tmp_path / "deep"), weights := tiny.tensors_in(deep), 0)
    whole = sum(tensor.nbytes for tensor in weights.values())
    leader, *others = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(4))
    for rank in (leader, *others):
        assert 0.2 * whole < rank["loading"] < 0.3 * whole
        assert 0 < rank["saving"] < 0.2 * whole
    assert all(leader["download"][1] <= rank["download"][0] for rank in others)


def test_a_mesh_must_be_one(checkpoint):
    with pytest.raises(moezoo.MoezooError, match="must be a DeviceMesh"):
        moezoo.from_pretrained(checkpoint(), mesh=(2, 2))
