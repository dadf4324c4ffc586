"""Causal attention within the documents of one packed row.

T tokens, U keys, H query heads, G key-value heads, S head size, V value size, B blocks of tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from moezoo.console import warn
from moezoo.ops.compiled import cause_of, compile_apart, is_compiler_error
from moezoo.ops.cpu_attention import BlockwiseBackward
from moezoo.ops.gemm import gemm_dtype

# (query, key, value, softmax scale) -> output. One is made for each micro-batch and window, and shared by the layers.
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]

FLEX_BLOCK = 128
FLEX_SMALLEST_HEAD = 16
_failed_kinds: set[tuple[object, ...]] = set()  # of calls for which FlexAttention did not compile


def _heads_first(x_THS: Tensor) -> Tensor:
    return x_THS.transpose(0, 1)[None]


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Turns off cuDNN's attention, which torch prefers on an H100 and which builds a plan for every new length."""
    was_enabled = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_enabled)


def _sdpa(q_THS: Tensor, k_UGS: Tensor, v_UGV: Tensor, scale: float, window: int | None) -> Tensor:
    """Attends within one document, whose last T tokens are the queries."""
    queries, keys, head_size, value_size = len(q_THS), len(k_UGS), q_THS.shape[-1], v_UGV.shape[-1]
    mask_TU = None
    if 1 < queries < keys or (window is not None and window < keys):
        mask_TU = q_THS.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        mask_TU = mask_TU.triu(keys - queries - (window or keys) + 1)
    if value_size < head_size:  # the fast kernels want one size
        v_UGV = F.pad(v_UGV, (0, head_size - value_size))
    dtype = gemm_dtype(q_THS.dtype, q_THS.device.type)
    q, k, v = (_heads_first(x.to(dtype)) for x in (q_THS, k_UGS, v_UGV))
    is_causal = mask_TU is None and queries > 1
    is_grouped = q.is_cuda and k.shape[1] < q.shape[1]
    if is_grouped and not cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, mask_TU, 0.0, is_causal, True)):
        # Only the flash kernel shares key heads. Where it cannot run, as in float32, torch would hold every score.
        k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    with _without_cudnn() if q.is_cuda else nullcontext():
        gqa = q.shape[1] != k.shape[1]
        out = F.scaled_dot_product_attention(q, k, v, mask_TU, is_causal=is_causal, scale=scale, enable_gqa=gqa)
    return out.squeeze(0).transpose(0, 1)[..., :value_size].to(q_THS.dtype)


def _one_document(q_THS: Tensor, k_TGS: Tensor, v_TGV: Tensor, scale: float, window: int | None) -> Tensor:
    if q_THS.is_cpu and gemm_dtype(q_THS.dtype, "cpu") == torch.bfloat16 and (window is None or window >= len(q_THS)):
        return BlockwiseBackward.apply(_sdpa, q_THS, k_TGS, v_TGV, scale)
    return _sdpa(q_THS, k_TGS, v_TGV, scale, window)


def per_document(lengths: Sequence[int], window: int | None) -> Attend:
    """Returns attention that calls SDPA on one document at a time."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # traced, each new set of lengths would compile again
    def attend(q_THS: Tensor, k_TGS: Tensor, v_TGV: Tensor, scale: float) -> Tensor:
        documents = zip(*(x.split(list(lengths)) for x in (q_THS, k_TGS, v_TGV)), strict=True)
        return torch.cat([_one_document(q, k, v, scale, window) for q, k, v in documents])

    return attend


class KeyValueCache:
    """Holds one layer's keys and values for each document that is being decoded."""

    def __init__(self, window: int | None, *, keys_are_values: bool = False) -> None:
        self.window, self.keys_are_values = window, keys_are_values
        self.past: dict[int, tuple[Tensor, Tensor]] = {}

    def extend(self, documents: Sequence[int], lengths: Sequence[int]) -> Attend:
        """Returns attention for a row that holds this many new tokens of each of these documents."""

        def attend(q_THS: Tensor, k_TGS: Tensor, v_TGV: Tensor, scale: float) -> Tensor:
            outputs = []
            parts = (x.split(list(lengths)) for x in (q_THS, k_TGS, v_TGV))
            for document, q, k, v in zip(documents, *parts, strict=True):
                if document in self.past:
                    k = torch.cat([self.past[document][0], k])
                    v = k if self.keys_are_values else torch.cat([self.past[document][1], v])
                self.past[document] = k, v
                outputs.append(_sdpa(q, k, v, scale, self.window))
            return torch.cat(outputs)

        return attend


def document_mask(positions_T: Tensor, window: int | None) -> BlockMask:
    """Builds the block mask from each block's first and last token, and not from all T * T pairs."""
    tokens = len(positions_T)
    reach_T = F.pad(positions_T, (0, -tokens % FLEX_BLOCK))
    if window is not None:
        reach_T = reach_T.clamp(max=window - 1)
    earliest_T = torch.arange(len(reach_T), device=reach_T.device) - reach_T  # never falls from one token to the next
    starts_B = torch.arange(0, tokens, FLEX_BLOCK, device=reach_T.device)
    by_block = earliest_T.view(-1, FLEX_BLOCK)
    touched_BB = (starts_B + FLEX_BLOCK > by_block[:, :1]).tril()
    whole_BB = (starts_B >= by_block[:, -1:]).tril(-1)

    def listed(chosen_BB: Tensor) -> tuple[Tensor, Tensor]:
        chosen = chosen_BB[None, None].int()
        return chosen.sum(dim=-1).int(), chosen.argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(
        *listed(touched_BB & ~whole_BB),
        *listed(whole_BB),
        BLOCK_SIZE=FLEX_BLOCK,
        mask_mod=lambda batch, head, query, key: (key <= query) & (key >= earliest_T[query]),
        seq_lengths=(tokens, tokens),
    )


def _flex(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float) -> Tensor:
    """Compiled, this returns no view, just as SDPA does not, so that the region after either has one graph."""
    out = flex_attention(q, k, v, block_mask=mask, scale=scale, enable_gqa=True)
    return out.squeeze(0).transpose(0, 1).contiguous()


@cache
def _compiled_flex(*kind: object) -> Callable[..., Tensor]:
    """Gives each kind of call its own cache of graphs, in which only the number of tokens varies."""
    return compile_apart(_flex, dynamic=None)


def flex(positions_T: Tensor, window: int | None, otherwise: Attend | None = None) -> Attend:
    """Returns FlexAttention over the whole row, which gives way to `otherwise` if it does not compile."""
    mask = document_mask(positions_T, window)

    def attend(q_THS: Tensor, k_TGS: Tensor, v_TGV: Tensor, scale: float) -> Tensor:
        q, k, v = map(_heads_first, (q_THS, k_TGS, v_TGV))
        if torch.compiler.is_compiling():
            return _flex(q, k, v, mask, scale)
        tensors = [(x.shape[1:], x.dtype, x.device, x.requires_grad) for x in (q_THS, k_TGS, v_TGV)]
        kind = (*tensors, scale, torch.is_grad_enabled(), q_THS.is_inference())
        if otherwise is None or kind not in _failed_kinds:
            try:
                return _compiled_flex(*kind)(q, k, v, mask, scale)
            except Exception as error:
                if otherwise is None or not is_compiler_error(error):
                    raise
                _failed_kinds.add(kind)
                warn(f"FlexAttention did not compile ({cause_of(error)}), so SDPA is used.", any_rank=True)
        return otherwise(q_THS, k_TGS, v_TGV, scale)

    return attend
