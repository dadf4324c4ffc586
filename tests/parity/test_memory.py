"""An MoE layer keeps at most half as many bytes for backward as the peer's."""

import peft
import pytest
import torch
import transformers

import moezoo
from moezoo.nn.moe import MoeInputs

# DeepSeek-V2-Lite's proportions, at an eighth of its width, with 48 rows an expert.
LITE = {"hidden_size": 256, "moe_intermediate_size": 176, "n_routed_experts": 64, "num_experts_per_tok": 6}
LITE |= {"num_hidden_layers": 1, "first_k_dense_replace": 0}


def kept_bytes(model, layer):
    """Each storage counts once, and the model's own weights not at all."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(torch.randn(512, 256, requires_grad=True))
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights)


@pytest.mark.parametrize("backend", ["grouped", "bmm", "fused"])
@pytest.mark.parametrize("lora", [False, True])
def test_an_moe_layer_keeps_at_most_half(checkpoint, backend, lora):
    folder = checkpoint("deepseek_v2", **LITE)
    ours = moezoo.from_pretrained(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="grouped_mm")
    our_layer, their_layer = ours.layers[0].mlp, theirs.model.layers[0].mlp
    if lora:
        moezoo.add_lora(ours, targets=["experts"])
        stacks = ["experts.gate_up_proj", "experts.down_proj"]
        theirs = peft.get_peft_model(theirs, peft.LoraConfig(r=16, target_modules=[], target_parameters=stacks))

    def run_ours(x):
        return our_layer(x, MoeInputs(backend))[0]

    assert kept_bytes(ours, run_ours) <= kept_bytes(theirs, lambda x: their_layer(x[None])) / 2


@pytest.mark.parametrize("lora", [False, True])
def test_compiling_the_grouped_layer_keeps_no_more(checkpoint, monkeypatch, lora):
    """With the partitioner that the real compiler uses to choose what is saved."""
    monkeypatch.setattr("moezoo.kernels.gemm.cpu_has_native", lambda dtype: True)
    model = moezoo.from_pretrained(checkpoint("deepseek_v2", **LITE), dtype=torch.bfloat16)
    if lora:
        moezoo.add_lora(model, targets=["experts"])
    layer = model.layers[0].mlp

    def run(x):
        return layer(x.bfloat16(), MoeInputs("grouped"))[0]

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager_decomp_partition")
    assert kept_bytes(model, compiled) <= 1.05 * kept_bytes(model, run)
