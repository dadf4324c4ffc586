"""Names the dtypes of weights, and rounds trained weights to the one in which they are stored.

A short fine-tune moves most weights by less than half of bfloat16's spacing, so rounding to nearest would put them
back where they began. Rounding up with a probability that grows with the remainder keeps each update on average.
N values.
"""

import zlib

import numpy as np
import torch
from torch import Tensor

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
STORED = "stored"  # the value of model.quantize that keeps these weights packed
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of float32's mantissa
_CHUNK = 2**20  # values at a time, which bounds the temporary memory


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def rounded(tensor: Tensor, dtype: torch.dtype, *key: object) -> Tensor:
    """Returns a copy in `dtype`. A value that `dtype` holds exactly is kept, and one key gives one result anywhere."""
    if tensor.dtype != torch.float32 or dtype not in _DROPPED_BITS:
        return tensor.to(dtype, copy=True).contiguous()
    stream, dropped = np.random.PCG64(zlib.crc32(repr(key).encode())), 2 ** _DROPPED_BITS[dtype] - 1
    result = tensor.new_empty(tensor.shape, dtype=dtype)
    for values_N, result_N in zip(tensor.flatten().split(_CHUNK), result.view(-1).split(_CHUNK), strict=True):
        draws_N = torch.from_numpy(stream.random_raw(len(values_N) // 4 + 1).view(np.int16)[: len(values_N)])
        bits_N = draws_N.to(tensor.device, torch.int32).bitwise_and_(dropped).add_(values_N.view(torch.int32))
        truncated_N = bits_N.bitwise_and_(~dropped).view(torch.float32)
        result_N.copy_(values_N.where(values_N.isnan(), truncated_N))  # the sum can carry out of a NaN's bits
    return result
