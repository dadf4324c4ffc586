"""What each `auto` in a recipe comes to on this machine, by simple rules."""

import torch

from moezoo.console import say
from moezoo.data.examples import Examples
from moezoo.errors import ResourceError, UsageError
from moezoo.loading import dtype_name
from moezoo.ops.compiled import missing_compiler
from moezoo.ops.gemm import cpu_has_native
from moezoo.ranks import on_first_rank
from moezoo.recipe import Recipe
from moezoo.spec import ModelSpec, MoeSpec


def compute_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    if recipe.model.dtype != "auto":
        return getattr(torch, recipe.model.dtype)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if cpu_has_native(torch.bfloat16) else torch.float32


def frozen_dtype(recipe: Recipe, device: torch.device) -> torch.dtype | None:
    """The dtype to hold frozen weights in, or None for as they are stored."""
    dtype = compute_dtype(recipe, device)
    # A CPU widens frozen 16-bit weights at each GEMM for almost nothing, which halves their memory.
    return None if dtype == torch.float32 and device.type == "cpu" else dtype


def resolved(recipe: Recipe, spec: ModelSpec, device: torch.device, earlier: Recipe | None) -> Recipe:
    """With a value for each `auto` that bears on the result. A resumed run keeps its dtype on any machine."""
    dtype = dtype_name(compute_dtype(earlier if earlier and recipe.model.dtype == "auto" else recipe, device))
    model = recipe.model.model_copy(update={"dtype": on_first_rank(lambda: dtype)})
    train = recipe.train.model_copy(update={"balance_weight": balance_weight(recipe, spec)})
    return recipe.model_copy(update={"model": model, "train": train})


def micro_batch_tokens(recipe: Recipe, device: torch.device, *examples: Examples) -> int:
    tokens = recipe.train.micro_batch_tokens
    if tokens == "auto":
        return max(recipe.data.max_length, 4096 if device.type == "cuda" else 2048)
    for each in examples:
        check_examples_fit(each, "train.micro_batch_tokens", tokens)
    return tokens


def check_examples_fit(examples: Examples, key: str, tokens: int) -> None:
    if (longest := examples.lengths_N.max(initial=0)) > tokens:
        raise UsageError(
            f"{key} is {tokens}, but the longest example has {longest} tokens and is never split. "
            f"Raise it to {longest}, or cut examples with --set data.max_length={tokens}."
        )


def compiles(recipe: Recipe, device: torch.device) -> bool:
    if recipe.train.compile is False:
        return False
    if missing := missing_compiler(device.type):
        if recipe.train.compile is True:
            raise ResourceError(f"train.compile is true, but {missing}. Install it, or use --set train.compile=false.")
        say(f"Running eagerly, without torch.compile: {missing}.")
    return not missing


def balance_weight(recipe: Recipe, spec: ModelSpec) -> float:
    if recipe.train.balance_weight != "auto":
        return recipe.train.balance_weight
    return 0.0 if recipe.lora else spec.balance.weight


def recompute(
    recipe: Recipe, spec: ModelSpec, tokens: int, dtype: torch.dtype, spare_bytes: int, expert_degree: int = 1
) -> str:
    """The least recomputation with which a micro-batch's activations take under half of the spare memory."""
    if recipe.train.recompute != "auto":
        return recipe.train.recompute
    attention = feed_forward = 0  # values that a token keeps for backward, roughly
    for layer in spec.layers:
        heads, mlp = layer.attention, layer.feed_forward
        attention += 6 * spec.hidden_size + 5 * heads.heads * heads.shapes[0][1]
        if isinstance(mlp, MoeSpec):
            feed_forward += 2 * mlp.router.top_k * mlp.width + (4 * mlp.shared.width if mlp.shared else 0)
            feed_forward += mlp.router.top_k * spec.hidden_size * (expert_degree > 1)  # the rows that it receives
        else:
            feed_forward += 4 * mlp.width
    room = spare_bytes / 2 / (tokens * dtype.itemsize)
    return "none" if attention + feed_forward < room else "selective" if attention < room else "full"
