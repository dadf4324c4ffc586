"""REAP's scores = those from hooks on `transformers`; a pruned checkpoint = its source with some experts masked."""

import json
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import moezoo
from moezoo.data.examples import Examples
from moezoo.distributed.world import World
from moezoo.hf import write
from moezoo.hf.pruned import rerouted
from moezoo.inference.pruning import best_experts, score_experts
from tests import quantized, tiny
from tests.quant.test_quantized import CASES
from tests.stream.test_schedule import streamed

IDS, RECORDS, CPU = tiny.token_ids(), list(tiny.related_records(7)), World(torch.device("cpu"))
EXAMPLES = Examples.of((each["input_ids"], each["labels"]) for each in RECORDS)
GROUPED = {"n_routed_experts": 9}  # in three groups
USUAL = ("granitemoe", "deepseek_v3", "gpt_oss", "gemma4", "nemotron_h", "deepseek_v4")
EVERY = [
    name for name, keys in (tiny.FAMILIES | tiny.VARIANTS).items() if {*keys} & {"num_experts_per_tok", "top_k_experts"}
]
FAMILIES = [name if name in USUAL else pytest.param(name, marks=pytest.mark.full) for name in EVERY]


def sizes_for(family):
    """Returns settings under which a family has experts to lose, and how many to keep."""
    return (GROUPED, 6) if "n_group" in (tiny.FAMILIES | tiny.VARIANTS)[family] else ({}, 3)


@pytest.fixture
def data(tmp_path):
    return tiny.write_lines(tmp_path / "data.jsonl", RECORDS)


@pytest.fixture
def prune(command, data):
    def run(model, keep, *more, output="out", status=0):
        flags = f"--data={data}", f"--keep={keep}", f"--output={output}", "--set=model.dtype=float32"
        return command("prune", model, *flags, *more, status=status)

    return run


def kept_in(folder="out"):
    return {int(layer): kept for layer, kept in json.loads(Path(folder, "kept_experts.json").read_text()).items()}


def by_layer(peer, *endings):
    found = ((name, each) for name, each in peer.named_modules() if name.endswith(endings) and "layers." in name)
    return {int(name.split("layers.")[1].split(".")[0]): each for name, each in found}


@torch.no_grad()
def plain_scores(peer):
    """Runs each record alone, and each chosen expert alone."""
    experts, seen = by_layer(peer, ".experts"), []
    hooks = [each.register_forward_pre_hook(lambda *call: seen.append(call)) for each in experts.values()]
    for record in RECORDS:
        peer(torch.tensor([record["input_ids"]]))
    for hook in hooks:
        hook.remove()
    terms = {module: [[] for _ in module.down_proj] for module in experts.values()}
    for module, (x_TD, experts_TK, weights_TK) in seen:
        for k in range(experts_TK.shape[1]):
            norms_T = module(x_TD, experts_TK[:, k, None], torch.ones(len(x_TD), 1)).norm(dim=1)
            for expert, term in zip(experts_TK[:, k], weights_TK[:, k].abs() * norms_T, strict=True):
                terms[module][expert].append(float(term))
    return torch.tensor([[sum(each) / max(len(each), 1) for each in layer] for layer in terms.values()]).double()


@torch.no_grad()
def masked_logits(peer, kept, monkeypatch):
    masks, linear = {}, F.linear
    for name, tensor in (*peer.named_parameters(), *peer.named_buffers()):
        if own := "layers." in name and kept.get(int(name.split("layers.")[1].split(".")[0])):
            dropped = [expert for expert in range(len(tensor)) if expert not in own]
            if name.endswith((".gate.weight", ".router.weight", ".router.proj.weight")):
                masks[tensor.data_ptr()] = torch.zeros(len(tensor)).index_fill(0, torch.tensor(dropped), -torch.inf)
            elif name.endswith("e_score_correction_bias"):
                tensor[dropped] = -torch.inf
            elif name.endswith("tid2eid"):
                tensor.copy_(torch.tensor(own)[rerouted(tensor, own)])
    assert len(masks) == len(kept)
    with monkeypatch.context() as patch:
        patch.setattr(F, "linear", lambda x, weight, *bias: linear(x, weight, *bias) + masks.get(weight.data_ptr(), 0))
        return peer(IDS).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_scored_and_pruned_as_in_transformers(checkpoint, prune, command, data, monkeypatch, family):
    sizes, keep = sizes_for(family)
    base = checkpoint(family, **sizes)
    model, peer = moezoo.from_pretrained(base).requires_grad_(False), tiny.peer(base)
    expected_LE = plain_scores(peer)
    for each in (model, streamed(model, tile=13)[0], streamed(model, tile=20, group=2)[0]):
        tiny.assert_close(score_experts(each, EXAMPLES, CPU, 64, share=True).saliency_LE, expected_LE)

    figures = json.loads(prune(base, keep, "--json").out)
    assert kept_in() == best_experts(model, expected_LE, keep)
    expected = masked_logits(peer, kept_in(), monkeypatch)
    tiny.assert_close(tiny.peer("out")(IDS).logits, expected)
    tiny.assert_close((pruned := moezoo.from_pretrained("out"))(IDS).logits, expected)
    assert not torch.allclose(model(IDS).logits, expected, atol=1e-3)
    measured = (command("eval", each, "--data", data, "--json", "--set=model.dtype=float32") for each in (base, "out"))
    losses = dict(zip(("loss_before", "loss_after"), (json.loads(each.out)["loss"] for each in measured), strict=True))
    parameters = sum(each.numel() for each in pruned.parameters())
    assert figures == pytest.approx({"experts": keep, "parameters": parameters} | losses, abs=1e-4)


def test_the_best_of_each_group_stay_in_their_order(checkpoint):
    scores_LE = torch.tensor([[9, 8, 7, 1, 0, 2, 3, 3, 3], [0, 0, 0, 4, 5, 6, 1, 0, 1]])
    grouped, plain = (moezoo.from_pretrained(checkpoint(f"deepseek_v{n}", **GROUPED), device="meta") for n in (3, 2))
    assert best_experts(grouped, scores_LE, 6) == {1: [0, 1, 3, 5, 6, 7], 2: [0, 1, 4, 5, 6, 8]}
    assert best_experts(plain, scores_LE, 4) == {1: [0, 1, 2, 6], 2: [3, 4, 5, 6]}


def test_a_token_keeps_what_it_can_of_its_table_and_has_no_expert_twice():
    table_VK, kept = torch.rand(4000, 12, generator=torch.Generator().manual_seed(0)).topk(3).indices, [1, 2, 5, 7, 11]
    new_VK, stays_VK = torch.tensor(kept)[rerouted(table_VK, kept)], torch.isin(table_VK, torch.tensor(kept))
    assert torch.equal(new_VK[stays_VK], table_VK[stays_VK])
    assert new_VK.sort().values.diff().all()
    assert new_VK.flatten().bincount()[kept].tolist() == pytest.approx([2400] * 5, rel=0.05)


@pytest.mark.parametrize("case", CASES)
def test_a_packed_checkpoint_keeps_its_bits(checkpoint, prune, tmp_path, case):
    family, built, how = CASES[case]
    sizes, keep = sizes_for(family)
    packed, twin = quantized.write(checkpoint(family, **built, **sizes), tmp_path, **how)
    prune(packed, keep), prune(twin, keep, output="plain")
    ours, theirs = (moezoo.from_pretrained(each).state_dict() for each in ("out", "plain"))
    tiny.assert_close(ours, theirs, 0)
    before, after = tiny.tensors_in(packed), tiny.tensors_in(tmp_path / "out")
    assert {key: each.dtype for key, each in after.items()}.items() <= {k: v.dtype for k, v in before.items()}.items()
    assert moezoo.from_pretrained("out", quantize="stored").metadata.packed


def test_a_quantization_that_names_experts_is_renumbered(checkpoint, prune, tmp_path):
    names = [f"model.layers.{layer}.mlp.experts.{expert}.up_proj" for layer in (0, 1) for expert in range(4)]
    packed, _ = quantized.write(checkpoint("qwen3_moe"), tmp_path, spared=[*names[1::2], "o_proj"])
    prune(packed, 2)
    tensors, config = tiny.tensors_in(tmp_path / "out"), json.loads(Path("out/config.json").read_text())
    spared = [name for name in names if f"{name}.weight" in tensors and f"{name}.weight_scale_inv" not in tensors]
    assert spared and config["quantization_config"]["modules_to_not_convert"] == [*spared, "o_proj"]
    settings = config["quantization_config"] | {"modules_to_not_convert": [r"re:.*\.experts\.1\..*"]}
    tiny.edit_json(packed / "config.json", quantization_config=settings)
    assert "cannot be renumbered" in prune(packed, 2, output="other", status=2).err


def test_a_packed_router_is_refused(checkpoint, prune, tmp_path):
    packed, _ = quantized.write(checkpoint("qwen3_moe"), tmp_path)
    key = "model.layers.1.mlp.gate.weight"

    def pack(tensors):
        tensors |= {key + suffix: part for suffix, part in quantized.block_fp8(tensors[key], (16, 32))[0].items()}

    tiny.edit_tensors(packed / "model.safetensors", pack)
    assert f"the router {key} is packed" in prune(packed, 2, status=2).err


@pytest.mark.parametrize(
    ("family", "last", "draft"),
    [
        ("deepseek_v3", "model.layers.2.", "model.layers.3."),
        ("deepseek_v4", "layers.2.", "mtp.0."),
        ("nemotron_h", "backbone.layers.1.", "mtp.layers.1."),
        ("qwen3_5_moe", "model.language_model.layers.1.", "mtp.layers.0."),
    ],
)
def test_a_draft_layer_is_cut_as_the_last_layer_is(own_checkpoint, prune, tmp_path, family, last, draft):
    def copy_of_last(tensors):
        return {draft + key.removeprefix(last): each.clone() for key, each in tensors.items() if key.startswith(last)}

    sizes, keep = sizes_for(family)
    base = own_checkpoint(family, **sizes)
    tiny.edit_tensors(base / "model.safetensors", lambda tensors: tensors.update(copy_of_last(tensors)))
    assert "multi-token prediction" in prune(base, keep).err
    before, after = tiny.tensors_in(base), tiny.tensors_in(tmp_path / "out")
    tiny.assert_close({key: each for key, each in after.items() if key.startswith(draft)}, copy_of_last(after), 0)
    tower = [key for key in before if "visual" in key]
    tiny.assert_close([after[key] for key in tower], [before[key] for key in tower], 0)


def test_the_count_is_written_even_if_the_config_left_it_to_its_default(own_checkpoint, prune):
    base = own_checkpoint("mixtral", num_local_experts=8, dtype=torch.bfloat16, save={"save_original_format": False})
    tiny.edit_json(base / "config.json", remove=["num_local_experts"])
    printed = prune(base, 5).out
    assert tiny.peer("out").config.num_local_experts == 5 and "8 -> 5 in each layer" in printed
    before, after = (tiny.tensors_in(each) for each in (base, Path("out")))
    assert {key: each.dtype for key, each in after.items()} == {key: each.dtype for key, each in before.items()}


@pytest.mark.parametrize(
    ("family", "sizes", "keep", "message"),
    [
        ("deepseek_v3", GROUPED, 7, "--keep 6 or 9."),
        ("deepseek_v3", GROUPED, 3, "--keep 6."),
        ("granitemoe", {}, 1, "--keep 2."),
        ("granitemoe", {}, -1, "--keep 2."),
        ("granitemoe", {}, 5, "--keep 4."),
        ("llama", {}, 2, "is a dense model"),
    ],
)
def test_a_count_that_does_not_fit_is_refused_with_the_nearest(checkpoint, prune, family, sizes, keep, message):
    assert message in prune(checkpoint(family, **sizes), keep, status=2).err
    assert not Path("out").exists()


def test_an_adapter_and_the_models_own_folder_are_refused(own_checkpoint, prune):
    base = own_checkpoint()
    moezoo.add_lora(model := moezoo.from_pretrained(base))
    moezoo.save_adapter(model, "adapter")
    assert "--merge" in prune("adapter", 2, status=2).err
    assert "holds the model itself" in prune(base, 2, "--overwrite", output=base, status=2).err


def test_a_stopped_prune_leaves_nothing_and_runs_again_to_the_same_files(checkpoint, prune, monkeypatch, tmp_path):
    def files(folder):
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}

    prune(checkpoint(), 2, output="whole")
    with monkeypatch.context() as patch:
        patch.setattr(write, "write_files", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        prune(checkpoint(), 2, status=1)
    assert {each.name for each in tmp_path.iterdir()} == {"whole", "data.jsonl"}
    prune(checkpoint(), 3)
    assert "--overwrite" in prune(checkpoint(), 2, status=2).err
    prune(checkpoint(), 2, "--overwrite", "--set=model.stream=true", "--set=train.tile_tokens=24")
    assert files("out") == files("whole")
