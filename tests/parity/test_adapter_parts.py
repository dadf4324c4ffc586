"""What trains beside LoRA, and going on from an adapter: ours = PEFT = read back = merged."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

import moezoo
from tests import tiny
from tests.runs import rewind

IDS = tiny.token_ids()
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKENIZER_SIZE = 263  # which leaves the tiny models nine spare rows


def in_peft(base, adapter, vocab_size=None):
    model = tiny.causal_peer(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size)
    return peft.PeftModel.from_pretrained(model, adapter, strict_adapter_check="error")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_routers_and_embeddings_train_alongside(checkpoint, command, family):
    model = moezoo.from_pretrained(base := checkpoint(family))
    moezoo.add_lora(model, rank=4, also_train=["embeddings", *["routers"] * (family in tiny.MOE_FAMILIES)])
    logits = tiny.randomize_lora(model)(IDS).logits
    moezoo.save_adapter(model, "adapter")
    tiny.assert_close(in_peft(base, "adapter")(IDS).logits, logits)
    tiny.assert_close(moezoo.from_pretrained("adapter")(IDS).logits, logits)
    assert moezoo.from_config(base, adapter="adapter")(IDS).logits.isfinite().all()
    assert "only when merged" in command("export", "adapter", "--output=copy").err
    assert "vllm serve merged" in command("export", "adapter", "--merge", "--output=merged").err
    tiny.assert_close(tiny.peer("merged")(IDS).logits, logits)


def test_float32_embeddings_leave_the_compute_dtype_alone(checkpoint):
    model = moezoo.from_pretrained(checkpoint(dtype=torch.bfloat16))
    moezoo.add_lora(model, also_train=["embeddings", "routers"])
    moezoo.save_adapter(model, "adapter")
    for each in (model, moezoo.from_pretrained("adapter")):
        assert {p.dtype for p in each.parameters() if p.requires_grad} == {torch.float32}
        assert each(IDS).logits.dtype == torch.bfloat16
    assert each.float()(IDS).logits.dtype == torch.float32
    moezoo.merge_lora(model)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("family", "settings", "vocab_size"),
    [
        ("qwen2_moe", {"target_modules": "all-linear"}, None),
        ("qwen2_moe", {"target_modules": ["shared_expert_gate"], "target_parameters": ["gate.weight"]}, None),
        ("mixtral", {"target_modules": ["q_proj", "gate"]}, None),
        ("granitemoe", {"target_parameters": ["router.weight"]}, None),
        ("deepseek_v3", {"modules_to_save": ["mlp.gate", "norm"]}, None),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}, 280),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}, 265),
        ("llama", {"trainable_token_indices": [7, 3]}, None),
        ("llama", {"trainable_token_indices": {"embed_tokens": [273], "lm_head": [5, 273]}}, 274),
        ("granitemoe", {"trainable_token_indices": [7, 3]}, None),
        ("granitemoe", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, None),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_peft_wrote_is_read_and_written_again(checkpoint, family, settings, vocab_size):
    (base := tiny.peer(checkpoint(family))).resize_token_embeddings(vocab_size)
    theirs = tiny.randomize_lora(
        peft.get_peft_model(base, peft.LoraConfig(**{"target_modules": ["q_proj"]} | settings))
    )
    theirs.save_pretrained("adapter")
    ids = torch.cat([IDS % 265, torch.tensor([[3, 7, (vocab_size or 1) - 1]] * 2)], dim=1)
    ours, logits = moezoo.from_pretrained("adapter"), theirs(ids).logits
    tiny.assert_close(ours(ids).logits, logits)
    moezoo.save_adapter(ours, "again")
    tiny.assert_close(in_peft(checkpoint(family), "again", vocab_size)(ids).logits, logits)
    moezoo.merge_lora(ours)
    moezoo.save_pretrained(ours, "merged")
    tiny.assert_close(tiny.peer("merged")(ids).logits, logits)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modules_to_save": ["lm_head"]}, "unties the head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "LoRA on the embedding|unties the head"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_is_not_implemented_is_refused(checkpoint, settings, message):
    config = peft.LoraConfig(**{"target_modules": ["q_proj"]} | settings)
    peft.get_peft_model(tiny.peer(checkpoint("granitemoe")), config).save_pretrained("adapter")
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.from_pretrained("adapter")


@pytest.fixture
def chats(tmp_path):
    return tiny.write_lines(tmp_path / "chats.jsonl", [{"prompt": "<t0> a", "completion": "<s1>b<t0>"}] * 2)


@pytest.mark.parametrize("recipe", ["full", "lora", "esft"])
@pytest.mark.parametrize(("family", "count"), [("qwen2_moe", 1), ("qwen2_moe", 12), ("granitemoe", 12)])
def test_added_tokens_start_at_the_mean_train_and_are_exported(
    train, command, checkpoint, chats, recipe, family, count
):
    tokens = {"model__add_tokens": [f"<t{n}>" for n in range(count)], "model__add_special_tokens": ["<s1>"]}
    settings = tokens | {"data__train": chats, "train__steps": 2}
    still, run = (train(recipe, family, optimizer__lr=lr, **settings) for lr in (0, 0.01))
    for name, source in {"still": still, "merged": run, "early": run / "checkpoints/step-2"}.items():
        command("export", source, "--merge", "--output", name)
    base, start, end = (tiny.tensors_in(Path(name)) for name in (checkpoint(family), "still", "merged"))
    tiny.assert_close(tiny.tensors_in(Path("early")), end, 1e-6)
    new, vocab_size = slice(TOKENIZER_SIZE, TOKENIZER_SIZE + count + 1), max(tiny.VOCAB, TOKENIZER_SIZE + count + 1)
    for table in base.keys() & {EMBEDDING, HEAD}:
        assert len(end[table]) == vocab_size
        tiny.assert_close(start[table][new], base[table][:TOKENIZER_SIZE].mean(dim=0).expand(count + 1, -1))
        assert not torch.equal(end[table][TOKENIZER_SIZE], start[table][TOKENIZER_SIZE])
        assert torch.equal(end[table][:TOKENIZER_SIZE], base[table][:TOKENIZER_SIZE]) == (recipe != "full")

    ids = [TOKENIZER_SIZE, TOKENIZER_SIZE + count]
    for tokenizer in (transformers.AutoTokenizer.from_pretrained(run / "final"), moezoo.load_tokenizer(run)):
        assert tokenizer.encode("<t0><s1>", add_special_tokens=False) == ids
        assert tokenizer.decode(ids, skip_special_tokens=True) == "<t0>"
    ids = torch.tensor([[5, *ids, 9]])
    tiny.assert_close(moezoo.from_pretrained(run)(ids).logits, logits := tiny.peer("merged")(ids).logits)
    if recipe == "lora":
        tiny.assert_close(in_peft(checkpoint(family), run / "final", vocab_size)(ids).logits, logits)


def test_more_tokens_join_an_adapter_that_holds_the_embedding(train, command, chats):
    first = train("lora", lora__also_train="embeddings", optimizer__lr=0.01)
    tokens = [f"<t{n}>" for n in range(11, -1, -1)]
    second = train("lora", model__name=first, model__add_tokens=tokens, optimizer__lr=0)
    old, new = (tiny.tensors_in(run / "final")[f"base_model.model.{HEAD}"] for run in (first, second))
    tiny.assert_close(new, torch.cat([old[:TOKENIZER_SIZE], old[:TOKENIZER_SIZE].mean(dim=0).expand(12, -1)]))
    assert (
        TOKENIZER_SIZE + 11
        in json.loads(command("data", chats, "--model", second, "--json").out.split("\n")[0])["labels"]
    )
    assert "drift" in command("routing", second, "--data", chats).out


def test_a_token_that_exists_keeps_its_row_and_trains(train, command, checkpoint, chats):
    run = train("lora", data__train=chats, model__add_special_tokens="<|end|>", optimizer__lr=1e-3)
    command("export", run, "--merge", "--output=merged")
    moved = (tiny.tensors_in(Path("merged"))[HEAD] - tiny.tensors_in(checkpoint())[HEAD]).abs().amax(dim=1)
    assert moved.nonzero().flatten().tolist() == [tiny.END]
    assert moved.max() < 2e-3


@pytest.mark.parametrize(
    ("text", "tokens"), [("[PAD]", 1), ("[A],[B]", 2), ("[<a>,<b>]", 2), ('["1,2"]', 1), ("12", 1)]
)
def test_tokens_on_the_command_line(command, checkpoint, tmp_path, text, tokens):
    data = tiny.write_lines(tmp_path / "a.jsonl", [{"text": "[PAD] [A] [B] <a> <b> 1,2 12"}])
    shown = command("data", data, "--model", checkpoint(), "--json", f"--set=model.add_tokens={text}").out
    assert sum(token >= TOKENIZER_SIZE for token in json.loads(shown)["input_ids"]) == tokens


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe"])
def test_a_run_goes_on_from_an_adapter(train, command, chats, capsys, family):
    own = {"lora__rank": 3, "lora__alpha": 5, "lora__targets": ["experts", "o_proj"], "lora__also_train": "routers"}
    settings = {"data__train": chats, "optimizer__lr": 0.01, "train__steps": 3, "output__save_every": 2}
    first = train("lora", family, lora__expert_rank=2, model__add_tokens="<t0>", data__eval=chats, **own, **settings)
    second = train("lora", model__name=first, lora__rank=8, **settings)
    assert "keeps its own targets, rank (3)" in capsys.readouterr().err
    assert "expert_rank = 2" in (second / "recipe.toml").read_text()
    (before, old), (after, new) = tiny.outcome(first), tiny.outcome(second)
    assert after[0]["loss"] == pytest.approx(before[-1]["eval_loss"], rel=1e-5)
    assert {key: x.shape for key, x in old.items()} == {key: x.shape for key, x in new.items()}
    still = [key for key in old if old[key].equal(new[key]) and old[key].any()]
    assert all("bias" in key or ".experts." in key for key in still)  # an expert may get no token in a step
    assert len(still) < len(old) / 4

    command("export", second / "checkpoints/step-3", "--output=exported")
    tiny.assert_close(tiny.tensors_in(Path("exported")), new, 0)
    tiny.assert_close(moezoo.from_pretrained("exported")(IDS).logits, moezoo.from_pretrained(second)(IDS).logits)
    train("lora", resume=True, model__name=first, output__dir=rewind(second, 2), **settings)
    tiny.assert_close(tiny.outcome(second), (after, new), 0)
    with pytest.raises(moezoo.MoezooError, match="is an adapter"):
        train("full", model__name=first)


@pytest.mark.parametrize(
    ("family", "ending"),
    [
        ("mixtral", "32 --tensor-parallel-size 1 --generation-config out --lora-modules out=out"),
        ("granitemoe", '"path": "out", "is_3d_lora_weight": true}\''),
    ],
)
def test_export_says_how_to_serve_an_adapter(checkpoint, command, family, ending):
    moezoo.add_lora(model := moezoo.from_pretrained(checkpoint(family)), rank=20)
    moezoo.save_adapter(model, "adapter")
    line = command("export", "adapter", "--output=out").err.splitlines()[-1]
    assert line.startswith(f"serve     vllm serve {checkpoint(family)} --tokenizer out --enable-lora")
    assert line.endswith(ending)
