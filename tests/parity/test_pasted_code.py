"""The commonest lines of code for `transformers` give that library's results, and the rest are refused by name."""

import copy
import pickle
import re
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
import transformers
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import moezoo
from tests import agents, tiny

ROOT = Path(__file__).parents[2]
IDS = tiny.token_ids(2, 9)
MASK = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
TEXTS = ["yes", "a longer text, é", ""]
READS_IDS = ("qwen4_exp", "deepseek_v4")
QUICK = ("qwen2_moe", "granitemoe", "gemma4", *READS_IDS)  # untied, scaled after the embedding, and scaled inside it
FAMILIES = pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[] if each in QUICK else pytest.mark.full) for each in tiny.FAMILIES]
)
peer = cache(tiny.causal_peer)


def both(folder):
    return moezoo.from_pretrained(folder), peer(folder)


@FAMILIES
def test_the_config_has_the_same_values(checkpoint, family):
    ours, theirs = both(checkpoint(family))
    config = theirs.config.get_text_config()
    ours_only = ("torch_dtype", "dtype", "rope_scaling", "model_type", "architectures", "transformers_version")
    shared = {key for key in config.to_dict() if hasattr(ours.config, key) and key not in ours_only}
    assert shared > {"vocab_size", "hidden_size", "num_attention_heads", "max_position_embeddings"}
    scalars = {key: value for key, value in config.to_dict().items() if key in shared and type(value) in (int, float)}
    assert {key: getattr(ours.config, key) for key in scalars} == scalars
    assert (ours.dtype, ours.device, ours.config.num_hidden_layers) == (theirs.dtype, theirs.device, len(ours.layers))


def test_the_config_is_read_only_but_for_what_a_trainer_sets(checkpoint):
    model = moezoo.from_pretrained(checkpoint("gemma4"), dtype="bfloat16")
    for config in (model.config, model.config.text_config):
        with pytest.raises(moezoo.MoezooError, match="read-only, so hidden_size"):
            config.hidden_size = 3
    model.config.layer_types.clear()
    model.config.use_cache, model.config.pad_token_id = False, 3
    assert model.config.layer_types and not hasattr(model.config, "absent") and model.dtype == torch.bfloat16
    moezoo.save_pretrained(pickle.loads(pickle.dumps(model)), "saved")
    assert transformers.AutoConfig.from_pretrained("saved").text_config.pad_token_id == 3


@FAMILIES
def test_embeddings_and_the_head_are_the_same(checkpoint, family):
    ours, theirs = both(checkpoint(family))
    results = []
    for model in (ours, theirs):
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        embeds = table(IDS)
        results.append([embeds, head(embeds), head.weight, torch.tensor(head.weight is table.weight)])
    tiny.assert_close(*results)
    assert next(ours.get_output_embeddings().parameters()) is ours.head_VD


@FAMILIES
def test_a_hook_on_the_embedding_and_inputs_embeds_give_the_same_logits_and_gradients(checkpoint, family):
    ours, theirs = both(checkpoint(family))
    noise, mask = torch.randn(2, 9, 48, requires_grad=True), MASK.flip(1)

    def result(model, **inputs):
        logits = model(**inputs, attention_mask=mask).logits[mask == 1]
        return logits, torch.autograd.grad(logits.square().mean(), noise)

    results = []
    for model in (theirs, ours):
        with model.get_input_embeddings().register_forward_hook(lambda _, args, output: output + noise):
            results.append(result(model, input_ids=IDS))
    embeds = ours.get_input_embeddings()(IDS) + noise
    results.append(result(ours, inputs_embeds=embeds, **{"input_ids": IDS} if family in READS_IDS else {}))
    tiny.assert_close(results[1:], results[:1] * 2)
    with pytest.raises(moezoo.MoezooError, match="Give input_ids"):
        ours(inputs_embeds=embeds, **{} if family in READS_IDS else {"input_ids": IDS})


@pytest.mark.parametrize("family", ["qwen2_moe", "granitemoe"])
def test_the_embedding_and_the_head_have_an_adapters_trained_rows(checkpoint, family):
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=IDS[0, :3].tolist())
    theirs = tiny.randomize_lora(peft.get_peft_model(tiny.peer(checkpoint(family)), config))
    theirs.save_pretrained("adapter")
    ours = copy.deepcopy(moezoo.from_pretrained("adapter"))
    embeds, expected = (model.get_input_embeddings()(IDS) for model in (ours, theirs))
    tiny.assert_close(embeds, expected)
    tiny.assert_close(*(model.get_output_embeddings()(embeds) for model in (ours, theirs)))
    tiny.assert_close(ours(inputs_embeds=embeds).logits, theirs(IDS).logits)
    with moezoo.disable_adapter(ours):
        tiny.assert_close(ours(IDS).logits, tiny.peer(checkpoint(family))(IDS).logits)


@FAMILIES
@torch.no_grad()
def test_a_padding_free_batch_gives_the_loss_of_a_padded_one(checkpoint, family):
    ours, theirs = both(checkpoint(family))
    records = list(tiny.tokenized_records(3))
    expected = theirs(**DataCollatorForLanguageModeling(tiny.EOS)(records)).loss
    for collate in (
        DataCollatorForLanguageModeling(tiny.EOS, padding_free=True, pad_to_multiple_of=16),
        transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True),
    ):
        tiny.assert_close(ours(**collate(records))["loss"], expected)


@pytest.mark.parametrize("positions", [(MASK.cumsum(1) - 1).masked_fill(MASK == 0, 1), torch.arange(9)[None]])
def test_the_positions_of_left_padding_give_the_same_logits(checkpoint, positions):
    given = {"attention_mask": MASK, "position_ids": positions, "use_cache": False, "return_dict": True}
    tiny.assert_close(*(model(IDS, **given).logits[MASK == 1] for model in both(checkpoint())))


@pytest.mark.parametrize("family", ["qwen2_moe", "gemma4"])
def test_generating_from_a_batch_of_texts_gives_the_same_texts(checkpoint, family):
    results = []
    loaders = moezoo.load_tokenizer, transformers.AutoTokenizer.from_pretrained
    for model, load in zip(both(checkpoint(family)), loaders, strict=True):
        tokenizer = load(checkpoint(family), padding_side="left")
        batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(model.device)
        ids = model.generate(**batch, max_new_tokens=6, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        results.append((ids.tolist(), tokenizer.batch_decode(ids, skip_special_tokens=True), tokenizer.decode(ids)))
    assert results[0] == results[1]


STOPS = list(range(0, tiny.VOCAB, 3))
SAMPLING = {"do_sample": True, "eos_token_id": None, "max_new_tokens": 6}  # as rows that end shift the draws


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        ({}, {}),
        ({}, {"max_length": 12}),
        ({"max_new_tokens": 7}, {"eos_token_id": STOPS, "pad_token_id": 5}),
        ({"eos_token_id": STOPS}, {"min_new_tokens": 4, "max_new_tokens": 9, "num_beams": 1}),
        ({"repetition_penalty": 0.3}, {"max_new_tokens": 9, "use_cache": True}),
        ({"pad_token_id": 5}, {"attention_mask": None, "max_new_tokens": 4}),
        ({}, SAMPLING),
        ({}, SAMPLING | {"temperature": 1.7, "top_p": 0.8, "top_k": 9, "num_return_sequences": 2}),
        ({"do_sample": True, "top_k": 3, "temperature": 3.0}, {"eos_token_id": None, "max_length": 14}),
        ({"do_sample": True, "top_k": 3, "min_p": 0.5}, SAMPLING | {"top_k": None, "min_p": None}),
        ({"do_sample": True, "top_k": 3}, {"do_sample": False, "max_new_tokens": 4}),
    ],
    ids=range(11),
)
def test_generate_takes_its_arguments_over_the_checkpoints_defaults(own_checkpoint, stored, given):
    tiny.edit_json((folder := own_checkpoint("llama")) / "generation_config.json", _from_model_config=False, **stored)
    results = []
    for model in both(folder):
        torch.manual_seed(0)
        results.append(model.generate(IDS.masked_fill(MASK == 0, 5), **{"attention_mask": MASK} | given).tolist())
    assert results[0] == results[1]


def test_a_function_among_the_tools_gives_the_same_prompt(own_checkpoint):
    folder, chat = agents.as_agent(own_checkpoint(), "{{ tools | tojson }}"), [{"role": "user", "content": "Add."}]
    ours, theirs = (
        load(folder).apply_chat_template(chat, tools=[agents.add], tokenize=False)
        for load in (moezoo.load_tokenizer, transformers.AutoTokenizer.from_pretrained)
    )
    assert ours == theirs


def test_a_checkpoints_default_that_is_not_implemented_is_refused(own_checkpoint):
    tiny.edit_json((folder := own_checkpoint("llama")) / "generation_config.json", num_beams=4)
    with pytest.raises(moezoo.MoezooError, match=r"sets num_beams = 4.*Pass num_beams=None"):
        moezoo.from_pretrained(folder).generate(IDS)


@pytest.mark.parametrize("side", [None, "left"])
def test_the_tokenizer_gives_the_same_batches(own_checkpoint, side):
    settings = {"padding_side": side, "truncation_side": side} if side else {}
    tiny.edit_json((folder := own_checkpoint()) / "tokenizer_config.json", remove=["pad_token"], **settings)
    chat, results = [{"role": "user", "content": "yes"}], []
    for tokenizer in (moezoo.load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)):
        assert tokenizer.pad_token is None
        tokenizer.pad_token = tokenizer.eos_token
        batches = [
            tokenizer(TEXTS[1]),
            tokenizer(TEXTS, add_special_tokens=False),
            tokenizer(TEXTS, padding=True, padding_side="left"),
            tokenizer(TEXTS, padding="max_length", truncation=True, max_length=5),
            tokenizer.apply_chat_template([chat, chat * 2], tokenize=True, padding=True, add_generation_prompt=True),
        ]
        tensors = [
            tokenizer(TEXTS[0], return_tensors="pt").input_ids,
            tokenizer.encode(TEXTS[0], return_tensors="pt"),
            tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"],
        ]
        others = len(tokenizer), tokenizer.decode(IDS[0, 0]), tokenizer.apply_chat_template(chat, tokenize=False)
        results.append([*map(dict, batches), *(each.tolist() for each in tensors), *others])
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m, t: m(IDS, logits_to_keep=1), "does not take logits_to_keep"),
        (lambda m, t: m(IDS, use_cache=True), "takes use_cache only as False"),
        (lambda m, t: m(IDS, past_key_values=object()), "past_key_values"),
        (lambda m, t: m(IDS, seq_idx=IDS), "does not take seq_idx"),
        (lambda m, t: m(IDS, position_ids=IDS * 0, cu_seq_lens_q=torch.tensor([0, 18])), "at different places"),
        (lambda m, t: m(IDS, position_ids=torch.arange(9)[None] * 2), "rise by 1"),
        (lambda m, t: m(IDS, position_ids=torch.arange(9)[None] + 4), "start at 0"),
        (lambda m, t: m(IDS, position_ids=torch.arange(9)[None], document_ids=MASK), "start at 0"),
        (lambda m, t: m(IDS, position_ids=torch.arange(9)), "position_ids must be a tensor with the shape"),
        (lambda m, t: m(inputs_embeds=torch.zeros(2, 9, 47)), r"\[batch, tokens, 48\]"),
        (lambda m, t: m(), "input_ids must be"),
        (lambda m, t: m.get_output_embeddings().register_forward_hook(print), "would never run"),
        (lambda m, t: m.generate(IDS, num_beams=2), "takes num_beams only as 1"),
        (lambda m, t: m.generate(inputs_embeds=torch.zeros(2, 9, 48)), "does not take inputs_embeds"),
        (lambda m, t: m.generate(IDS, max_length=9), "max_length is 9"),
        (lambda m, t: m.generate(IDS, num_return_sequences=2), "needs do_sample"),
        (lambda m, t: m.generate(IDS, do_sample=True, top_k=-1), "top_k must be"),
        (lambda m, t: t(TEXTS, return_offsets_mapping=True), "return_offsets_mapping"),
        (lambda m, t: t(TEXTS, return_tensors="pt"), "Pass padding=True"),
        (lambda m, t: t(TEXTS, max_length=4), "needs truncation"),
        (lambda m, t: t(TEXTS, padding="max_length"), "needs max_length"),
        (lambda m, t: t([["a", "b"]]), "not a list"),
        (lambda m, t: t.decode([4, -100]), "-100 is no token id"),
        (lambda m, t: t.apply_chat_template("Hello"), "list of messages"),
        (lambda m, t: t.decode("Hello"), "not text"),
        (lambda m, t: t.apply_chat_template([], enable_thinking=False), "does not take enable_thinking"),
        (lambda m, t: setattr(t, "chat_template", ""), "chat_template cannot be set"),
        (lambda m, t: setattr(t, "padding_side", "top"), '"left" or "right"'),
        (lambda m, t: setattr(t, "pad_token", "[PAD]"), "must be a known token"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(checkpoint, misuse, message):
    with pytest.raises(moezoo.MoezooError, match=message):
        misuse(moezoo.from_pretrained(checkpoint("llama")), moezoo.load_tokenizer(checkpoint("llama")))


def run_example(page, start, folder):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    code = next(block for block in blocks if start in block)
    exec(code.replace("ibm-granite/granite-3.1-1b-a400m-instruct", str(folder)), names := {})
    return names


def test_the_notebook_in_the_docs_gives_what_it_says(checkpoint):
    ours, theirs = (
        run_example("docs/python.md", "def ablate", checkpoint("granitemoe")),
        tiny.peer(checkpoint("granitemoe")),
    )
    batch, mask = ours["batch"], ours["batch"].attention_mask
    assert not mask.all()
    labels = ours["labels"].masked_fill(mask.cumsum(dim=1) == 1, -100)  # which transformers predicts from padding
    rows = [theirs(ids[real == 1][None], output_router_logits=True) for ids, real in zip(*batch.values(), strict=True)]
    by_layer = map(torch.cat, zip(*(out.router_logits for out in rows), strict=True))
    tiny.assert_close(ours["z_loss"], sum(each.logsumexp(dim=-1).square().mean() for each in by_layer))
    noisy = theirs.get_input_embeddings()(batch.input_ids) + ours["noise"]
    tiny.assert_close(ours["noisy"], theirs(inputs_embeds=noisy, attention_mask=mask, labels=labels).loss)
    assert torch.equal(ours["output_ids"], theirs.generate(**batch, max_new_tokens=12))
    theirs.model.layers[1].block_sparse_moe.experts.down_proj.data[ours["busiest"]] = 0
    tiny.assert_close(ours["ablated"], theirs(**batch, labels=labels).loss)
    assert min(abs(ours[name] - ours["out"].loss) for name in ("ablated", "noisy")) > 1e-3


def test_the_example_in_the_readme_saves_an_adapter(checkpoint):
    model = run_example("README.md", "add_lora", checkpoint("granitemoe"))["model"]
    assert any(each.grad.any() for each in tiny.trained(model))
    tiny.assert_close(moezoo.from_pretrained("adapter")(IDS).logits, model(IDS).logits)


def test_a_tokenizer_is_pickled_with_its_settings(checkpoint):
    tokenizer = moezoo.load_tokenizer(checkpoint(), padding_side="left")
    tokenizer.pad_token = "<s>"
    texts = ["a", "yes or no"]
    assert pickle.loads(pickle.dumps(tokenizer))(texts, padding=True) == tokenizer(texts, padding=True)
