"""Opens a file of tensors, safetensors or PyTorch's own, so that only what is asked for is read."""

import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moezoo.errors import ModelError

WEIGHT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
STORED_DTYPES = WEIGHT_DTYPES | {"F8_E4M3": torch.float8_e4m3fn, "U8": torch.uint8, "BOOL": torch.bool}
STORED_DTYPES |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_NAMES = {dtype: name for name, dtype in STORED_DTYPES.items()}


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        if path.suffix == ".bin":
            yield _Pickled(path)
            return
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from error


def describe(file: Any, key: str) -> tuple[tuple[int, ...], str]:
    """Returns a tensor's shape, and its dtype as safetensors names it."""
    stored = file.get_slice(key)
    if isinstance(stored, Tensor):
        return tuple(stored.shape), _NAMES.get(stored.dtype, str(stored.dtype))
    return tuple(stored.get_shape()), stored.get_dtype()


class _Pickled(dict[str, Tensor]):
    """Gives a PyTorch file the methods of an open safetensors file. Nothing but tensors is unpickled."""

    get_slice = get_tensor = dict.__getitem__

    def __init__(self, path: Path) -> None:
        try:
            # Files from before torch 1.6 are no zip archives, and cannot be mapped.
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            if "zipfile format" in str(error):
                raise ModelError(
                    f"{path} is damaged, or in the format from before torch 1.6, which torch {torch.__version__} does "
                    "not read safely. Use the model's safetensors, or convert it with `moezoo export` on torch 2.13."
                ) from error
            raise ModelError(f"{path} holds more than tensors, or is damaged. Nothing in it was run.") from error
        except Exception as error:  # a cut pickle fails in many ways
            raise _damaged(path, error) from error
        if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
            raise ModelError(f"{path} does not map names to tensors. Save the model's state_dict alone.")
        super().__init__({key: tensor.detach() for key, tensor in content.items()})


def _damaged(path: Path, error: Exception) -> ModelError:
    return ModelError(
        f"{path} is truncated, damaged or unreadable ({error}). Delete it, then download or copy it again."
    )
