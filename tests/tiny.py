"""Tiny checkpoints, written by `transformers` and built to show faults: all sizes differ and all weights matter."""

import json
import random
import tomllib
from itertools import groupby
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCAB = 272
BOS, EOS, START, END = range(4)

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
# A family joins the parity, adapter, export and training tests by a line here.
FAMILIES = {
    "llama": {},
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 28,
    },
    "deepseek_v2": {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": None,
        "kv_lora_rank": 20,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 10,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "n_shared_experts": 2,
    },
    "granitemoe": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 20,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
}
FAMILIES |= {
    "qwen2": {},
    "qwen3": {"head_dim": 10},
    "qwen3_moe": {"head_dim": 10, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {"sliding_window": 7},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": FAMILIES["deepseek_v2"] | {"n_group": 3, "topk_group": 2},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 12,
}
FAMILIES |= {
    "qwen3_next": _DELTA_RULE | _EXPERTS | {"shared_expert_intermediate_size": 28},
    "qwen3_5_moe": _DELTA_RULE | _EXPERTS | {"shared_expert_intermediate_size": 28},
    "gpt_oss": {"head_dim": 10, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": {
        "head_dim": 16,
        "attention_bias": True,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    "minimax_m2": {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 5,
        "head_dim": 10,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 3.0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "ME*-",
        "num_hidden_layers": 4,
        "head_dim": 10,
        "mamba_num_heads": 6,
        "mamba_head_dim": 12,
        "ssm_state_size": 14,
        "n_groups": 2,
        "chunk_size": 8,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 28,
        "moe_latent_size": 24,
        "routed_scaling_factor": 2.5,
    },
    "granitemoehybrid": FAMILIES["granitemoe"]
    | {
        "layer_types": ["mamba", "attention"],
        "shared_intermediate_size": 28,
        "mamba_n_heads": 8,
        "mamba_d_state": 14,
        "mamba_chunk_size": 8,
    },
}
# A score is 0 if every head's is, and transformers breaks such ties at random. So the indexers have many heads.
_INDEXER = {"q_lora_rank": 14, "index_n_heads": 24, "index_head_dim": 12, "index_topk": 6}
_SPARSE = FAMILIES["deepseek_v3"] | _INDEXER
_MIXED_STREAMS = {"hc_mult": 3, "hc_sinkhorn_iters": 3, "swiglu_limit": 1.5}
_QWEN4 = _DELTA_RULE | {
    "partial_rotary_factor": 0.5,
    "hc_count": 3,
    "hc_lowrank": 10,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 12,
    "indexer_budget": 6,
    "indexer_compress_ratio": 3,
}
FAMILIES |= {
    "glm_moe_dsa": _SPARSE | {"indexer_types": ["full", "shared", "full"]},
    "qwen4_exp": _QWEN4
    | _EXPERTS
    | {
        "shared_expert_intermediate_size": 28,
        "output_gate_type": "sigmoid",
        "ple_layer_ids": [1],
        "ple_embed_dim": 20,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 30,
        "make_ngram_vocab_size_divisible_by": 8,
        "split_ngram_parts": 11,
    },
    "deepseek_v4": _INDEXER
    | _MIXED_STREAMS
    | {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 5},
        "index_topk": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "qk_rope_head_dim": 8,
        "sliding_window": 4,
        "o_groups": 2,
        "o_lora_rank": 10,
        "num_hash_layers": 1,
        "intermediate_size": 16,
        "moe_intermediate_size": 16,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
    },
    "glm5_next": _SPARSE
    | _MIXED_STREAMS
    | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "deepseek_sparse_attention"],
        "mlp_layer_types": ["dense", "sparse"],
        "pad_token_id": None,
        "qk_rope_head_dim": 0,
        "index_kpool": 3,
        "linear_attn_config": {"num_heads": 3, "head_dim": 10, "gate_lower_bound": -0.7},
    },
}
MOE_FAMILIES = [name for name, keys in FAMILIES.items() if "num_experts_per_tok" in keys or "top_k_experts" in keys]
# For these, transformers has no balance loss, or one that ignores how they route.
OWN_BALANCE = ("deepseek_v2", "deepseek_v3", "glm4_moe", "minimax_m2", "gemma4", "nemotron_h")
OWN_BALANCE += ("glm_moe_dsa", "deepseek_v4", "glm5_next")
# These differ from one of the above in names or in sizes, and take fewer tests.
VARIANTS = {
    "qwen3_5": _DELTA_RULE,
    "qwen3_5_text": _DELTA_RULE,
    "qwen3_5_moe_text": FAMILIES["qwen3_5_moe"],
    "gemma4_text": FAMILIES["gemma4"],
    "glm4_moe_lite": FAMILIES["deepseek_v3"] | {"q_lora_rank": 14},
    "deepseek_v32": _SPARSE,
    **dict.fromkeys(("qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"), FAMILIES["qwen4_exp"]),
    **dict.fromkeys(("qwen4", "qwen4_text"), _QWEN4),
    "kimi_k2": FAMILIES["deepseek_v3"],
    "kimi_k25": FAMILIES["deepseek_v3"] | {"q_lora_rank": 14, "tie_word_embeddings": False},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 2}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 48, "num_position_embeddings": 4}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
TOWERS = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe"), _QWEN_TOWER),
    "glm5_next": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 48, "projection_intermediate_size": 8},
    "gemma4": _TOWER | _HEADS | {"num_hidden_layers": 1, "position_embedding_size": 4},
    "kimi_k25": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "pos_emb_height": 2, "pos_emb_width": 2},
}
TOWER_ALWAYS = {"kimi_k25", "glm5_next"}  # AutoModelForCausalLM does not build these

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_tokenizer(folder, template=CHATML):
    """Bytes, four special tokens, and a few merges. It adds BOS to plain text, and pads with EOS."""
    merges = [("y", "e"), ("ye", "s"), (":", "A")]
    tokens = ["<s>", "</s>", "<|start|>", "<|end|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocab = {token: index for index, token in enumerate(tokens + ["".join(pair) for pair in merges])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.add_special_tokens(tokens[:4])
    backend.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | ({"chat_template": template} if template else {}))
    )


def auto_class(family):
    return transformers.AutoModelForImageTextToText if family in TOWERS else transformers.AutoModelForCausalLM


def _rewrite(folder, renamed, parts):
    """Renames a checkpoint's tensors, and cuts its tables of n-grams into shards."""
    tensors = {}
    for key, tensor in tensors_in(folder).items():
        for old, new in renamed.items():
            key = key.replace(old, new)
        if key.endswith("ngram_embedding.weight"):
            tensors |= {f"{key[:-6]}shard_{n}.weight": shard.clone() for n, shard in enumerate(tensor.chunk(parts))}
        else:
            tensors[key] = tensor.clone()
    for file in list(folder.glob("*.safetensors*")):
        file.unlink()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


# Where save_pretrained does not write the published names.
_PUBLISHED = {
    "kimi_k25": {"language_model.model.blocks.": "language_model.model.layers."},
    "deepseek_v4": {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm.": "attn.kv_norm."},
}


def save_as_published(family, model, folder, **options):
    is_stacked = family.startswith(("qwen3_5", "qwen4"))
    model.save_pretrained(folder, **{"save_original_format": not is_stacked} | options)
    if family == "kimi_k2":
        edit_json(folder / "config.json", model_type=family)
    if "save_original_format" not in options and (family in _PUBLISHED or family.startswith("qwen4_")):
        _rewrite(folder, _PUBLISHED.get(family, {}), getattr(model.config.get_text_config(), "split_ngram_parts", 1))


def write_checkpoint(folder, family, *, dtype=torch.float32, save=None, **settings):
    """In the published layout, unless `save` says otherwise."""
    settings = json.loads(json.dumps(COMMON | (FAMILIES | VARIANTS)[family] | settings))
    if family in TOWERS:
        tied = {key: value for key, value in settings.items() if key == "tie_word_embeddings"}
        tied |= {"projection_hidden_size": 16} if family == "kimi_k25" else {}
        settings = {"text_config": settings, "vision_config": TOWERS[family]} | tied
    config = transformers.AutoConfig.for_model({"kimi_k2": "deepseek_v3"}.get(family, family), **settings)
    model = auto_class(family).from_config(config)
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(("bias", "scalar"))]
    for name, parameter in (*model.named_parameters(), *buffers):
        generator = torch.Generator().manual_seed(random.Random(name).getrandbits(32))
        is_offset = family.startswith(("qwen3_next", "qwen3_5", "qwen4")) and "linear_attn" not in name
        is_gain = ("norm" in name and not is_offset) or "scal" in name
        parameter.data.normal_(mean=float(is_gain), std=0.2, generator=generator)
    for table in (buffer for name, buffer in model.named_buffers() if name.endswith("tid2eid")):
        scores = torch.rand(len(table), config.n_routed_experts, generator=torch.Generator().manual_seed(0))
        table.copy_(scores.topk(table.shape[1]).indices)
    save_as_published(family, model.to(dtype), folder, **(save or {}))
    write_tokenizer(folder)
    return folder


def peer(folder):
    """The checkpoint in `transformers`, in float32. Every tensor must find its place."""
    config = json.loads(Path(folder, "config.json").read_text())
    known = {}
    if config["model_type"] == "kimi_k2":  # which transformers knows only by this name
        known["config"] = transformers.DeepseekV3Config.from_dict(config | {"model_type": "deepseek_v3"})
    model, report = auto_class(config["model_type"]).from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True, **known
    )
    assert not any(report.values()), report
    return model


def causal_peer(folder):
    """The checkpoint as most users load it, which for Qwen3.5 is without its tower."""
    if json.loads(Path(folder, "config.json").read_text())["model_type"] not in TOWERS.keys() - TOWER_ALWAYS:
        return peer(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def router_logits(family, out):
    """From an output of `transformers`, which for Gemma 4 has probabilities under that name."""
    return [each.log() if family == "gemma4" else each for each in out.router_logits]


def text_targets(family, *names):
    """LoRA's targets for PEFT, as a pattern if a name alone would match a vision tower's module too."""
    return rf".*language_model.*\.({'|'.join(names)})" if family in TOWERS else list(names)


def token_ids(rows=2, length=19, seed=0):
    return torch.randint(VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def randomize_lora(model):
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1, generator=generator)
    return model


def tensors_in(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def edit_tensors(file, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file, metadata={"format": "pt"})


def edit_json(file, *, remove=(), **changes):
    content = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in content.items() if key not in remove}))


def write_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def outcome(run):
    """All that a run gives, apart from its timings and how many tokens its micro-batches could share."""
    measured = dict.fromkeys(("seconds", "tokens_per_second", "peak_gib", "computed_tokens"), 0)
    return [line | measured for line in read_lines(run / "metrics.jsonl")], tensors_in(run / "final")


def bracketed(tokenizer, input_ids, labels):
    """An example as text, with brackets around what is labelled."""
    runs = groupby(zip(input_ids, labels, strict=True), lambda pair: bool(pair[1] != -100))
    texts = ((learned, tokenizer.decode(pair[learned] for pair in run)) for learned, run in runs)
    return "".join(f"[{text}]" if learned else text for learned, text in texts)


def tokenized_records(count, seed=0):
    """Of different lengths, with different shares of labels."""
    draw = random.Random(seed)
    for _ in range(count):
        ids = [draw.randrange(VOCAB) for _ in range(draw.randint(6, 30))]
        prompt = draw.randint(1, len(ids) - 1)
        yield {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def related_records(count, seed=0):
    """Each starts with some or all of an earlier one, or with nothing of it, and has labels of its own."""
    draw, rows = random.Random(seed), [[]]
    for number in range(count):
        earlier = draw.choice(rows[-3:])
        ids = earlier[: draw.randint(0, 25) if number % 3 else 25]
        ids = ids + [draw.randrange(VOCAB) for _ in range(draw.choice([0, 1, 9]) if len(ids) > 1 else 15)]
        rows.append(ids)
        yield {"input_ids": ids, "labels": [draw.choice([token, token, -100, 5]) for token in ids[:-1]] + ids[-1:]}


def preference_records(count):
    """Prompts start alike, and so do some pairs' answers."""
    draw = random.Random(0)

    def tokens(least, most):
        return [draw.randrange(VOCAB) for _ in range(draw.randint(least, most))]

    for _ in range(count):
        prompt, start = [7, 8, 9, *tokens(0, 12)], tokens(0, 2)
        answers = {key: start + tokens(2, 12) for key in ("chosen", "rejected")}
        yield {key: {"input_ids": prompt + ids, "labels": [-100] * len(prompt) + ids} for key, ids in answers.items()}


def routing_in(model, data):
    """For each MoE layer of a `transformers` model, every token's experts and their weights."""
    seen, hooks = {}, []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            calls = seen[int(name.split("layers.")[1].split(".")[0])] = []
            hooks.append(module.register_forward_pre_hook(lambda _, inputs, calls=calls: calls.append(inputs[1:])))
    with torch.no_grad():
        for record in read_lines(data):
            model(torch.tensor([record["input_ids"]]))
    for hook in hooks:
        hook.remove()
    return {layer: tuple(map(torch.cat, zip(*calls, strict=True))) for layer, calls in seen.items()}


def favour_expert_1(tensors):
    tensors["model.embed_tokens.weight"][:, 0] = 100
    for key, tensor in tensors.items():
        if key.endswith("post_attention_layernorm.weight"):
            tensor[0] = 1
        if key.endswith("mlp.gate.weight"):
            tensor[:, 0] = torch.tensor([0, 1, 0, 0])


def write_published_config(folder, entry):
    """A config.json at a published model's true size, from its file in models/."""
    model = tomllib.loads(entry.read_text())
    (folder / "config.json").write_text(json.dumps(model["figures"] | dict.fromkeys(model.get("unset", ()))))
    return model


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def compile_with(monkeypatch, backend):
    """Gives `torch.compile` another backend, which takes none of Inductor's options."""
    original = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, options, **rest: original(function, backend=backend, **rest))
