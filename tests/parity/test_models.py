"""Ours = transformers, for every family and config flag."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import moezoo
from tests import tiny

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 40.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GROUPS = {"topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 1}
SLIDING = {"use_sliding_window": True, "sliding_window": 4}

FLAGS = [
    ("llama", {"tie_word_embeddings": True}),
    ("llama", {"attention_bias": True}),
    ("llama", {"mlp_bias": True}),
    ("llama", {"head_dim": 10}),
    ("llama", {"num_key_value_heads": 4}),
    ("llama", {"rms_norm_eps": 0.01}),
    ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}}),
    ("llama", {"rope_parameters": LLAMA3}),
    ("llama", {"rope_parameters": YARN}),
    ("llama", {"rope_parameters": YARN | {"attention_factor": 0.8, "beta_fast": 4, "beta_slow": 2}}),
    ("llama", {"rope_parameters": YARN | {"truncate": False}}),
    ("qwen2_moe", {"norm_topk_prob": True}),
    ("qwen2_moe", {"qkv_bias": False}),
    ("qwen2_moe", {"decoder_sparse_step": 2}),
    ("qwen2_moe", {"mlp_only_layers": [1]}),
    ("qwen2_moe", {"num_experts_per_tok": 1}),
    ("qwen2_moe", {"tie_word_embeddings": True}),
    ("qwen2_moe", SLIDING),
    ("qwen2_moe", SLIDING | {"layer_types": ["full_attention", "sliding_attention"]}),
    ("deepseek_v2", {"q_lora_rank": 14}),
    ("deepseek_v2", {"q_lora_rank": 14, "attention_bias": True, "rms_norm_eps": 0.1}),
    ("deepseek_v2", {"mlp_bias": True}),
    ("deepseek_v2", {"v_head_dim": 30}),
    ("deepseek_v2", {"first_k_dense_replace": 0}),
    ("deepseek_v2", {"routed_scaling_factor": 2.5}),
    ("deepseek_v2", {"n_shared_experts": 1}),
    ("deepseek_v2", GROUPS),
    ("deepseek_v2", GROUPS | {"topk_group": 2, "num_experts_per_tok": 3}),
    ("deepseek_v2", {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}),
    ("deepseek_v2", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}),
    ("granitemoe", {"tie_word_embeddings": False}),
    ("granitemoe", {"attention_bias": True}),
    ("granitemoe", {"attention_multiplier": 0.5}),
    ("granitemoe", {"embedding_multiplier": 1.0}),
    ("granitemoe", {"residual_multiplier": 1.0}),
    ("granitemoe", {"logits_scaling": 1.0}),
    ("qwen2", SLIDING | {"max_window_layers": 1}),
    ("qwen3", {"attention_bias": True}),
    ("qwen3", {"rms_norm_eps": 0.1}),
    ("qwen3_moe", {"norm_topk_prob": True}),
    ("qwen3_moe", {"mlp_only_layers": [0]}),
    ("qwen3_moe", SLIDING),
    ("mistral", {"sliding_window": None}),
    ("mixtral", {"sliding_window": 4}),
    ("olmoe", {"clip_qkv": 0.8}),
    ("olmoe", {"norm_topk_prob": True}),
    ("olmoe", {"attention_bias": True}),
    ("deepseek_v3", {"norm_topk_prob": False}),
    ("deepseek_v3", {"n_group": 1, "topk_group": 1}),
    ("deepseek_v3", {"n_group": 2, "topk_group": 1}),
    ("deepseek_v3", {"routed_scaling_factor": 1.0, "q_lora_rank": 14}),
    ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    ("kimi_k2", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 1, "beta_slow": 1}}),
    ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [1], "attention_bias": True}),
    ("qwen3_next", {"layer_types": None, "full_attention_interval": 1}),
    ("qwen3_next", {"linear_conv_kernel_dim": 2}),
    ("qwen3_5", {"tie_word_embeddings": True}),
    ("qwen3_5_text", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
    ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"], "attention_bias": False}),
    ("gpt_oss", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
    ("gpt_oss", {"swiglu_limit": 0.9, "swiglu_alpha": 1.1}),
    ("glm4_moe", {"use_qk_norm": True}),
    ("glm4_moe", {"first_k_dense_replace": 0, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}),
    ("glm4_moe", {"rope_parameters": YARN | {"partial_rotary_factor": 0.75}}),
    ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense", "sparse"]}),
    ("minimax_m2", {"rotary_dim": 16}),
    ("gemma4_text", {"attention_k_eq_v": False, "attention_bias": True}),
    ("gemma4_text", {"enable_moe_block": False}),
    ("gemma4_text", {"final_logit_softcapping": None}),
    ("nemotron_h", {"use_bias": True, "use_conv_bias": False, "mlp_bias": True, "moe_latent_size": None}),
    ("nemotron_h", {"time_step_limit": [0.5, 0.9]}),
    ("nemotron_h", {"n_group": 3, "topk_group": 2, "norm_topk_prob": False, "layer_norm_epsilon": 0.1}),
    ("granitemoehybrid", {"position_embedding_type": "rope"}),
    ("granitemoehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0}),
    ("granitemoehybrid", {"mamba_n_groups": 2, "mamba_proj_bias": True}),
    ("glm_moe_dsa", {"indexer_types": ["full", "full", "shared"]}),
    ("glm_moe_dsa", {"index_topk": 19}),
    ("deepseek_v32", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "attention_bias": True}),
    ("qwen4_exp_text", {"output_gate_type": None, "norm_topk_prob": False}),
    ("qwen4_exp_text", {"eos_token_id": [int(tiny.token_ids()[0, 3]), 0]}),
    ("qwen4_exp_text", {"ngram_size": 6, "ple_conv_kernel_size": 2}),
    ("qwen4_text", {"indexer_budget": 18}),
    ("deepseek_v4", {"rope_parameters": YARN, "compress_rope_theta": 30.0}),
    ("deepseek_v4", {"index_topk": 6, "swiglu_limit": 10.0}),
    ("glm5_next", {"index_kpool_always_select_tail": False, "rms_norm_eps": 0.1}),
]
PADDING_ROW = ("granitemoe", {"pad_token_id": int(tiny.token_ids()[0, 3])})


def saved_gradients(model, save, folder):
    """Gradients under the checkpoint's keys, by saving them as the weights."""
    for parameter in model.parameters():
        if parameter.grad is not None:  # a vision tower has none
            parameter.data = parameter.grad
    save(model, folder)
    return tiny.tensors_in(folder)


@pytest.mark.parametrize(
    ("family", "flags"), [*((family, {}) for family in tiny.FAMILIES | tiny.VARIANTS), *FLAGS, PADDING_ROW], ids=str
)
def test_logits_loss_and_gradients_match(checkpoint, tmp_path, family, flags):
    folder, ids = checkpoint(family, **flags), tiny.token_ids()
    ours, theirs = moezoo.from_pretrained(folder), tiny.peer(folder)
    labels = ids.masked_fill(ids % 3 == 0, -100)
    out, expected = ours(ids, labels=labels), theirs(ids, labels=labels)
    tiny.assert_close(ours(ids).logits, expected.logits)
    tiny.assert_close(out.loss, expected.loss)
    assert out.logits is None
    assert out.label_tokens == (labels[:, 1:] != -100).sum()
    out.loss.backward()
    expected.loss.backward()
    tiny.assert_close(
        saved_gradients(ours, moezoo.save_pretrained, tmp_path / "ours"),
        saved_gradients(theirs, partial(tiny.save_as_published, family), tmp_path / "theirs"),
    )


@pytest.mark.parametrize(("family", "flags"), FLAGS, ids=str)
def test_each_flag_changes_the_output(checkpoint, family, flags):
    plain, flagged = (moezoo.from_pretrained(checkpoint(family, **f))(tiny.token_ids()).logits for f in ({}, flags))
    assert (plain - flagged).abs().max() > 1e-2


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_left_and_right_padding_match(checkpoint, family):
    ids, mask = tiny.token_ids(3), torch.ones(3, 19, dtype=torch.long)
    mask[0, :5] = mask[1, -7:] = 0
    ours = moezoo.from_pretrained(checkpoint(family))(ids, attention_mask=mask).logits
    tiny.assert_close(ours[mask == 1], tiny.peer(checkpoint(family))(ids, attention_mask=mask).logits[mask == 1])


@pytest.mark.parametrize("family", [family for family in tiny.MOE_FAMILIES if family not in tiny.OWN_BALANCE])
def test_balance_loss_matches(checkpoint, family):
    ids, mask = tiny.token_ids(), torch.ones(2, 19, dtype=torch.long)
    mask[1, -7:] = 0
    expected = tiny.peer(checkpoint(family))(ids, attention_mask=mask, output_router_logits=True).aux_loss
    tiny.assert_close(moezoo.from_pretrained(checkpoint(family))(ids, attention_mask=mask).aux_loss, expected)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_hidden_states_router_logits_and_token_losses_match(checkpoint, monkeypatch, family):
    monkeypatch.setattr("moezoo.kernels.loss.CPU_CHUNK_LOGITS", 5 * tiny.VOCAB)
    ids, mask = tiny.token_ids(), torch.ones(2, 19, dtype=torch.long)
    mask[1, -7:] = 0
    labels, real, weights = ids.masked_fill((mask == 0) | (ids % 3 == 0), -100), mask == 1, torch.rand(2, 19)
    asked = {"attention_mask": mask, "output_hidden_states": True, "output_router_logits": family in tiny.MOE_FAMILIES}
    ours, theirs = moezoo.from_pretrained(checkpoint(family)), tiny.peer(checkpoint(family))
    out, expected = ours(ids, labels=labels, output_token_losses=True, **asked), theirs(ids, **asked)
    tiny.assert_close(*([states[real].flatten(1) for states in each.hidden_states] for each in (out, expected)))
    if family in tiny.MOE_FAMILIES:
        found = [each.log_softmax(dim=-1) if family == "gemma4" else each for each in out.router_logits]
        # transformers leaves out a layer that takes its experts from a table.
        both = found[family == "deepseek_v4" :], tiny.router_logits(family, expected)
        tiny.assert_close(*([logits[real.flatten()] for logits in each] for each in both))
    losses = F.pad(F.cross_entropy(expected.logits[:, :-1].mT, labels[:, 1:], reduction="none"), (1, 0))
    tiny.assert_close((out.token_losses, out.loss), (losses, losses.sum() / out.label_tokens))
    assert out.logits is None
    tiny.assert_close(
        torch.autograd.grad((weights * out.token_losses).sum(), [ours.embed_tokens.weight, ours.head_VD]),
        torch.autograd.grad((weights * losses).sum(), [theirs.get_input_embeddings().weight, theirs.lm_head.weight]),
    )


@pytest.mark.parametrize("rope", [{"rope_type": "default", "rope_theta": 50.0}, LLAMA3, YARN], ids=str)
@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_both_rotary_spellings_give_the_same_logits(own_checkpoint, rope, type_key):
    folder = own_checkpoint("llama", rope_parameters=rope)
    expected = tiny.peer(folder)(tiny.token_ids()).logits
    scaling = {type_key if key == "rope_type" else key: value for key, value in rope.items() if key != "rope_theta"}
    old = {"rope_theta": rope["rope_theta"], "rope_scaling": scaling, "torch_dtype": "float32"}
    tiny.edit_json(folder / "config.json", remove=("rope_parameters", "dtype"), **old)
    tiny.assert_close(moezoo.from_pretrained(folder)(tiny.token_ids()).logits, expected)


@pytest.mark.parametrize("settings", [{"use_sliding_window": False}, {"max_window_layers": 0}, {}], ids=str)
def test_sliding_layers_without_layer_types(own_checkpoint, checkpoint, settings):
    folder = own_checkpoint("qwen2_moe")
    tiny.edit_json(folder / "config.json", remove=("layer_types",), **SLIDING | settings)
    logits = moezoo.from_pretrained(folder)(tiny.token_ids()).logits
    tiny.assert_close(logits, tiny.peer(folder)(tiny.token_ids()).logits)
    full_attention = moezoo.from_pretrained(checkpoint("qwen2_moe"))(tiny.token_ids()).logits
    assert torch.equal(logits, full_attention) == bool(settings)


@pytest.mark.parametrize(
    ("family", "flags"), [*((family, {}) for family in tiny.FAMILIES), ("qwen2_moe", SLIDING)], ids=str
)
def test_greedy_tokens_match_with_padding_and_early_stops(own_checkpoint, family, flags):
    folder, ids, mask = own_checkpoint(family, **flags), tiny.token_ids(3, 7), torch.ones(3, 7, dtype=torch.long)
    mask[1, :3] = 0
    stop = int(moezoo.generate(moezoo.from_pretrained(folder), ids[:1], max_new_tokens=3)[0, -1])
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[tiny.EOS, stop], pad_token_id=5)
    expected = tiny.peer(folder).generate(ids, attention_mask=mask, max_new_tokens=12, do_sample=False)
    assert torch.equal(
        moezoo.generate(moezoo.from_pretrained(folder), ids, attention_mask=mask, max_new_tokens=12), expected
    )
