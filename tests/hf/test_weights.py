"""Checkpoints that are damaged, and folders that must not be."""

import json
import pickle
from dataclasses import replace

import pytest
import torch

import moezoo
from moezoo.distributed import memory
from moezoo.families import FAMILIES
from moezoo.hf import write
from moezoo.hf.layout import pieces
from moezoo.hf.source import Source
from moezoo.load.meta_model import MetaModel, fetch_weights
from moezoo.nn.linear import Lora
from moezoo.nn.lora import adapted
from moezoo.recipe_file import bundled
from tests import tiny

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
SHARDED = {"max_shard_size": "40KB"}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_pieces_tile_every_parameter_once(checkpoint, family):
    model = moezoo.from_pretrained(checkpoint(family), device="meta")
    for layout in FAMILIES[family].LAYOUTS:
        covered = {name: torch.zeros(tensor.shape) for name, tensor in model.state_dict().items()}
        for piece in pieces(model, layout):
            place = covered[piece.parameter][piece.index]
            place += piece.codec.decode(torch.ones(piece.shape))[piece.start : piece.start + len(place)]
        assert all((times == 1).all() for times in covered.values())


def test_a_codec_loads_shards_and_exports_transposed_experts(checkpoint, own_checkpoint, monkeypatch, tmp_path):
    expected = moezoo.from_pretrained(checkpoint("granitemoe")).state_dict()
    stored = tiny.tensors_in(folder := own_checkpoint("granitemoe"))
    stored |= {key: tensor.mT.contiguous() for key, tensor in stored.items() if tensor.ndim == 3}
    tiny.edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(stored))
    family = FAMILIES["granitemoe"]
    monkeypatch.setattr(family, "LAYOUTS", (replace(family.LAYOUTS[0], transposed=True),))
    model = moezoo.from_pretrained(folder)
    tiny.assert_close(model.state_dict(), expected, 0)
    files, name = fetch_weights(MetaModel(Source(folder), torch.device("meta"))).files, "layers.1.mlp.experts.gate_up"
    assert files.read(name, slice(1, 3)).equal(expected[name][1:3])  # as a rank reads its shard
    moezoo.save_pretrained(model, tmp_path / "exported")
    tiny.assert_close(tiny.tensors_in(tmp_path / "exported"), stored, 0)


def test_nothing_is_left_as_empty_memory(checkpoint):
    torch.use_deterministic_algorithms(True)  # under which torch.empty fills with NaN
    try:
        models = [make(checkpoint("deepseek_v2")) for make in (moezoo.from_pretrained, moezoo.from_config)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(model(tiny.token_ids()).logits.isfinite().all() and not model.training for model in models)


def test_from_config_follows_its_own_seed_alone(checkpoint):
    state = torch.get_rng_state()
    first, again, other = (moezoo.from_config(checkpoint(), seed=s)(tiny.token_ids()).logits for s in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(EXPERT), f"missing {EXPERT}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "missing lm_head.weight"),
        (lambda tensors: tensors.update({EXPERT.replace("3", "4"): torch.ones(16, 48)}), "extra .*experts.4.up_proj"),
        (lambda tensors: tensors.update({EXPERT: torch.ones(1, 48)}), rf"{EXPERT} has shape \[1, 48\].*\[16, 48\]"),
        (lambda tensors: tensors.update({EXPERT: torch.ones(16, 48, dtype=torch.int8)}), f"{EXPERT} is stored as I8"),
    ],
)
def test_a_wrong_tensor_is_named(own_checkpoint, damage, message):
    folder = own_checkpoint()
    tiny.edit_tensors(folder / "model.safetensors", damage)
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.from_pretrained(folder)


@pytest.mark.parametrize("keep", [0, 20, -1, None])
def test_a_truncated_or_absent_shard_is_named(own_checkpoint, keep):
    shard = sorted(own_checkpoint(save=SHARDED).glob("*.safetensors"))[1]
    shard.unlink() if keep is None else shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(moezoo.MoezooError, match=shard.name):
        moezoo.from_pretrained(shard.parent)


def test_old_rotary_buffers_and_a_repeated_tied_head_are_skipped(own_checkpoint):
    folder = own_checkpoint("llama", tie_word_embeddings=True)
    file, expected = folder / "model.safetensors", moezoo.from_pretrained(folder)(tiny.token_ids()).logits
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    tiny.edit_tensors(file, lambda t: t.update(old | {"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    assert torch.equal(moezoo.from_pretrained(folder)(tiny.token_ids()).logits, expected)
    tiny.edit_tensors(file, lambda tensors: tensors["lm_head.weight"].neg_())
    with pytest.raises(moezoo.MoezooError, match="tie_word_embeddings"):
        moezoo.from_pretrained(folder)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_lead_outside_its_folder(own_checkpoint, tmp_path, absolute):
    folder = own_checkpoint(save=SHARDED)
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    moved = (folder / places[EXPERT]).rename(tmp_path / places[EXPERT])
    outside = str(moved) if absolute else f"../{moved.name}"
    places = {key: outside if file == moved.name else file for key, file in places.items()}
    tiny.edit_json(folder / "model.safetensors.index.json", weight_map=places)
    with pytest.raises(moezoo.MoezooError, match="outside the repository"):
        moezoo.from_pretrained(folder)


def test_a_model_too_large_for_memory_is_refused_before_its_weights_are_sought(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 16 * 2**30)
    tiny.write_published_config(tmp_path, bundled("models") / "qwen2-57b-a14b.toml")
    with pytest.raises(moezoo.MoezooError, match=r"needs 106.9 GiB of memory on cpu, and 16.0 GiB is free"):
        moezoo.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": torch.int8}, "dtype"), ({"device": "gpu"}, "device 'gpu'"), ({"recompute": "ful"}, "mean full")],
)
def test_a_bad_argument_is_explained(checkpoint, options, message):
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.from_pretrained(checkpoint(), **options)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_result_is_replaced_only_when_asked_and_other_files_stay(checkpoint, own_checkpoint):
    folder, model = own_checkpoint(save=SHARDED), moezoo.from_pretrained(checkpoint("llama"))
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    with pytest.raises(moezoo.MoezooError, match="already holds a result"):
        moezoo.save_pretrained(model, folder)
    assert contents(folder) == before
    moezoo.save_pretrained(model, folder, overwrite=True)
    assert tiny.tensors_in(folder).keys() == tiny.tensors_in(checkpoint("llama")).keys()
    assert (folder / "notes.txt").read_text() == "mine"
    assert list(folder.parent.iterdir()) == [folder]


def test_a_folder_of_other_files_is_never_taken(checkpoint, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    for target, message in ((tmp_path, "in use"), (tmp_path / "thesis.tex", "is a file")):
        with pytest.raises(moezoo.MoezooError, match=message):
            moezoo.save_pretrained(moezoo.from_pretrained(checkpoint()), target, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("name", ["new", "own"])
def test_a_failed_save_leaves_everything_as_it_was(own_checkpoint, tmp_path, monkeypatch, fault, name):
    def fail(*_):
        raise fault

    model = moezoo.from_pretrained(own_checkpoint())
    before = contents(tmp_path)
    monkeypatch.setattr(write, "write_files", fail)  # by then the weights are written
    with pytest.raises(moezoo.MoezooError if isinstance(fault, OSError) else KeyboardInterrupt):
        moezoo.save_pretrained(model, name, overwrite=True)
    assert contents(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["own"]


def test_overwriting_spares_lookalike_files_and_never_puts_an_adapter_over_a_model(own_checkpoint):
    folder = own_checkpoint()
    lookalikes = [
        folder / "model.safetensors.bak",
        folder / "model_best.safetensors",
        folder / "model-best-of-all.safetensors",
    ]
    for file in lookalikes:
        file.write_text("mine")
    model = moezoo.from_pretrained(folder)
    moezoo.save_pretrained(model, folder, overwrite=True)
    assert [file.read_text() for file in lookalikes] == ["mine"] * 3
    before = contents(folder)
    moezoo.add_lora(model)
    with pytest.raises(moezoo.MoezooError, match="holds a whole model"):
        moezoo.save_adapter(model, folder, overwrite=True)
    assert contents(folder) == before


@pytest.mark.parametrize("stored", [False, True])
def test_new_and_stored_lora_go_to_the_models_device(checkpoint, monkeypatch, stored):
    """A CPU has no second real device, so this watches where each set of factors is sent."""
    model, sent = moezoo.from_pretrained(checkpoint()), []
    moezoo.add_lora(model)
    moezoo.save_adapter(model, "adapter")
    sites = len(adapted(model))
    meta_model = MetaModel(Source("adapter" if stored else checkpoint()), torch.device("cpu", 0))
    if not stored:
        moezoo.add_lora(meta_model.model)
    monkeypatch.setattr(Lora, "to", lambda lora, device: sent.append(device))
    model = meta_model.allocate(meta_model.metadata(torch.float32), None)
    assert not any(parameter.is_meta for parameter in model.parameters())
    assert sent == [torch.device("cpu", 0)] * sites


@pytest.mark.parametrize(("shards", "zipped"), [(1, True), (1, False), (2, True)])
def test_bin_files_are_read(own_checkpoint, tmp_path, shards, zipped):
    tensors = tiny.tensors_in(folder := own_checkpoint(tie_word_embeddings=True))
    stored = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    places = {key: f"pytorch_model{f'-{n % shards}' * (shards > 1)}.bin" for n, key in enumerate(stored)}
    for file in set(places.values()):
        part = {key: stored[key] for key in stored if places[key] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=zipped)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "model.safetensors").rename("elsewhere")
    try:
        torch.load(folder / file, weights_only=True)
    except pickle.UnpicklingError:  # torch 2.16 no longer reads the oldest format safely
        assert not zipped
        with pytest.raises(moezoo.MoezooError, match=r"format from before torch 1\.6"):
            moezoo.from_pretrained(folder)
        return
    moezoo.save_pretrained(moezoo.from_pretrained(folder), "out")
    tiny.assert_close(tiny.tensors_in(tmp_path / "out"), tensors, 0)


@pytest.mark.parametrize(
    ("content", "message"), [({"a": print}, "more than tensors"), ([1], "does not map"), (None, "truncated")]
)
def test_a_bin_file_of_anything_else_is_refused(own_checkpoint, content, message):
    (folder := own_checkpoint()).joinpath("model.safetensors").unlink()
    torch.save(content, file := folder / "pytorch_model.bin")
    file.write_bytes(file.read_bytes()[: None if content else 200])
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.from_pretrained(folder)
