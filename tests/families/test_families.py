"""Configs at their true size, and values worked out by hand where `transformers` is no guide."""

import json
import math

import pytest
import torch
import transformers

import moezoo
from moezoo.families import read_config
from moezoo.kernels import loss
from moezoo.nn import attention
from moezoo.nn.linear import Mlp
from moezoo.nn.moe import Moe, Router
from moezoo.recipe_file import bundled
from moezoo.spec import BalanceSpec
from tests import tiny

CATALOGUE = sorted(bundled("models").glob("*.toml"))
SCORES = torch.tensor([[0.4, 0.3, 0.2, 0.1]])


def spec(family, **settings):
    return read_config({"model_type": family} | tiny.COMMON | tiny.FAMILIES[family] | settings, "tiny").spec()


@pytest.mark.parametrize("entry", CATALOGUE, ids=lambda entry: entry.stem)
def test_published_shapes_have_the_published_parameter_count(tmp_path, entry):
    published = tiny.write_published_config(tmp_path, entry)
    model = moezoo.from_pretrained(tmp_path, device="meta")
    assert sum(parameter.numel() for parameter in model.parameters()) == published["parameters"]
    experts = ((moe.spec.router, weight) for moe in model.moes.values() for weight in moe.experts.parameters())
    idle = sum((router.experts - router.top_k) * weight[0].numel() for router, weight in experts)
    idle += sum(table.values for table in model.tables)
    assert published["active"] == published["parameters"] - idle
    assert {parameter.dtype for parameter in model.parameters()} == {
        getattr(torch, published["figures"]["torch_dtype"])
    }


def test_deepseek_v2_lite_has_the_authors_scale_and_ramp(tmp_path):
    tiny.write_published_config(tmp_path, bundled("models") / "deepseek-v2-lite.toml")
    lite = moezoo.from_pretrained(tmp_path, device="meta").spec
    assert lite.layers[0].sublayers[0].body.scale == pytest.approx(0.1147213868)
    assert lite.rotary.amplitude == 1
    kept = attention.frequencies(lite.rotary, torch.device("cpu")) * 10000 ** (torch.arange(32) / 32)
    tiny.assert_close(kept, torch.cat([torch.ones(10), torch.linspace(1, 1 / 40, 14), torch.full((8,), 1 / 40)]))


def test_kimi_k2_slows_all_frequencies_after_the_twentieth_alike(tmp_path):
    tiny.write_published_config(tmp_path, bundled("models") / "kimi-k2.toml")
    kimi = moezoo.from_pretrained(tmp_path, device="meta").spec
    assert kimi.layers[0].sublayers[0].body.scale == pytest.approx(0.1308608)
    kept = attention.frequencies(kimi.rotary, torch.device("cpu")) * 50000 ** (torch.arange(32) / 32)
    tiny.assert_close(kept, torch.cat([torch.ones(20), torch.full((12,), 1 / 32)]))


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe", "minimax_m2", "gemma4", "nemotron_h"])
def test_a_coefficient_that_the_authors_do_not_train_with_is_no_default(family):
    assert spec(family, router_aux_loss_coef=0.9).balance.weight == 0


@pytest.mark.parametrize(
    "family", ["gemma4", "nemotron_h", "granitemoehybrid", "minimax_m2", "deepseek_v4", "glm5_next"]
)
def test_the_published_spelling_of_a_config_and_the_saved_one_agree(checkpoint, family):
    assert moezoo.from_pretrained(checkpoint(family), device="meta").spec == spec(family)


@pytest.mark.parametrize(
    "settings", [{"index_topk_pattern": "FSF"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}], ids=str
)
def test_the_spellings_of_shared_indexers_agree(settings):
    assert spec("glm_moe_dsa", indexer_types=None, **settings) == spec("glm_moe_dsa")


def test_deepseek_v4s_published_config_is_read_as_transformers_reads_it(tmp_path):
    figures = tiny.write_published_config(tmp_path, bundled("models") / "deepseek-v4-flash.toml")["figures"]
    saved = transformers.AutoConfig.from_pretrained(tmp_path).to_dict()
    assert "compress_ratios" not in saved and read_config(saved, "").spec() == read_config(figures, "").spec()


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_a_family_that_publishes_no_template_asks_for_one(own_checkpoint, command, tmp_path, family):
    tiny.write_tokenizer(folder := own_checkpoint(family), template=None)
    chat = tiny.write_lines(tmp_path / "chat.jsonl", [{"prompt": "2+2", "completion": "four"}])
    train = "train", "lora", "--model", folder, "--data", chat, "--output=run", "--set=train.compile=false"
    for arguments in (train, ("generate", folder, "--prompt=2+2")):
        assert "is not published" in command(*arguments, status=2).err
    command(*train, "--set=data.template=chatml", "--set=train.steps=1")
    command("generate", "run", "--prompt=2+2", "--max-new-tokens=1")


@pytest.mark.parametrize("size", [0, None, 64])
def test_qwen3_moe_has_no_shared_expert_whatever_its_config_says(size):
    assert spec("qwen3_moe", shared_expert_intermediate_size=size) == spec("qwen3_moe")


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v2", "deepseek_v3"])
def test_the_dense_width_may_be_zero_only_if_no_layer_is_dense(family):
    sparse = {"first_k_dense_replace": 0, "mlp_only_layers": [], "decoder_sparse_step": 1}
    assert spec(family, intermediate_size=0, **sparse) == spec(family, **sparse)
    with pytest.raises(moezoo.MoezooError, match="has a dense layer"):
        spec(family, intermediate_size=0, first_k_dense_replace=1, mlp_only_layers=[0])


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_local_experts", "vocab_size", "head_dim"])
def test_a_config_past_a_limit_is_refused_before_it_is_built(key):
    with pytest.raises(moezoo.MoezooError, match=f"{key} = 1000000000 is over the limit"):
        spec("mixtral", **{key: 10**9})


def test_yarn_scales_the_latent_softmax():
    yarn = {"type": "yarn", "factor": 40, "mscale": 0.707, "mscale_all_dim": 0.707}
    assert spec("deepseek_v2", rope_scaling=yarn).layers[0].sublayers[0].body.scale == pytest.approx(0.32448, abs=1e-5)
    assert spec("deepseek_v2").layers[0].sublayers[0].body.scale == pytest.approx(0.20412, abs=1e-5)


def test_adjacent_pairs_turn_together():
    cos, sin = torch.tensor([[[0.0, 1.0]]]), torch.tensor([[[1.0, 0.0]]])  # a quarter turn, and none
    x = torch.tensor([[[1.0, 2.0, 3.0, 4.0]]])
    assert attention.rotate(x, cos, sin, adjacent=True).flatten().tolist() == [-2, 3, 1, 4]
    assert attention.rotate(x, cos, sin).flatten().tolist() == [-3, 2, 1, 4]


def test_llama3_scaling_uses_the_configs_factor():
    scaling = {"rope_type": "llama3", "factor": 32, "original_max_position_embeddings": 64}
    plain, scaled = (attention.frequencies(spec("llama", rope_scaling=s).rotary, "cpu") for s in (None, scaling))
    assert (plain / scaled)[[0, -1]].tolist() == pytest.approx([1, 32])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1.0, 0.75]),
        ({"norm_topk_prob": True}, [4 / 7, 3 / 7]),  # renormalised, and then not scaled
        ({"norm_topk_prob": True, "num_experts_per_tok": 1}, [1.0]),  # one expert is never renormalised
    ],
)
def test_deepseek_routing_weights(settings, expected):
    layer = spec("deepseek_v2", n_routed_experts=4, routed_scaling_factor=2.5, **settings).layers[1]
    router = Router(8, layer.sublayers[1].body.router)
    assert router.weigh(SCORES, router.choose(SCORES))[0].tolist() == pytest.approx(expected)


def test_a_groups_score_is_its_maximum():
    groups = {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1, "n_routed_experts": 4}
    router = Router(8, spec("deepseek_v2", **groups).layers[1].sublayers[1].body.router)
    assert router.choose(torch.tensor([[0.3, 0.29, 0.4, 0.01]])).tolist() == [[2, 3]]


def test_moe_layer_freq_is_honoured(own_checkpoint):
    folder = own_checkpoint("deepseek_v2")
    tiny.edit_json(folder / "config.json", num_hidden_layers=5, moe_layer_freq=2)
    assert [type(block.mlp) for block in moezoo.from_config(folder).layers] == [Mlp, Mlp, Moe, Mlp, Moe]


@pytest.mark.parametrize(
    ("scope", "expected"),
    [
        # Two like layers. The documents have 2 tokens and 1, which choose experts 0, 0 and 1 of two.
        ("document", 2 * (2 * 0.7 + 2 * 0.9) / 2),
        ("layer", 2 * 2 * (2 / 3 * 0.5 + 1 / 3 * 0.5)),
        ("model", 2 * (2 / 3 * 0.5 + 1 / 3 * 0.5)),
    ],
)
def test_balance_losses(scope, expected):
    scores, settings = torch.tensor([[[0.8, 0.2], [0.6, 0.4], [0.1, 0.9]]] * 2), BalanceSpec(scope)
    sums = loss.measure_balance(settings, scores, scores.topk(1).indices, 2, torch.tensor([0, 0, 1]))
    assert sums.counts_LE.tolist() == [[2, 1], [2, 1]]
    assert sums.loss(settings, sums.counts_LE / 3, 3, 2).item() == pytest.approx(expected)


def test_absent_keys_take_the_familys_defaults():
    llama = read_config({"model_type": "llama"}, "bare").spec()
    assert (llama.rotary.theta, llama.norm_eps, llama.layers[0].sublayers[0].body.scale) == (
        1e4,
        1e-6,
        pytest.approx(1 / math.sqrt(128)),
    )


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "'gpt2', an architecture that is not supported.*qwen2_moe"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu' is not implemented"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout = 0.1 is not implemented"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type = 'dynamic' is not implemented"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ("llama", {"rope_scaling": {"type": "yarn"}}, "needs a factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config names gptq"),
        ("llama", {"hidden_size": "wide"}, "hidden_size = 'wide' is not valid"),
        ("llama", {"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}}, "is quantized .* fp8"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave = False is not implemented"),
        ("mixtral", {"router_jitter_noise": 0.01}, "router_jitter_noise = 0.01 is not implemented"),
        ("qwen2_moe", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5"),
        ("qwen2_moe", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gemma4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input = 256 is not implemented"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers = 1 is not implemented"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all' is not implemented"),
        ("gemma4", {"top_k_experts": None}, "enable_moe_block needs"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 3}, "layer 0 has a shared indexer"),
        ("glm5_next", {"index_kpool": 4}, "budget of 6 tokens must be a multiple of its blocks of 4"),
        ("glm5_next", {"linear_attn_config": {"gate_lower_bound": -9}}, "linear_lower_bound = -9 is not valid"),
        ("deepseek_v4", {"o_groups": 3}, "o_groups must divide"),
        ("deepseek_v4", {"scoring_func": "softmax"}, "scoring_func = 'softmax' is not implemented"),
        ("qwen4_exp", {"eos_token_id": None}, "ple_layer_ids needs an eos_token_id"),
        ("gpt_oss", {"swiglu_limit": -1}, "swiglu_limit = -1 is not valid"),
        ("granitemoehybrid", {"mamba_d_head": 5}, "must be mamba_expand . hidden_size"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "attn_type_list.0 = 0 is not implemented"),
        ("nemotron_h", {"mlp_bias": True}, "moe_latent_size with mlp_bias is not implemented"),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, "hybrid_override_pattern = 'MX' is not valid"),
        ("qwen3_next", {"layer_types": ["full_attention"]}, "one entry for each of num_hidden_layers"),
        ("qwen3_next", {"linear_num_value_heads": 3}, "multiple of linear_num_key_heads"),
        ("deepseek_v2", {"scoring_func": "sigmoid"}, "scoring_func = 'sigmoid' is not implemented"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method = 'noaux_tc' is not implemented"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, family, settings, message):
    config = {"model_type": family} | tiny.COMMON | tiny.FAMILIES[family] | settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.from_pretrained(tmp_path)
