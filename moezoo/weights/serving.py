"""Writes the command that serves an export with vLLM, from a reading of the loader in vLLM 0.35."""

import json
import shlex
from pathlib import Path

from moezoo.weights.repository import ADAPTER_CONFIG, CONFIG, open_repository
from moezoo.weights.stopping import GENERATION_CONFIG

_GPU_BYTES = 60 * 10**9  # of an 80 GB GPU, what the weights may take beside the KV cache
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # that --max-lora-rank takes


def gpus_to_serve(parameters: int, heads: int) -> int:
    """Returns the fewest 80 GB GPUs that hold a model in 16 bits. vLLM needs their number to divide the heads."""
    counts = [2**power for power in range(heads.bit_length()) if heads % 2**power == 0]
    return next((count for count in counts if 2 * parameters <= count * _GPU_BYTES), counts[-1])


def how_to_serve(folder: str, gpus: int | None) -> str:
    """Returns a shell command. Without `gpus`, it has a placeholder for their number."""
    result = open_repository(folder)
    folder = result.name if folder.startswith(("~", "-")) else folder  # quoted, those would not be read as paths
    options = ["--tensor-parallel-size", str(gpus or "GPUS")]
    if result.has(GENERATION_CONFIG):  # it has the token on which the trained answers end
        options += ["--generation-config", f"./{folder}" if folder in ("auto", "vllm") else folder]
    if result.has(CONFIG):
        return shlex.join(["vllm", "serve", folder, *options])
    config = result.json(ADAPTER_CONFIG)
    stacks = config.get("target_parameters") or ()
    ranks = [config.get("r"), *dict(config.get("rank_pattern") or {}).values()]
    room = next((most for most in _RANKS if all(isinstance(rank, int) and rank <= most for rank in ranks)), None)
    obstacles = {
        "whole modules": config.get("modules_to_save"),
        "trained tokens": config.get("trainable_token_indices"),
        "DoRA": config.get("use_dora"),
        "LoRA on these routers": any("router" in target for target in stacks),
        f"a rank over {_RANKS[-1]}": room is None,
    }
    if found := [obstacle for obstacle, is_there in obstacles.items() if is_there]:
        merge = shlex.join(["moezoo", "export", folder, "--merge", "--output", "DIR"])
        return f"only when merged, as vLLM takes no adapter with {' or '.join(found)}: {merge}"
    command = ["vllm", "serve", str(config.get("base_model_name_or_path") or "BASE")]
    command += ["--revision", str(config["revision"])] if config.get("revision") else []
    command += ["--tokenizer", folder] if result.has("tokenizer_config.json") else []  # it has the trained template
    command += ["--enable-lora", "--max-lora-rank", str(room), *options]
    module = {"name": Path(result.name).name, "path": folder}
    if any("experts" in target for target in stacks):
        stacked = json.dumps(module | {"is_3d_lora_weight": True})
        return shlex.join([*command, "--enable-mixed-moe-lora-format", "--lora-modules", stacked])
    is_plain = not set(folder) & set(",=")
    return shlex.join([*command, "--lora-modules", "=".join(module.values()) if is_plain else json.dumps(module)])
