"""The activations that each kind of layer saves, and its FLOPs. Tests hold these formulas against measurements."""

import math
from functools import singledispatch
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from moezoo.experts import by_token
from moezoo.kernels.activations import ACTIVATIONS
from moezoo.kernels.attention import suits_flex
from moezoo.kernels.recurrence import RUN
from moezoo.nn.attention import Attention, GroupedQueryAttention
from moezoo.nn.batch import CacheShape, Sublayer
from moezoo.nn.channel_delta import ChannelDeltaRule
from moezoo.nn.compressed import CompressedAttention
from moezoo.nn.decoder import Block
from moezoo.nn.indexer import Indexer
from moezoo.nn.latent import LatentAttention
from moezoo.nn.linear import Linear, Mlp, RMSNorm
from moezoo.nn.moe import Moe
from moezoo.nn.ngrams import NGrams
from moezoo.nn.past import kept_in
from moezoo.nn.recurrent import Recurrent
from moezoo.nn.roles import Role, slots
from moezoo.nn.sparse import SparseAttention, SparseGroupedQueryAttention, SparseLatentAttention
from moezoo.nn.streams import GatedStreams, MixedStreams
from moezoo.nn.transforms import is_recomputed
from moezoo.quant import FORMATS
from moezoo.spec import chunk_size

_FLOAT, _INDEX = 4, 8  # bytes
_META = torch.device("meta")
_RECEIVED_SHARE = 0.75  # tokens that arrive for each row. 8 ranks and top 6 give this; fewer ranks or a larger K less


class Conditions(NamedTuple):
    """The facts about a step that change a layer's memory."""

    itemsize: int  # of the compute dtype
    is_gpu: bool
    compiled: bool
    all_to_all: bool = False
    is_cut: bool = False  # into tiles or ranks' parts


class Memory(NamedTuple):
    """A layer's activations, in bytes for each token."""

    saved: float  # for backward, unless it is recomputed
    working: float = 0  # needed beside that, for a moment
    held: float = 0  # until the end of the step, whatever is recomputed


def block_memory(block: Block, hidden: int, conditions: Conditions, recompute: str) -> Memory:
    state, everything, selective, layers = conditions.itemsize * hidden, 0.0, 0.0, []
    residual = state * max((each.count for each in map(block.mixer_at, range(len(block.names))) if each), default=1)
    for index in range(len(block.names)):
        norm, layer, norm_after = block.branch_modules(index)
        layers.append(layer_memory(layer, conditions))
        in_streams = _in_streams(block.mixer_at(index), residual, conditions)
        # A branch saves its input, and that of each later module. Compiled whole, it norms its input again.
        inputs = 1 + (norm is not None and not _is_one_graph(layer, conditions)) + (norm_after is not None)
        saved = (
            layers[-1].saved + state * inputs + hidden * sum(_in_norm(each, conditions) for each in (norm, norm_after))
        )
        everything += saved + in_streams
        selective += (state if is_recomputed(layer) else saved) + in_streams
    saved = {"none": everything, "selective": selective, "full": residual}[recompute]
    working = everything - saved + max(each.working for each in layers)
    working += (residual > state) * residual * (3 if conditions.compiled else 8)
    return Memory(saved - residual, working, residual + sum(each.held for each in layers))


def _in_streams(mixer: GatedStreams | MixedStreams | None, residual: int, conditions: Conditions) -> float:
    """Counts the streams and the sublayer's output. Gated streams add their normed copy and their gates."""
    if mixer is None:
        return 0
    widened = _FLOAT / conditions.itemsize * (conditions.itemsize < 4)
    if isinstance(mixer, GatedStreams):
        return residual * (
            3 + 1 / mixer.count + (0 if conditions.compiled else widened + mixer.hc_norm.weight.requires_grad)
        )
    sinkhorn = _FLOAT * 2 * mixer.spec.iterations * mixer.count * (mixer.count + 1)
    return residual * (1 + 1 / mixer.count + widened * (mixer.fn.requires_grad and not conditions.is_gpu)) + sinkhorn


def _is_one_graph(layer: Sublayer, conditions: Conditions) -> bool:
    if isinstance(layer, Attention):
        return _uses_flex(layer, conditions) and not isinstance(layer, SparseAttention)
    if isinstance(layer, Recurrent):
        return conditions.compiled and conditions.is_gpu and not conditions.is_cut
    waits = isinstance(layer, Moe) and (conditions.all_to_all or layer.tuned is not None)
    return conditions.compiled and isinstance(layer, Mlp | Moe) and not waits


def _uses_flex(layer: Attention, conditions: Conditions) -> bool:
    return conditions.compiled and conditions.is_gpu and suits_flex(layer.spec.shapes)


def _in_norm(norm: RMSNorm | None, conditions: Conditions) -> int:
    """Counts the bytes for each value beside the input: a float32 copy, and on a CPU the normalised value."""
    if norm is None or conditions.compiled:
        return 0
    return _FLOAT * ((conditions.itemsize < 4) + (norm.weight.requires_grad and not conditions.is_gpu))


def _in_dropout(layer: nn.Module, itemsize: int) -> int:
    """Counts the result and the mask of LoRA's dropout, for each of a layer's projections."""
    adapted = (each for each in layer.children() if isinstance(each, Linear) and each.lora and each.lora.dropout)
    return sum(each.inputs * (itemsize + 1) for each in adapted)


@singledispatch
def layer_memory(layer: Sublayer, conditions: Conditions) -> Memory:
    """Estimates a layer's activations. One with no formula of its own saves the output of each projection."""
    return Memory(conditions.itemsize * sum(len(each.weight) for each in layer.modules() if isinstance(each, Linear)))


@layer_memory.register
def _mlp(mlp: Mlp, conditions: Conditions) -> Memory:
    """Counts the activation's inputs, and if uncompiled, what it makes on the way and its result."""
    size, width, inputs = conditions.itemsize, mlp.spec.width, ACTIVATIONS[mlp.spec.activation].inputs
    saved = size * width * inputs * (1 if conditions.compiled else 2) + _in_dropout(mlp, size)
    return Memory(saved, size * ((inputs + 1) * width + 2 * len(mlp.down_proj.weight)))


@layer_memory.register
def _moe(moe: Moe, conditions: Conditions) -> Memory:
    size, hidden, width, router = conditions.itemsize, moe.hidden_size, moe.spec.width, moe.spec.router
    received = size * hidden * conditions.all_to_all * _RECEIVED_SHARE
    projected = ACTIVATIONS[moe.spec.activation].inputs * width
    row = size * projected + received + 4 * _INDEX
    if lora := moe.experts.any_lora:  # its x @ A.T, and its dropout's masks
        row += size * 2 * lora.rank + (hidden + width) * bool(lora.dropout)
        if conditions.is_gpu and not lora.dropout and by_token.pays(router.experts, lora.rank, router.top_k, size):
            row += size * router.experts * lora.rank / router.top_k * (not conditions.all_to_all)
    shared = (_mlp(moe.shared, conditions).saved if moe.shared else 0) + size * hidden * moe.spec.shared_gate
    # Gemma 4's adds the outputs of the two norms before, the inputs of the two after, and the router's normed input.
    in_norms = hidden * (4 * (size + _in_norm(moe.experts_norm, conditions)) + _FLOAT) if moe.experts_norm else 0
    in_norms += 2 * size * (moe.spec.latent_size or 0)
    # A backward pass has all rows' inputs, outputs and gradients at once, unless it takes an expert at a time.
    at_once = conditions.is_gpu or FORMATS[moe.experts.storage].has_own_gemm
    working = size * (3 * hidden + 2 * projected + 3 * width if at_once else hidden) + 2 * received
    for_balance_loss = 3 * _FLOAT * router.experts + 2 * _INDEX * router.top_k
    return Memory(router.top_k * row + shared + in_norms, max(router.top_k * working, 1.5 * shared), for_balance_loss)


def _in_attention(layer: Attention, conditions: Conditions) -> int:
    queries, keys, values = (heads * size for heads, size in layer.spec.shapes)
    if _uses_flex(layer, conditions):
        in_kernel = values + (layer.sinks is not None) * layer.o_proj.inputs
    elif not conditions.is_gpu and (conditions.itemsize < 4 or layer.sinks is not None):
        in_kernel = values  # and the output, which is the input of o_proj
    else:  # SDPA pads values to the size of the keys, and keeps each document's output beside the joined one
        in_kernel = keys + queries
    size = conditions.itemsize
    return size * (queries + keys + in_kernel + layer.o_proj.inputs) + _in_dropout(layer, size)


@layer_memory.register
def _grouped_query(layer: GroupedQueryAttention, conditions: Conditions) -> Memory:
    spec, saved = layer.spec, _in_attention(layer, conditions)
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    if spec.qk_norm:
        saved += (queries + keys) * (conditions.itemsize + _in_norm(layer.q_norm, conditions))
    if spec.value_norm and not (spec.keys_are_values and spec.qk_norm):
        saved += keys * (conditions.itemsize if conditions.compiled else _FLOAT)
    return Memory(saved + spec.output_gate * 2 * queries * conditions.itemsize)


@layer_memory.register
def _latent(layer: LatentAttention, conditions: Conditions) -> Memory:
    around_norm = 2 * conditions.itemsize + _in_norm(layer.kv_a_layernorm, conditions)
    return Memory(_in_attention(layer, conditions) + around_norm * (layer.spec.kv_rank + (layer.spec.query_rank or 0)))


@layer_memory.register(SparseLatentAttention)
@layer_memory.register(SparseGroupedQueryAttention)
def _sparse(layer: SparseAttention, conditions: Conditions) -> Memory:
    """Counts dense attention, which short documents take and which saves more, and the choice that long ones hold."""
    dense = _latent(layer, conditions) if isinstance(layer, LatentAttention) else _grouped_query(layer, conditions)
    return dense._replace(held=_in_choice(layer.indexer))


def _in_choice(indexer: Indexer | None) -> int:
    return 4 * indexer.spec.top if indexer else 0


@layer_memory.register
def _compressed(layer: CompressedAttention, conditions: Conditions) -> Memory:
    spec, size = layer.spec, conditions.itemsize
    queries, latents = spec.heads * spec.head_size, 2 * (spec.query_rank + spec.head_size)
    saved = size * (3 * queries + layer.o_b_proj.inputs + latents) + _in_dropout(layer, size)
    saved += _FLOAT * queries * (size < 4 and not (conditions.compiled or conditions.is_gpu))
    saved += (size + _FLOAT) * len(layer.compressor.kv_proj.weight) if layer.compressor else 0
    return Memory(saved, size * queries * (2 if conditions.compiled else 4), _in_choice(layer.indexer))


@layer_memory.register
def _ngrams(layer: NGrams, conditions: Conditions) -> Memory:
    residual = conditions.itemsize * layer.conv1d.channels
    return Memory(residual * (5 if conditions.compiled else 12), 4 * residual)


@layer_memory.register
def _recurrent(layer: Recurrent, conditions: Conditions) -> Memory:
    size, chunk, conv = conditions.itemsize, chunk_size(conditions.is_gpu), layer.conv1d
    heads, state = len(layer.A_log), math.prod(layer.state_shape)
    convolution = conv.channels * (2 + layer.A_log.requires_grad * (1 + (conv.kernel_size - 1) / chunk))
    in_chunks = state / chunk + layer.IS_DELTA * heads * chunk
    if _is_one_graph(layer, conditions):  # it lays the heads out again, and keeps the delta rule's transitions
        convolution -= conv.channels
        in_chunks += layer.IS_DELTA * heads * layer.state_shape[-1] ** 2 / chunk * _FLOAT / size
    saved = size * (convolution + in_chunks + layer.values * (2 if conditions.compiled else 3)) + 6 * _FLOAT * heads
    at_once = _FLOAT * 2 * state / chunk + size * (8 * layer.values + 4 * heads * chunk)
    in_convolution = conv.channels * (3 * size + _FLOAT * (0 if conditions.compiled else 3))
    if isinstance(layer, ChannelDeltaRule):  # its decays, and for a moment its keys as each run of tokens sees them
        saved += layer.keys * _FLOAT * (3.5 if conditions.compiled else 4.5)
        at_once += layer.keys * (chunk // RUN * (size + _FLOAT * (1 if conditions.compiled else 4)) + 2 * _FLOAT)
    return Memory(saved + _in_dropout(layer, size), max(in_convolution, conditions.is_gpu * at_once))


class Carried(NamedTuple):
    """Counts what a block's mixers carry from tile to tile, in bytes."""

    kept: float = 0  # for each token that a later tile looks back on
    seen: float = 0  # for each token that one tile looks back on, while it computes
    each_tile: float = 0
    each_token: float = 0  # an indexer's choice


def carried_by(block: Block, itemsize: int) -> Carried:
    return Carried(*np.sum([layer_carry(layer, itemsize) for layer in block.sublayers.values()], axis=0).tolist())


@singledispatch
def layer_carry(layer: Sublayer, itemsize: int) -> Carried:
    return Carried()


@layer_carry.register
def _attention_carry(layer: Attention, itemsize: int) -> Carried:
    """A tile has the kept rows gathered and joined to its own, the keys and values, and the gradients of both."""
    values = sum(heads * size for heads, size in layer.spec.shapes[1:])
    kept = sum(each[0, :, 0].numel() for each in layer.new_cache(CacheShape(1, 1, torch.float32, _META)).by_row)
    if layer.spec.window:
        return Carried(each_tile=layer.spec.window * kept * itemsize)
    return Carried(kept * itemsize, kept * (3 * itemsize + _FLOAT) + values * itemsize * (1 if kept == values else 4))


@layer_carry.register(SparseLatentAttention)
@layer_carry.register(SparseGroupedQueryAttention)
@layer_carry.register(CompressedAttention)
@layer_carry.register(NGrams)
def _declared_carry(layer: SparseAttention | CompressedAttention | NGrams, itemsize: int) -> Carried:
    """In a row, a block's entry is kept with its last token, and the other tokens have zeros."""
    kept = sum(each.size for each in kept_in(layer) if each.window is None)
    windows = sum(each.size * each.window for each in kept_in(layer) if each.window)
    indexer = layer.sparse.indexer if isinstance(layer, SparseAttention) else getattr(layer.spec, "indexer", None)
    return Carried(
        kept * itemsize, kept * (4 * itemsize + _FLOAT), windows * itemsize, 4 * indexer.top if indexer else 0
    )


@layer_carry.register
def _recurrent_carry(layer: Recurrent, itemsize: int) -> Carried:
    history = layer.conv1d.channels * layer.conv1d.kernel_size * itemsize
    return Carried(each_tile=_FLOAT * math.prod(layer.state_shape) + history)


def weight_flops(layer: Sublayer) -> float:
    """Counts one token's products with weights, forward and backward. Only the active experts count."""
    if not isinstance(layer, Moe):
        return _matrix_flops(layer)
    dense = sum(_matrix_flops(each) for each in layer.children() if each not in (layer.experts, layer.tuned))
    return dense + routed_flops(layer)


def routed_flops(moe: Moe) -> float:
    """A tuned expert replaces a frozen one, and adds only its weights' gradients."""
    routed = _matrix_flops(moe.experts) + (_matrix_flops(moe.tuned) / 3 if moe.tuned else 0)
    return routed * moe.spec.router.top_k / moe.spec.router.experts


def _matrix_flops(module: nn.Module) -> int:
    """Counts 2 FLOPs a weight for forward, 2 for the input's gradient, and 2 more if the weight is trained."""
    matrices = (slot for slot in slots(module) if slot.role.decays and slot.role is not Role.TABLE)
    return sum(slot.values * (6 if slot.tensor.requires_grad else 4) for slot in matrices)


def mixing_flops(layer: Sublayer, lengths_N: NDArray[np.int64]) -> int:
    """Counts the FLOPs between the tokens of documents of these lengths, forward and backward."""
    if isinstance(layer, Recurrent):  # writing and reading the state, and not the further products of the chunked form
        return 6 * int(lengths_N.sum()) * math.prod(layer.state_shape) * (2 + layer.IS_DELTA)
    if isinstance(layer, CompressedAttention):
        spec, top = layer.spec, layer.indexer.spec.top if layer.indexer else None
        entries = _pairs(lengths_N // spec.ratio, top) * spec.ratio if spec.ratio else 0
        return 12 * (_pairs(lengths_N, spec.window) + entries) * spec.heads * spec.head_size + _scoring(
            layer, lengths_N
        )
    if not isinstance(layer, Attention):
        return 0
    (heads, size), _, (_, value_size) = layer.spec.shapes
    if isinstance(layer, SparseAttention):
        pairs = _pairs(lengths_N, layer.sparse.indexer.top * layer.sparse.indexer.ratio)
        return 6 * pairs * heads * (size + value_size) + _scoring(layer, lengths_N)
    return 6 * _pairs(lengths_N, layer.spec.window) * heads * (size + value_size)


def _pairs(lengths_N: NDArray[np.int64], most_seen: int | None) -> int:
    seen_N = lengths_N.clip(max=most_seen) if most_seen else lengths_N
    return int((seen_N * (seen_N + 1) // 2 + (lengths_N - seen_N) * seen_N).sum())


def _scoring(layer: SparseAttention | CompressedAttention, lengths_N: NDArray[np.int64]) -> int:
    """Counts an indexer's products, which it takes only forward, in the documents that are over its budget."""
    if layer.indexer is None:
        return 0
    spec = layer.indexer.spec
    return 2 * _pairs(lengths_N[lengths_N // spec.ratio > spec.top], None) // spec.ratio * spec.heads * spec.head_size
