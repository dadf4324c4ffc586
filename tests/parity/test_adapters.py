"""Adapter = PEFT = read back = merged."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import moezoo
from tests import tiny

IDS = tiny.token_ids()
TARGETS = [
    ("attention", "mlp", "experts"),
    ("attention",),
    ("experts",),
    ("mlp", "o_proj"),
    ("gate_proj",),
    ("up_proj", "q_proj"),
    ("down_proj",),
]
ABSENT = {("nemotron_h", ("gate_proj",))} | {(f, ("experts",)) for f in tiny.FAMILIES if f not in tiny.MOE_FAMILIES}
ABSENT |= {("deepseek_v4", ("mlp", "o_proj")), *((f, ("up_proj", "q_proj")) for f in ("deepseek_v4", "glm_moe_dsa"))}


def with_lora(folder, **options):
    model = moezoo.from_pretrained(folder)
    moezoo.add_lora(model, **{"rank": 6, "alpha": 9} | options)
    return tiny.randomize_lora(model)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, targets) for family in tiny.FAMILIES for targets in TARGETS if (family, targets) not in ABSENT),
        *((family, TARGETS[0]) for family in tiny.VARIANTS),
    ],
    ids=str,
)
def test_adapter_gives_the_same_logits_everywhere(checkpoint, tmp_path, family, targets):
    base = checkpoint(family)
    model = with_lora(base, targets=targets, dropout=0.1)
    logits = model(IDS).logits
    assert (logits - moezoo.from_pretrained(base)(IDS).logits).abs().max() > 0.01
    moezoo.save_adapter(model, "adapter")

    in_peft = peft.PeftModel.from_pretrained(tiny.causal_peer(base), "adapter", strict_adapter_check="error")
    tiny.assert_close(in_peft(IDS).logits, logits)

    read_back = moezoo.from_pretrained(base, adapter="adapter")
    tiny.assert_close(read_back(IDS).logits, logits)
    tiny.assert_close(moezoo.from_pretrained("adapter")(IDS).logits, logits)
    moezoo.save_adapter(read_back, "again")
    tiny.assert_close(tiny.tensors_in(tmp_path / "again"), tiny.tensors_in(tmp_path / "adapter"), 0)

    moezoo.merge_lora(model)
    tiny.assert_close(model(IDS).logits, logits)
    moezoo.save_pretrained(model, "merged")
    tiny.assert_close(tiny.peer("merged")(IDS).logits, logits)


@pytest.mark.parametrize("family", ["qwen2_moe", "granitemoe"])
@pytest.mark.parametrize(("expert_rank", "stabilized", "scales"), [(4, False, [1, 2.25]), (16, True, [3, 2.25])])
def test_a_rank_of_the_experts_own_and_rank_stabilised_scaling(checkpoint, family, expert_rank, stabilized, scales):
    model = with_lora(checkpoint(family), rank=9, expert_rank=expert_rank, rank_stabilized=stabilized)
    loras = model.layers[0].self_attn.q_proj.lora, model.layers[0].mlp.experts.down_proj
    assert [(lora.b.shape[-1], lora.scale) for lora in loras] == list(zip([9, expert_rank], scales, strict=True))
    moezoo.save_adapter(model, "adapter")
    in_peft = peft.PeftModel.from_pretrained(tiny.peer(checkpoint(family)), "adapter", strict_adapter_check="error")
    for other in (in_peft, moezoo.from_pretrained("adapter")):
        tiny.assert_close(other(IDS).logits, model(IDS).logits)


def test_per_expert_form_is_what_serving_engines_read(checkpoint, tmp_path):
    moezoo.save_adapter(with_lora(checkpoint("qwen2_moe")), "adapter")
    config, tensors = (
        json.loads((tmp_path / "adapter/adapter_config.json").read_text()),
        tiny.tensors_in(tmp_path / "adapter"),
    )
    assert config["target_modules"] == ["down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"]
    assert "target_parameters" not in config
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (6, 9, 0)
    gate, up = (
        tensors[f"base_model.model.model.layers.1.mlp.experts.3.{p}_proj.lora_A.weight"] for p in ("gate", "up")
    )
    assert gate.shape == (6, 48)
    assert torch.equal(gate, up)


def test_separate_a_for_gate_and_up_is_read(checkpoint, tmp_path):
    base = checkpoint("deepseek_v2")
    moezoo.save_adapter(with_lora(base), "adapter")
    tiny.edit_tensors(
        tmp_path / "adapter/adapter_model.safetensors",
        lambda tensors: [tensor.mul_(-2) for key, tensor in tensors.items() if "up_proj.lora_A" in key],
    )
    expected = peft.PeftModel.from_pretrained(tiny.peer(base), "adapter", strict_adapter_check="error")(IDS).logits
    model = moezoo.from_pretrained("adapter")
    tiny.assert_close(model(IDS).logits, expected)
    moezoo.merge_lora(model)
    tiny.assert_close(model(IDS).logits, expected)


def test_separate_a_for_gate_and_up_is_written_in_the_stacked_form(checkpoint):
    model = with_lora(base := checkpoint("granitemoe"))
    for experts in (moe.experts for moe in model.moes.values()):
        experts.up_proj.a = torch.nn.Parameter(experts.gate_proj.a.flip(-1) * 2)
    moezoo.save_adapter(model, "adapter")
    in_peft = peft.PeftModel.from_pretrained(tiny.peer(base), "adapter", strict_adapter_check="error")
    for reader in (in_peft, moezoo.from_pretrained("adapter")):
        tiny.assert_close(reader(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("family", tiny.MOE_FAMILIES)
@pytest.mark.parametrize("stacks", [["gate_up_proj", "down_proj"], ["down_proj"], ["gate_up_proj"]], ids=str)
def test_stacked_adapter_that_peft_wrote_is_read(checkpoint, family, stacks):
    names = [f"experts.{stack.removeprefix('gate_' * (family == 'nemotron_h'))}" for stack in stacks]
    targets = {"target_modules": tiny.text_targets(family, "q_proj"), "target_parameters": names}
    config = peft.LoraConfig(r=6, lora_alpha=4, use_rslora=True, **targets)
    theirs = tiny.randomize_lora(peft.get_peft_model(tiny.peer(checkpoint(family)), config))
    theirs.save_pretrained("adapter")
    tiny.assert_close(moezoo.from_pretrained(checkpoint(family), adapter="adapter")(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "mixtral"])
@pytest.mark.parametrize("use_rslora", [False, True])
def test_mixed_ranks_and_scales_that_peft_wrote_are_read(checkpoint, family, use_rslora):
    """For gate and up of stacked experts, PEFT itself doubles the rank."""
    targets = tiny.text_targets(family, "o_proj", "gate_proj", "up_proj", "down_proj")
    patterns = {"rank_pattern": {"2.mixer.o_proj" if family == "nemotron_h" else "1.self_attn.o_proj": 3}}
    config = peft.LoraConfig(
        r=4, target_modules=targets, alpha_pattern={"o_proj": 20}, use_rslora=use_rslora, **patterns
    )
    theirs = tiny.randomize_lora(peft.get_peft_model(tiny.peer(checkpoint(family)), config))
    theirs.save_pretrained("adapter")
    moezoo.save_adapter(moezoo.from_pretrained("adapter"), "again")
    for folder in ("adapter", "again"):
        tiny.assert_close(moezoo.from_pretrained(folder)(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_an_adapter_fits_the_text_model_with_or_without_its_tower(checkpoint, family):
    for written, read in ((family, f"{family}_text"), (f"{family}_text", family)):
        moezoo.save_adapter(with_lora(checkpoint(written)), written)
        expected, model = moezoo.from_pretrained(written), moezoo.from_pretrained(checkpoint(read), adapter=written)
        tiny.assert_close(*([p for p in each.parameters() if p.requires_grad] for each in (model, expected)), 0)


@pytest.mark.parametrize("family", [family for family in tiny.TOWERS if family not in tiny.TOWER_ALWAYS])
def test_an_adapter_beside_a_tower_loads_by_its_name_alone(checkpoint, family):
    moezoo.save_adapter(model := with_lora(checkpoint(family)), "adapter")
    for auto in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        tiny.assert_close(
            auto.from_pretrained("adapter", experts_implementation="eager")(IDS).logits, model(IDS).logits
        )


@pytest.mark.parametrize(
    ("load", "mapping"),
    [(tiny.peer, {r"^model\.": "model.language_model."}), (tiny.causal_peer, {r"^model\.language_model\.": "model."})],
    ids=["with its tower", "without"],
)
def test_qwen3_5s_adapter_loads_with_a_key_mapping(checkpoint, load, mapping):
    moezoo.save_adapter(model := with_lora(base := checkpoint("qwen3_5_moe")), "adapter")
    in_peft = peft.PeftModel.from_pretrained(load(base), "adapter", key_mapping=mapping, strict_adapter_check="error")
    tiny.assert_close(in_peft(IDS).logits, model(IDS).logits)


def test_an_adapter_with_the_checkpoints_keys_is_read_and_written_the_ordinary_way(checkpoint, tmp_path):
    moezoo.save_adapter(with_lora(checkpoint("qwen3_5_moe")), "adapter")
    expected = tiny.tensors_in(tmp_path / "adapter")
    longer = {key.replace("model.layers", "model.language_model.layers"): value for key, value in expected.items()}
    save_file(longer, "adapter/adapter_model.safetensors")
    moezoo.save_adapter(moezoo.from_pretrained("adapter"), "again")
    tiny.assert_close(tiny.tensors_in(tmp_path / "again"), expected, 0)


def all_linear(base, **options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    theirs = tiny.randomize_lora(peft.get_peft_model(tiny.peer(base), config))
    theirs.save_pretrained("adapter")
    return theirs


def tower_of(model):
    return {key: value for key, value in model.state_dict().items() if "vis" in key}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in tiny.TOWERS if family != "kimi_k25"),  # whose tower is renamed on loading
        ("qwen3_5", {"target_modules": ["q_proj", "proj"], "modules_to_save": ["merger"], "rank_pattern": {"proj": 7}}),
    ],
    ids=str,
)
def test_a_towers_part_of_an_adapter_is_merged_and_passed_on(checkpoint, command, family, options):
    theirs = all_linear(base := checkpoint(family), **options)
    logits, tower = theirs(IDS).logits, tower_of(theirs.merge_and_unload())
    tiny.assert_close((model := moezoo.from_pretrained("adapter"))(IDS).logits, logits)
    moezoo.save_adapter(model, "again")
    again = peft.PeftModel.from_pretrained(tiny.peer(base), "again", strict_adapter_check="error")
    command("export", "adapter", "--merge", "--output=merged")
    moezoo.merge_lora(model)
    moezoo.save_pretrained(model, "saved")
    for merged in (again.merge_and_unload(), tiny.peer("merged"), tiny.peer("saved")):
        tiny.assert_close((merged(IDS).logits, tower_of(merged)), (logits, tower))


def test_a_run_from_an_adapter_keeps_its_towers_part(checkpoint, train, command, tmp_path):
    tower = tower_of(all_linear(checkpoint("qwen3_5")).merge_and_unload())
    run = train("lora", model__name="adapter", train__steps=1)
    command("export", run / "checkpoints/step-1", "--output=exported")
    tiny.assert_close(tiny.tensors_in(tmp_path / "exported"), tiny.tensors_in(run / "final"), 0)
    for source, output in ((run, "one"), (run / "checkpoints/step-1", "other")):
        command("export", source, "--merge", "--output", output)
        tiny.assert_close(tower_of(tiny.peer(output)), tower)


def test_a_towers_factors_that_do_not_fit_stop_a_merge(checkpoint, command, tmp_path):
    all_linear(checkpoint("qwen3_5"))
    key = "base_model.model.model.visual.merger.linear_fc1.lora_A.weight"
    tiny.edit_tensors(tmp_path / "adapter/adapter_model.safetensors", lambda each: each.update({key: torch.ones(4, 3)}))
    assert "linear_fc1.weight cannot be merged" in command("export", "adapter", "--merge", "--output=out", status=2).err


def test_nemotrons_out_proj_takes_lora_only_by_name(checkpoint):
    usual, named = (with_lora(checkpoint("nemotron_h"), targets=[name]) for name in ("attention", "out_proj"))
    assert usual.layers[0].mamba.in_proj.lora and not usual.layers[0].mamba.out_proj.lora
    moezoo.save_adapter(named, "adapter")
    tiny.assert_close(moezoo.from_pretrained("adapter")(IDS).logits, named(IDS).logits)


def test_mixtrals_own_target_names(checkpoint):
    ours, theirs = (with_lora(checkpoint("mixtral"), targets=names) for names in (["experts"], ["w1", "w2", "w3"]))
    assert torch.equal(ours(IDS).logits, theirs(IDS).logits)


def test_targets_that_match_only_some_layers_or_nothing_are_read(checkpoint):
    targets = {"target_modules": ["q_proj", "up_proj"], "target_parameters": ["0.block_sparse_moe.experts.down_proj"]}
    theirs = tiny.randomize_lora(peft.get_peft_model(tiny.peer(checkpoint("granitemoe")), peft.LoraConfig(**targets)))
    theirs.save_pretrained("adapter")
    tiny.assert_close(moezoo.from_pretrained("adapter")(IDS).logits, theirs(IDS).logits)


EXPERT_B = "base_model.model.model.layers.1.mlp.experts.2.up_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(EXPERT_B), f"lacks {EXPERT_B}"),
        (lambda tensors: [tensors.pop(key) for key in list(tensors) if "0.self_attn.q_proj" in key], "lacks .*q_proj"),
        (lambda tensors: [tensors.pop(key) for key in list(tensors) if "1.mlp.experts" in key], "lacks .*experts.0"),
        (lambda tensors: tensors.update({EXPERT_B: torch.ones(3, 6)}), r"has shape \[3, 6\], not \[16, 6\]"),
        (lambda tensors: tensors.update(stray=torch.ones(1)), "no place for stray"),
    ],
)
def test_damaged_adapter_is_refused(checkpoint, tmp_path, damage, message):
    moezoo.save_adapter(with_lora(checkpoint()), "adapter")
    tiny.edit_tensors(tmp_path / "adapter/adapter_model.safetensors", damage)
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.from_pretrained("adapter")


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"init_lora_weights": "pissa"},
        {"lora_bias": True},
    ],
    ids=str,
)
def test_adapter_setting_that_is_not_implemented_is_refused_by_name(checkpoint, tmp_path, setting):
    moezoo.save_adapter(with_lora(checkpoint()), "adapter")
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", **setting)
    with pytest.raises(moezoo.MoezooError, match=f"{next(iter(setting))} = .* not implemented"):
        moezoo.from_pretrained("adapter")
