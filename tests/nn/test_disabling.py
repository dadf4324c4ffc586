"""With its adapter disabled, a model is its base."""

import pytest
import torch

import moezoo
from moezoo.nn.lora import add_patches, embedding_names, tune_experts
from moezoo.nn.transforms import compile_blocks
from tests import tiny


def with_patches(model):
    tune_experts(model.requires_grad_(False), dict.fromkeys(model.moes, (1, 2)))
    add_patches(model, dict.fromkeys(embedding_names(model), tiny.token_ids()[0, :3].tolist()))


@pytest.mark.parametrize("adapt", [moezoo.add_lora, with_patches])
@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_next", "deepseek_v3"])
def test_the_outputs_are_the_bases_and_the_adapter_comes_back(checkpoint, family, adapt):
    model, ids = moezoo.from_pretrained(checkpoint(family)), tiny.token_ids()
    base, answers = model(ids).logits, moezoo.generate(model, ids, max_new_tokens=3)
    adapt(model)
    tiny.randomize_lora(model)
    adapted, keys = model(ids).logits, list(model.state_dict())
    assert not torch.allclose(adapted, base, atol=1e-2)
    with pytest.raises(KeyError), moezoo.disable_adapter(model):
        with moezoo.disable_adapter(model):
            assert torch.equal(moezoo.generate(model, ids, max_new_tokens=3), answers)
        tiny.assert_close(model(ids).logits, base)
        raise KeyError
    assert torch.equal(model(ids).logits, adapted)
    assert list(model.state_dict()) == keys


def test_compiled_blocks_follow_it(checkpoint, monkeypatch):
    tiny.compile_with(monkeypatch, "eager")
    model, ids = moezoo.from_pretrained(checkpoint("llama")), tiny.token_ids()
    base = model(ids).logits
    moezoo.add_lora(model)
    tiny.randomize_lora(model)
    compile_blocks(model.blocks)
    adapted = model(ids).logits
    with moezoo.disable_adapter(model):
        tiny.assert_close(model(ids).logits, base)
    assert torch.equal(model(ids).logits, adapted)


def test_what_it_cannot_undo_is_refused(checkpoint):
    model = moezoo.from_pretrained(checkpoint())
    with pytest.raises(moezoo.MoezooError, match="no adapter"), moezoo.disable_adapter(model):
        pass
    moezoo.add_lora(model, also_train=["routers"])
    with pytest.raises(moezoo.MoezooError, match=r"cannot undo also_train.*router"), moezoo.disable_adapter(model):
        pass
