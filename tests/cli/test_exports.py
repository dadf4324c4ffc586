"""What an export keeps: a fine-tune's gain, the base's licence and templates, and the knowledge of its base."""

import json
import shlex
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

import moezoo
from moezoo.cli.export import gpus_to_serve
from moezoo.hf import tensors
from moezoo.hf.folder import result_folder
from moezoo.train.step import Trainer
from tests import tiny

IDS = tiny.token_ids()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_keeps_small_updates_on_average_and_exact_values_exactly(monkeypatch, dtype):
    monkeypatch.setattr(tensors, "_CHUNK", 30_001)
    spacing = torch.finfo(dtype).eps
    values = torch.tensor([1 + spacing / 16, -1 - spacing * 7 / 8, 0.75, 0.0]).expand(100_000, 4)
    result = tensors.rounded(values, dtype, 0, "name")
    expected = [[1, 1 + spacing], [-1 - spacing, -1], [0.75], [0]]
    assert [column.unique().tolist() for column in result.T.float()] == expected
    torch.testing.assert_close(result.double().mean(dim=0), values[0].double(), rtol=0, atol=spacing / 200)
    assert result.equal(tensors.rounded(values, dtype, 0, "name"))
    assert not result.equal(tensors.rounded(values, dtype, 1, "name"))
    nans = torch.tensor([2**31 - 1, -1] * 50, dtype=torch.int32).view(torch.float32)
    assert tensors.rounded(nans, dtype).isnan().all()


@pytest.mark.parametrize("recipe", ["full", "lora", "esft"])
def test_updates_below_bfloat16s_spacing_survive_in_every_result(train, command, checkpoint, recipe):
    def update(folder):
        after = tiny.tensors_in(Path(folder))
        return torch.cat([(after[key].float() - before[key].float()).flatten() for key in before])

    before = tiny.tensors_in(base := checkpoint(dtype=torch.bfloat16))
    train(recipe, model__name=base, output__dir="run", train__steps=3, optimizer__lr=1e-4)
    command("export", "run/checkpoints/step-3", "--merge", "--output=exact", "--dtype=float32")
    command("export", "run/checkpoints/step-3", "--merge", "--output=checkpoint")
    command("export", "run", "--merge", "--output=final")
    command("export", "exact", "--output=cast", "--dtype=bfloat16")
    exact = update("exact")
    for folder in ("checkpoint", "final", "cast"):
        assert tiny.tensors_in(Path(folder))["lm_head.weight"].dtype == torch.bfloat16
        assert update(folder) @ exact / (exact @ exact) == pytest.approx(1, abs=0.1)
    assert update("final").equal(update("checkpoint"))


def test_what_was_computed_in_bfloat16_or_never_tuned_is_rounded_to_nearest(train, command, checkpoint):
    def assert_nearest(folder, exact):
        expected = {key: tensor.bfloat16() for key, tensor in tiny.tensors_in(Path(exact)).items()}
        tiny.assert_close(tiny.tensors_in(Path(folder)), expected, 0)

    command("export", checkpoint("llama"), "--output=cast", "--dtype=bfloat16")
    assert_nearest("cast", checkpoint("llama"))
    run = train(model__name="cast", model__dtype="bfloat16")
    command("export", run / "checkpoints/step-1", "--output=exact", "--dtype=float32")
    assert_nearest(run / "final", "exact")


@pytest.mark.parametrize("recipe", ["full", "esft"])
def test_a_float32_result_has_the_runs_own_loss(train, command, checkpoint, data, recipe):
    run = train(recipe, model__name=checkpoint(dtype=torch.bfloat16), output__dtype="float32", data__eval=data)
    assert json.loads((run / "final/config.json").read_text())["torch_dtype"] == "float32"
    loss = json.loads(command("eval", run, "--data", data, "--json", "--set=model.dtype=float32").out)["loss"]
    assert loss == pytest.approx(tiny.read_lines(run / "metrics.jsonl")[-1]["eval_loss"], abs=1e-6)
    command("export", run / "checkpoints/step-1", "--output=out")
    tiny.assert_close(tiny.tensors_in(Path("out")), tiny.tensors_in(run / "final"), 0)


def test_an_adapter_notices_that_it_was_merged_into_its_base(train, command, own_checkpoint, capsys):
    run = train("lora", model__name=(base := own_checkpoint()), optimizer__lr=0.01)
    tiny.edit_json(base / "config.json", max_position_embeddings=999)
    command("export", run, "--output=copy")
    said = command("export", run, "--merge", "--output", base, "--overwrite").err
    assert "now holds the merged model" in said and "applied twice" not in said
    for adapter in (run, "copy"):
        assert "applied twice" in command("export", adapter, "--merge", "--output=twice", status=2).err
        assert "applied twice" in command("generate", adapter, "--prompt=Q", status=2).err
        with pytest.raises(moezoo.MoezooError, match="applied twice"):
            moezoo.from_pretrained(adapter)
        moezoo.from_pretrained(base, adapter=adapter)
        assert "applied twice" in capsys.readouterr().err
    assert "applied twice" in command("export", run, "--merge", "--output=twice", f"--set=model.name={base}").err


def test_an_esft_run_notices_a_base_that_changed_under_it(train, checkpoint, own_checkpoint, monkeypatch):
    base, take_step = own_checkpoint(), Trainer.step

    def step(*arguments):
        tiny.edit_tensors(base / "model.safetensors", lambda weights: weights["model.norm.weight"].add_(1))
        return take_step(*arguments)

    expected = tiny.tensors_in(train("esft") / "final")
    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(moezoo.MoezooError, match="has changed during the run"):
        train("esft", model__name=base, output__dir="run")
    tiny.assert_close(tiny.tensors_in(train("esft", resume=True, output__dir="run") / "final"), expected, 0)


@pytest.mark.parametrize("recipe", ["full", "lora"])
def test_every_export_keeps_the_licence_and_the_named_templates(train, command, own_checkpoint, recipe):
    base, fields = own_checkpoint("llama"), {"license": "other", "license_name": "a: b", "license_link": "LICENSE"}
    kept = {"LICENSE": "Terms", "Notice.txt": "Notice", "additional_chat_templates/tool_use.jinja": tiny.CHATML}
    (base / "additional_chat_templates").mkdir()
    for name, text in {**kept, "license.py": "", "README.md": f"---\n{json.dumps(fields)}\n---\nThe base."}.items():
        (base / name).write_text(text)
    train(recipe, model__name=base, output__dir="run")
    moezoo.save_pretrained(moezoo.from_pretrained(base), "saved")
    command("export", "run", "--output=copied")
    command("export", "run/checkpoints/step-1", "--output=early")
    command("export", "run", "--merge", "--output=merged")
    assert "warning" not in command("export", "run", "--merge", "--output=merged", "--overwrite").err
    for folder in map(Path, ("run/final", "saved", "copied", "early", "merged")):
        assert {name: (folder / name).read_text() for name in kept} == kept and not list(folder.glob("*.py"))
        card = huggingface_hub.ModelCard.load(folder / "README.md")
        assert fields.items() <= card.data.to_dict().items()
        assert ("## Recipe" in card.text) == (folder.name != "saved")


def test_a_merge_adds_the_licence_that_an_older_adapter_lacks(train, command, own_checkpoint):
    run = train("lora", model__name=(base := own_checkpoint("llama")))
    (base / "LICENSE").write_text("Terms")
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    command("export", run, "--merge", "--output=out")
    card = huggingface_hub.ModelCard.load("out/README.md").data
    assert (card.license, card.tags, Path("out/LICENSE").read_text()) == ("mit", ["moezoo"], "Terms")
    (base / "README.md").write_text("---\nlicense: [\n---\n")
    assert "will not name its licence" in command("export", base, "--output=other").err


@pytest.mark.parametrize("form", ["with a config", "pickled"])
def test_an_adapter_is_read_as_other_trainers_leave_it(checkpoint, command, form):
    moezoo.add_lora(model := moezoo.from_pretrained(checkpoint()))
    tiny.randomize_lora(model)
    moezoo.save_adapter(model, "adapter")
    if form == "pickled":
        torch.save(load_file(file := Path("adapter/adapter_model.safetensors")), file.with_suffix(".bin"))
        file.unlink()
    else:
        shutil.copy(checkpoint() / "config.json", "adapter")
    command("export", "adapter", "--output=copy")
    command("export", "adapter", "--merge", "--output=merged")
    for folder in ("adapter", "copy", "merged"):
        tiny.assert_close(moezoo.from_pretrained(folder)(IDS).logits, model(IDS).logits)


def test_a_printed_command_quotes_its_path(train, command, data):
    path = train(output__dir="it's a run") / "checkpoints/step-1"
    printed = command("train", "full", "--model", path, "--data", data, status=2).err.partition("with: moezoo")[2]
    command(*shlex.split(printed))
    assert Path("DIR/model.safetensors").exists()


def test_the_serving_command_has_the_stop_tokens_and_enough_gpus(command, checkpoint):
    line = command("export", checkpoint(), "--output=my model").err.splitlines()[-1]
    assert line == "serve     vllm serve 'my model' --tensor-parallel-size 1 --generation-config 'my model'"
    models = [(16 * 10**9, 16), (57 * 10**9, 28), (72 * 10**9, 64), (236 * 10**9, 128), (671 * 10**9, 28)]
    assert [gpus_to_serve(2 * parameters, heads) for parameters, heads in models] == [1, 2, 4, 8, 4]


def test_a_second_export_to_a_folder_is_refused_while_the_first_lives(command, checkpoint, tmp_path):
    (left := tmp_path / ".out.0123abcd.partial").mkdir()
    with result_folder("out", overwrite=False) as staging:
        assert not left.exists()
        assert "Another command is writing" in command("export", checkpoint(), "--output=out", status=2).err
        (staging / "config.json").write_text("the first's")
    assert [(file.name, file.read_text()) for file in tmp_path.rglob("*.*")] == [("config.json", "the first's")]


def test_an_export_shows_its_progress_in_a_log(command, checkpoint, tmp_path):
    lines = command("export", checkpoint(), "--output=out", "--shard-size=100KB").err.splitlines()
    files = len(list(tmp_path.glob("out/*.safetensors")))
    assert [line.split("  ")[0] for line in lines if line.endswith(" left")] == [
        f"wrote file {number} of {files}" for number in range(1, files + 1)
    ]
