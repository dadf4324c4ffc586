"""A hook on a block or a sublayer sees what it sees in `transformers`, as rows of the real tokens."""

import pytest
import torch
import transformers

import moezoo
from tests import tiny

FAMILIES = pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3", "gpt_oss", "qwen3_5_moe_text"])


def first(value):
    return value[0] if isinstance(value, tuple) else value


def hooked(layers):
    """Records the input and the output of each block, and of each sublayer."""
    seen = {}
    for name, module in layers.named_modules():
        if name.partition(".")[2] in ("", "self_attn", "linear_attn", "mlp") and name:

            def hook(_, args, kwargs, output, name=name):
                seen[name] = [(args[0] if args else kwargs["hidden_states"]).clone(), first(output).clone()]

            module.register_forward_hook(hook, with_kwargs=True)
    return seen


@FAMILIES
@torch.no_grad()
def test_hooks_see_the_same_tensors(checkpoint, family):
    ours = moezoo.from_pretrained(checkpoint(family))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(family))
    ids, mask = tiny.token_ids(2, 9), torch.arange(9) < torch.tensor([[9], [6]])
    actual, expected = hooked(ours.layers), hooked(theirs.model.layers)
    ours(ids, attention_mask=mask), theirs(ids, attention_mask=mask.long())
    assert len(actual) == 3 * len(ours.layers)
    tiny.assert_close(actual, {name: [x.view(2, 9, -1)[mask] for x in pair] for name, pair in expected.items()})


@FAMILIES
@torch.no_grad()
def test_a_layer_called_by_itself_takes_its_input_as_one_document(checkpoint, family):
    model = moezoo.from_pretrained(checkpoint(family))
    seen = hooked(model.layers)
    model(tiny.token_ids(1, 9))
    for name, (x, y) in list(seen.items()):
        tiny.assert_close(first(model.layers.get_submodule(name)(x)), y)
    with pytest.raises(moezoo.MoezooError, match=r"\[tokens, hidden size\], not \[1, 9, 48\]"):
        model.layers[0](x[None])


def test_a_pre_hook_that_changes_an_moes_input_changes_its_routing(checkpoint):
    ours = moezoo.from_pretrained(checkpoint())
    theirs = transformers.AutoModelForCausalLM.from_pretrained(checkpoint())
    for layers in (ours.layers, theirs.model.layers):
        layers[0].mlp.register_forward_pre_hook(lambda _, args: (-args[0], *args[1:]))
    ids = tiny.token_ids()
    tiny.assert_close(ours(ids).logits, theirs(ids).logits)


def test_a_hook_that_drops_an_moes_routing_is_refused(checkpoint):
    model = moezoo.from_pretrained(checkpoint())
    model.layers[0].mlp.register_forward_hook(lambda _, args, output: output[0])
    with pytest.raises(moezoo.MoezooError, match="must return its routing too"):
        model(tiny.token_ids())
