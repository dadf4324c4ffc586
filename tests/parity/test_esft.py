"""Expert-specialised fine-tuning = a plain loop over `transformers` that moves only the chosen experts."""

import json
from pathlib import Path

import pytest
import torch

import moezoo
from moezoo.data.batching import epoch_steps, first_tokens
from moezoo.data.examples import Examples
from moezoo.experts import rows
from moezoo.recipe import TrainSettings
from tests import plain_loop, tiny
from tests.runs import rewind

SETTINGS = {key.replace(".", "__"): value for key, value in plain_loop.SETTINGS.items()} | {"esft__gate_mass": 0.45}


def tuned(run):
    noted = json.loads((run / "routing.json").read_text())
    return dict(zip(noted["layers"], noted["tuned"], strict=True))


@pytest.mark.parametrize(
    ("family", "backend", "more"),
    [(family, "fused", {}) for family in tiny.MOE_FAMILIES]
    + [
        ("qwen2_moe", "bmm", {"train__recompute": "full"}),
        ("deepseek_v2", "grouped", {"train__recompute": "selective"}),
    ]
    + [("qwen2_moe", "fused", {"train__compile": True})],
    ids=str,
)
def test_a_run_equals_the_plain_loop(train, checkpoint, data, monkeypatch, family, backend, more):
    monkeypatch.setattr("moezoo.nn.backends.pick_experts", lambda *_: backend)
    monkeypatch.setattr(plain_loop, "DECAY", 0)  # the plain loop's would reach the frozen experts too
    with torch.compiler.set_stance(force_backend="aot_eager"):  # what is traced is tested here, and not its kernels
        run = train("esft", family, **SETTINGS | more | {"optimizer__weight_decay": 0})
    theirs = tiny.peer(checkpoint(family)).requires_grad_(False)
    for layer, (experts_TK, weights_TK) in tiny.routing_in(theirs, data).items():
        mass_E, order_E = experts_TK.flatten().bincount(weights_TK.flatten()).sort(descending=True)
        count = next(n for n in range(1, 7) if mass_E[:n].sum() >= 0.45 * mass_E.sum())
        assert tuned(run)[layer] == sorted(order_E[:count].tolist())
        parameters = theirs.get_decoder().layers[layer].named_parameters()
        for stack in (p for name, p in parameters if "experts." in name and p.ndim == 3):
            is_chosen = torch.isin(torch.arange(len(stack)), order_E[:count])[:, None, None]
            stack.requires_grad_().register_hook(is_chosen.mul)
    expected = plain_loop.train(theirs, tiny.read_lines(data))
    tiny.assert_close([{key: line[key] for key in expected[0]} for line in tiny.outcome(run)[0]], expected)
    tiny.assert_close(tiny.peer(run / "final").state_dict(), theirs.state_dict())


@pytest.mark.parametrize(("stored", "compute"), [(torch.float32, "bfloat16"), (torch.float16, "float32")])
def test_all_else_keeps_its_bits(train, checkpoint, stored, compute):
    base = checkpoint("deepseek_v3", dtype=stored)
    run = train("esft", **SETTINGS | {"model__name": base, "model__dtype": compute})
    before, after = tiny.tensors_in(base), tiny.tensors_in(run / "final")
    assert {key: x.dtype for key, x in before.items()} == {key: x.dtype for key, x in after.items()}
    assert {key for key in before if not torch.equal(before[key], after[key])} == {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight"
        for layer, experts in tuned(run).items()
        for expert in experts
        for name in ("gate", "up", "down")
    }


def test_frozen_experts_have_no_state_and_no_gemm_for_a_gradient(train, monkeypatch):
    backward, computed = rows.backward, []
    monkeypatch.setattr(rows, "backward", lambda *given: computed.append(any(given[-1])) or backward(*given))
    monkeypatch.setattr("moezoo.nn.backends.pick_experts", lambda *_: "fused")
    run = train("esft", esft__gate_mass=0.45)
    chosen = sum(map(len, tuned(run).values()))
    assert (sum(computed), len(computed)) == (chosen, 8)
    index = torch.distributed.checkpoint.FileSystemReader(run / "checkpoints/step-1").read_metadata()
    stored = {key: each.size.numel() for key, each in index.state_dict_metadata.items() if key != "expert_load"}
    assert sum(stored.values()) == 3 * chosen * 3 * 16 * 48


def test_a_run_resumes_with_its_experts_and_its_checkpoints_export(train, command, monkeypatch):
    expected = tiny.outcome(run := train("esft", output__save_every=2, **SETTINGS))
    command("export", run / "checkpoints/step-4", "--output=exported")
    tiny.assert_close(tiny.tensors_in(Path("exported")), expected[1], 0)
    monkeypatch.setattr("moezoo.methods.esft.Esft.before_loading", None)
    train("esft", resume=True, output__dir=rewind(run, 2), output__save_every=2, **SETTINGS)
    tiny.assert_close(tiny.outcome(run), expected, 0)
    with pytest.raises(moezoo.MoezooError, match=r"has a \[esft\] table"):
        train("full", resume=True, output__dir=run)


@pytest.mark.parametrize("tokens", [1, 50, 10**6])
def test_the_experts_are_chosen_on_the_first_tokens_of_the_shuffled_data(tokens):
    examples = Examples.of(record.values() for record in tiny.tokenized_records(10))
    (epoch,) = epoch_steps(examples, TrainSettings(seed=4, batch_examples=10), 0)
    flat = [[token for ids, _ in each for token in ids] for each in (first_tokens(examples, 4, tokens), epoch.examples)]
    assert flat[0] == flat[1][:tokens]


def test_what_has_no_experts_or_two_methods_is_refused(train, tmp_path):
    with pytest.raises(moezoo.MoezooError, match="is dense"):
        train("esft", "llama")
    with pytest.raises(moezoo.MoezooError, match=r"has \[lora\]. Use the recipe esft"):
        train("lora", esft__gate_mass=0.5)
    (tmp_path / "both.toml").write_text("[lora]\n[esft]\n")
    with pytest.raises(moezoo.MoezooError, match=r"both \[lora\] and \[esft\]"):
        train("both.toml")
