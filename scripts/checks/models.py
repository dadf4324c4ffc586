"""The models that the parts share: a few layers at the published width, with random weights."""

from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from benchmark.cases import DEEPSEEK, QWEN, Case
from checks.parts import Check

# With 16 experts, a full fine-tune's checkpoint stays under 10 GB, and a round's runs fit one card together.
MODELS = {
    "qwen": Case("", QWEN, layers=2, changes={"num_experts": 16}),
    "deepseek": Case("", DEEPSEEK, layers=3, changes={"n_routed_experts": 16}),
    # One layer of each kind.
    "delta-rule": Case(
        "", "qwen3.5-35b-a3b", layers=2, changes={"num_experts": 16, "full_attention_interval": 2, "layer_types": None}
    ),
    "mamba": Case(
        "", "nemotron-3-nano-30b-a3b", layers=3, changes={"n_routed_experts": 16, "hybrid_override_pattern": "M*E"}
    ),
    "sinks": Case("", "gpt-oss-20b", layers=2, changes={"num_local_experts": 16}),
}
_SMALL = {"hidden_size": 128, "intermediate_size": 96, "moe_intermediate_size": 32, "vocab_size": 512}
_SMALL |= {"shared_expert_intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
_SMALL |= {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
_SMALL_MIXERS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mamba_num_heads": 8, "head_dim": 32}
_SMALL_MIXERS |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "mamba_head_dim": 16, "ssm_state_size": 16}


def small(case: Case) -> Case:
    changes = case.changes | _SMALL | {key: size for key, size in _SMALL_MIXERS.items() if key in case.config}
    return replace(case, tokens=256, micro_batches=1, changes=changes, cuts=("a small width",))


def model_folder(check: Check, name: str) -> Path:
    """Writes the checkpoint, unless another part already has."""
    from benchmark.random_model import write_empty_tokenizer, write_random_model

    folder = Path.cwd().with_name(f"{name}-model")
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            write_random_model((MODELS[name] if check.on_gpu else small(MODELS[name])).config, Path(folder.name))
            write_empty_tokenizer(Path(folder.name))
            Path(folder.name).rename(folder)
    return folder
