"""The dtypes that a model can be held in, by the names that configs and recipes give them."""

import torch

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def frozen_dtype(compute: torch.dtype, is_gpu: bool) -> torch.dtype | None:
    """Returns the dtype to hold frozen weights in, or None for as they are stored."""
    # A CPU widens frozen 16-bit weights at each GEMM for almost nothing, which halves their memory.
    return None if compute == torch.float32 and not is_gpu else compute
