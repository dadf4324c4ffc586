"""What another trainer's adapter holds for a vision tower, or for any other tensors that are only carried.

It plays no part in the text model. It goes on into each adapter that is written, and is folded in by a merge. A `Tower`
has PEFT's keys, with each module's scale multiplied into its B.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from moezoo.errors import ModelError, some
from moezoo.weights.adapter_names import CHECK_IT, PREFIX, factor_keys
from moezoo.weights.rounding import rounded

Tower = Mapping[str, Tensor]
TOWER_FILE = "tower.safetensors"  # in a checkpoint


def take_tower(
    tensors: dict[str, Tensor], is_carried: Callable[[str], bool], scale_of: Callable[[str], float], name: str
) -> Tower:
    """Takes the tower's part out of an adapter's `tensors`. `scale_of` is given a module's name."""
    tower = {key: tensors.pop(key) for key in list(tensors) if is_carried(key.removeprefix(PREFIX))}
    for module in adapted_modules(tower):
        if missing := set(factor_keys(module)) - tower.keys():
            raise ModelError(f"The adapter {name} lacks {some(missing)}. {CHECK_IT}")
        tower[factor_keys(module)[1]] *= scale_of(module)
    return tower


def stored_tower(folder: Path) -> Tower:
    return load_file(folder / TOWER_FILE) if (folder / TOWER_FILE).exists() else {}


def adapted_modules(tower: Tower) -> list[str]:
    return sorted({key.removeprefix(PREFIX).partition(".lora_")[0] for key in tower if ".lora_" in key})


def whole_tensors(tower: Tower) -> list[str]:
    return sorted(key.removeprefix(PREFIX) for key in tower if ".lora_" not in key)


def tower_rank(tower: Tower) -> int:
    return max((len(tower[factor_keys(module)[0]]) for module in adapted_modules(tower)), default=0)


def pack_tower(tower: Tower, rank: int, scale: float) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors for an adapter of this rank and scale. A convolution's factors have more dimensions."""
    for key, tensor in tower.items():
        if ".lora_A." in key:
            tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, rank - len(tensor)))
        elif ".lora_B." in key:
            tensor = F.pad(tensor / scale, (0, 0) * (tensor.ndim - 2) + (0, rank - tensor.shape[1]))
        yield key, tensor


def check_tower_fits(tower: Tower, shapes: Mapping[str, tuple[int, ...]], base: str) -> None:
    wanted = {key: tuple(tower[PREFIX + key].shape) for key in whole_tensors(tower)}
    for module in adapted_modules(tower):
        a, b = (tower[key] for key in factor_keys(module))
        wanted[f"{module}.weight"] = (len(b), *a.shape[1:]) if b.shape[1:2] == a.shape[:1] else ()
    if unfit := [key for key, shape in wanted.items() if shapes.get(key) != shape]:
        raise ModelError(f"The adapter's {some(unfit)} cannot be merged, as {base} has no such tensor. {CHECK_IT}")


def folded(tower: Tower, key: str, tensor: Tensor) -> Tensor:
    """Returns one of the base's carried tensors with the adapter merged into it."""
    a_key, b_key = factor_keys(key.removesuffix(".weight"))
    if a_key in tower:
        change = (tower[b_key].flatten(1) @ tower[a_key].flatten(1)).view_as(tensor)
        return rounded(tensor.float() + change, tensor.dtype, key)
    return tower[PREFIX + key].to(tensor.dtype) if PREFIX + key in tower else tensor
