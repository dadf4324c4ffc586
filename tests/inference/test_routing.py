"""What `moezoo routing` and a run say of the experts."""

import json
from types import SimpleNamespace

import pytest
import torch

import moezoo
from moezoo.methods import method_for
from moezoo.run.metrics import CollapseWatch, balance
from tests import tiny
from tests.runs import rewind


def routed(command, model, data, *more):
    flags = ("--json", "--set=model.dtype=float32", "--set=train.micro_batch_tokens=50")
    return json.loads(command("routing", model, "--data", data, *flags, *more).out)["layers"]


@pytest.mark.parametrize("family", tiny.MOE_FAMILIES)
def test_load_and_gate_mass_equal_those_of_transformers(command, checkpoint, data, family):
    layers, expected = routed(command, checkpoint(family), data), tiny.routing_in(tiny.peer(checkpoint(family)), data)
    assert [layer["layer"] for layer in layers] == list(expected)
    for layer, (experts_TK, weights_TK) in zip(layers, expected.values(), strict=True):
        for key, values in (("load", torch.ones_like(weights_TK)), ("gate_mass", weights_TK)):
            sums = experts_TK.flatten().bincount(values.flatten(), len(layer[key]))
            assert layer[key] == pytest.approx((sums / sums.sum()).tolist(), abs=1e-5)
        assert layer.keys() == {"layer", "load", "gate_mass"}


def test_drift_is_the_share_of_tokens_whose_experts_changed(command, checkpoint, data):
    moezoo.add_lora(model := moezoo.from_pretrained(checkpoint()), rank=2, alpha=1)
    moezoo.save_adapter(tiny.randomize_lora(model), "adapter")
    command("export", "adapter", "--merge", "--output=merged")
    before, after = (tiny.routing_in(tiny.peer(folder), data).values() for folder in (checkpoint(), "merged"))
    changed = [(a.sort().values != b.sort().values).any(dim=1) for (a, _), (b, _) in zip(before, after, strict=True)]
    expected = [each.float().mean().item() for each in changed]
    assert 0 < min(expected) <= max(expected) < 1
    for model, *more in ([checkpoint(), "--adapter=adapter"], ["adapter"], ["merged", "--compare", checkpoint()]):
        layers = routed(command, model, data, *more)
        assert [layer["drift"] for layer in layers] == pytest.approx(expected)
        assert [layer["load"] for layer in layers] == [layer["load"] for layer in routed(command, "merged", data)]


def test_the_map_names_the_busiest_and_the_idle(command, own_checkpoint, data):
    tiny.edit_tensors((base := own_checkpoint(num_experts_per_tok=1)) / "model.safetensors", tiny.favour_expert_1)
    rows = [line.split() for line in command("routing", base, "--data", data).out.splitlines()]
    assert rows[1:3] == [[layer, "·█··", "·█··", "1", "4.0x", "0", "2", "3"] for layer in "01"]


def test_what_cannot_be_compared_is_refused(command, checkpoint, data):
    assert "dense" in command("routing", checkpoint("llama"), "--data", data, status=2).err
    other = ("--compare", checkpoint("deepseek_v2"))
    assert "same layers of experts" in command("routing", checkpoint(), "--data", data, *other, status=2).err


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_a_run_logs_the_balance_and_the_load_that_routing_measures(train, command, checkpoint, data, recompute):
    run = train(train__recompute=recompute, train__micro_batch_tokens=50, train__steps=2, optimizer__lr=0.05)
    load_LE = torch.tensor([layer["load"] for layer in routed(command, checkpoint(), data)])
    effective = (-(load_LE * load_LE.log()).sum(dim=1)).exp()
    assert tiny.read_lines(run / "metrics.jsonl")[0]["balance"] == pytest.approx((effective / 4).tolist(), abs=1e-4)
    noted = json.loads((run / "routing.json").read_text())
    tiny.assert_close(torch.tensor(noted["start"]), load_LE)
    assert noted["layers"] == [0, 1]
    assert noted["end"] != noted["start"]


def test_balance_runs_from_one_expert_to_all():
    assert balance(torch.tensor([[5.0, 0, 0, 0], [2, 2, 0, 0], [3, 3, 3, 3]])).tolist() == pytest.approx([0.25, 0.5, 1])


@pytest.mark.parametrize(
    ("earlier", "later", "warnings"),
    [
        ([], [0.98, 0.6, 0.6, 0.6, 0.6, 0.6], 1),
        ([], [0.98, 0.6, 0.6, 0.9, 0.6], 0),
        ([], [0.6] * 6, 0),
        ([], [0.5] * 6, 0),
        ([0.98, 0.6], [0.6, 0.6], 1),
        ([0.98, 0.6, 0.6, 0.6], [0.6] * 4, 0),
    ],
)
def test_collapse_is_told_once_and_against_the_runs_own_start(checkpoint, capsys, earlier, later, warnings):
    model = moezoo.from_pretrained(checkpoint("deepseek_v2", num_experts_per_tok=3), device="meta")
    job = SimpleNamespace(model=model, method=method_for(moezoo.Recipe.load("full")), balance_weight=0.001)
    lines = [{"step": step, "balance": [0.9, value]} for step, value in enumerate(earlier + later, 1)]
    watch = CollapseWatch(job, lines[: len(earlier)])
    for line in lines[len(earlier) :]:
        watch.note(line)
    assert capsys.readouterr().err.count("layer 2 has gone from using 5.9 of its 6 experts to 3.6") == warnings


def test_a_run_that_collapses_warns(train, checkpoint, capsys):
    base = checkpoint(num_experts=16)
    train(model__name=base, optimizer__lr=1, optimizer__schedule="constant", train__steps=20, train__balance_weight=0)
    assert capsys.readouterr().err.count("Routing is collapsing") == 1


def test_the_end_is_the_last_steps_load_even_if_an_earlier_step_is_the_result(train, tmp_path):
    held_out = tiny.write_lines(tmp_path / "dev.jsonl", tiny.tokenized_records(10, seed=1))
    settings = {"data__eval": held_out, "train__steps": 6, "optimizer__lr": 0.05}
    best, last = train(output__best=True, **settings), train(**settings)
    assert not torch.equal(*(tiny.outcome(run)[1]["lm_head.weight"] for run in (best, last)))
    assert (best / "routing.json").read_text() == (last / "routing.json").read_text()


def test_the_report_outlasts_a_resume_and_a_failure(train, tmp_path, data):
    settings = {"data__train": data.rename(tmp_path / "<b>.jsonl"), "train__steps": 3, "output__save_every": 2}
    routing = ((run := train(**settings)) / "routing.json").read_text()
    (rewind(run, 2) / "report.html").unlink()
    train(resume=True, output__dir=run, **settings)
    page = (run / "report.html").read_text()
    assert (run / "routing.json").read_text() == routing
    assert "finished, with step 3 of 3" in page
    assert "&lt;b&gt;.jsonl" in page
    assert "<b>.jsonl" not in page
    with pytest.raises(moezoo.MoezooError, match="not finite"):
        train(output__dir="diverged", optimizer__lr=1e30, **settings)
    assert "failed: At step" in (tmp_path / "diverged/report.html").read_text()
