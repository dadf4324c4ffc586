"""Writes the command that serves an export with vLLM, from a reading of the loader in vLLM 0.35."""

import json
import re
import shlex
from pathlib import Path

from moezoo.spec import MambaSpec, ModelSpec
from moezoo.weights.repository import ADAPTER_CONFIG, CONFIG, Repository, open_repository
from moezoo.weights.source import adapter_file
from moezoo.weights.stopping import GENERATION_CONFIG
from moezoo.weights.tensor_files import open_tensors

_GPU_BYTES = 60 * 10**9  # of an 80 GB GPU, what the weights may take beside the KV cache
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # that --max-lora-rank takes


def gpus_to_serve(parameters: int, heads: int) -> int:
    """Returns the fewest 80 GB GPUs that hold a model in 16 bits. vLLM needs their number to divide the heads."""
    counts = [2**power for power in range(heads.bit_length()) if heads % 2**power == 0]
    return next((count for count in counts if 2 * parameters <= count * _GPU_BYTES), counts[-1])


def how_to_serve(folder: str, spec: ModelSpec | None, gpus: int | None) -> str:
    """Returns a shell command. Without the model's `spec` and `gpus`, it has a placeholder for their number."""
    result = open_repository(folder)
    folder = result.name if folder.startswith(("~", "-")) else folder  # quoted, those would not be read as paths
    options = ["--tensor-parallel-size", str(gpus or "GPUS")]
    if result.has(GENERATION_CONFIG):  # it has the token on which the trained answers end
        options += ["--generation-config", f"./{folder}" if folder in ("auto", "vllm") else folder]
    if result.has(CONFIG):
        return shlex.join(["vllm", "serve", folder, *options])
    config = result.json(ADAPTER_CONFIG)
    ranks = [config.get("r"), *dict(config.get("rank_pattern") or {}).values()]
    room = next((most for most in _RANKS if all(isinstance(rank, int) and rank <= most for rank in ranks)), None)
    if found := _obstacles(result, spec, gpus) + [f"a rank over {_RANKS[-1]}"] * (room is None):
        merge = shlex.join(["moezoo", "export", folder, "--merge", "--output", "DIR"])
        return f"only when merged, as vLLM refuses or misreads an adapter with {' or '.join(found)}: {merge}"
    command = ["vllm", "serve", str(config.get("base_model_name_or_path") or "BASE")]
    command += ["--revision", str(config["revision"])] if config.get("revision") else []
    command += ["--tokenizer", folder] if result.has("tokenizer_config.json") else []  # it has the trained template
    command += ["--enable-lora", "--max-lora-rank", str(room), *options]
    module = {"name": Path(result.name).name, "path": folder}
    if any("experts" in target for target in config.get("target_parameters") or ()):
        stacked = json.dumps(module | {"is_3d_lora_weight": True})
        return shlex.join([*command, "--enable-mixed-moe-lora-format", "--lora-modules", stacked])
    is_plain = not set(folder) & set(",=")
    return shlex.join([*command, "--lora-modules", "=".join(module.values()) if is_plain else json.dumps(module)])


def _obstacles(adapter: Repository, spec: ModelSpec | None, gpus: int | None) -> list[str]:
    """Names what vLLM refuses in an adapter, leaves out, or puts in the wrong place."""
    config = adapter.json(ADAPTER_CONFIG)
    with open_tensors(adapter_file(adapter)) as file:
        modules = {key.partition(".lora_")[0] for key in file.keys()}  # noqa: SIM118

    def adapts(pattern: str) -> bool:
        return any(re.search(rf"\.({pattern})$", module) for module in modules)

    stacks = {target.rpartition(".")[2] for target in config.get("target_parameters") or ()}
    # vLLM gives each GPU one stretch of B. Where the GPUs cannot share out Mamba's groups, a GPU's rows are others.
    divides_groups = spec and gpus and all(mamba.groups % gpus == 0 for mamba in spec.bodies(MambaSpec))
    obstacles = {
        "whole modules": config.get("modules_to_save"),
        "trained tokens": config.get("trainable_token_indices"),
        "DoRA": config.get("use_dora"),
        "biases": config.get("lora_bias") or config.get("bias", "none") != "none",
        "LoRA on routers": adapts(r"gate|router|router\.(layer|proj)"),
        "LoRA on a vision tower": adapts(r"(visual|vision_tower|embed_vision|audio_tower|embed_audio)\..*"),
        "stacked experts that lack a gate's or a down projection's factors": adapts("experts")
        and not {"gate_up_proj", "down_proj"} <= stacks,
        "LoRA on joined input projections, on several GPUs": (gpus != 1 and adapts("in_proj_qkvz|in_proj_ba"))
        or (not divides_groups and adapts("in_proj")),
    }
    return [obstacle for obstacle, is_there in obstacles.items() if is_there]
