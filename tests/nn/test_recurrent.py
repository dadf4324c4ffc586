"""The recurrent mixers in chunks equal their token-by-token form, on each document alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from moezoo.kernels import scan
from moezoo.kernels.tree import Tree
from moezoo.nn.batch import Batch, CacheShape, Context, Decoding
from moezoo.nn.decoder import Block
from moezoo.nn.tiles import Carry, Tile, Tiles
from moezoo.nn.transforms import compile_blocks, set_recompute
from moezoo.plan.layers import Conditions, block_memory, mixing_flops
from moezoo.spec import STEEPEST_DECAY, ChannelDeltaSpec, DeltaRuleSpec, LayerSpec, MambaSpec, ModelSpec, SublayerSpec
from tests import tiny

CPU, HIDDEN = torch.device("cpu"), 24
SPECS = {
    "delta": DeltaRuleSpec(2, 6, 10, 7, kernel_size=4),
    "mamba": MambaSpec(6, 7, 10, groups=2, kernel_size=4, norm_groups=2),
    "by channel": ChannelDeltaSpec(6, 7, kernel_size=4, lower_bound=STEEPEST_DECAY),
}
KINDS = pytest.mark.parametrize("kind", SPECS)
# Lengths, and what each document shares with the one before. Ends and forks fall on and off the edges of chunks.
ROWS = {
    "packed": ([19, 1, 2, 2, 8, 3, 30], [0] * 7),
    "tree": ([30, 21, 22, 12, 2, 5, 20, 27], [0, 11, 12, 8, 1, 0, 0, 20]),
}


def reference_recurrence(q_THS, k, v, decay_TH, beta_TH, is_delta):
    """Runs the gated delta rule, or Mamba-2, over one document, token by token. The decay is a log."""
    q_THS, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q_THS, k))
    state, outputs = v.new_zeros(*v.shape[1:], k.shape[-1]), []
    for query, key, value, decay, beta in zip(*(x[..., None] for x in (q_THS, k, v, decay_TH, beta_TH)), strict=True):
        state = decay.view(len(state), 1, -1).exp() * state
        written = beta[..., None] * (value - state @ key if is_delta else value)
        state = state + written @ key.mT
        outputs.append(state @ query)
    return torch.stack(outputs)[..., 0]


@pytest.fixture(params=["in_turn", "at_once"])
def small_chunks(request, monkeypatch):
    monkeypatch.setattr(scan, "takes_all_at_once", lambda device: request.param == "at_once")
    monkeypatch.setattr(scan, "chunk_size", lambda at_once: 8)


def build(spec, hidden=HIDDEN):
    torch.manual_seed(0)
    block = Block(ModelSpec(10, hidden, (), None, 1e-5, False, 0.02), LayerSpec((SublayerSpec("mixer", spec, "norm"),)))
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.3)
    block.mixer.A_log.data -= torch.linspace(0, 5, len(block.mixer.A_log))  # some heads remember across chunks
    if isinstance(spec, ChannelDeltaSpec):
        block.mixer.dt_bias.data -= 20 * torch.randn_like(block.mixer.dt_bias)
    return block


def run(block, x, lengths, shared=(), decoding=None):
    batch = Batch.pack(torch.zeros(sum(lengths)), None, lengths, len(x), shared)
    return block(x, block.prepare(Context(batch, CPU, x.dtype, may_compile=True, decoding=decoding)))[0]


def slowly(block, x):
    mixer, conv = block.mixer, block.mixer.conv1d
    mixed, gates, z = mixer.project(block.norm(x))
    taps = torch.stack(conv.by_lag()[::-1], dim=1)[:, None]
    mixed = F.conv1d(F.pad(mixed.T, (conv.kernel_size - 1, 0)), taps, conv.bias, groups=conv.channels).T
    q, k, v = mixer.heads(mixed)
    v = v.unflatten(1, (len(mixer.A_log), -1))
    gates = (gates[..., :-1], gates[..., -1]) if isinstance(mixer.spec, ChannelDeltaSpec) else gates.unbind(1)
    y = reference_recurrence(q, k, v, *gates, mixer.IS_DELTA)
    return x + mixer.output(y if mixer.IS_DELTA else y + mixer.D[:, None] * v, z)


def with_gradients(block, x, y):
    direction = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return y, *torch.autograd.grad((y * direction).sum(), [x, *block.parameters()])


def both_ways(block, lengths, shared, dtype=torch.float32):
    """Returns the outputs and gradients of a row with filler, and those of each of its documents alone."""
    places = torch.from_numpy(Tree.grow(lengths, shared)[1])
    x = torch.randn(sum(lengths) - sum(shared) + 5, HIDDEN, requires_grad=True)
    alone = torch.cat([slowly(block, document) for document in x[places].split(lengths)])
    return with_gradients(block, x, run(block, x.to(dtype), lengths, shared)[places]), with_gradients(block, x, alone)


def assert_near(actual, expected, tolerance):
    for a, e in zip(actual, expected, strict=True):
        assert (a - e).norm() <= tolerance * e.norm()


@KINDS
@pytest.mark.parametrize("row", ROWS)
def test_a_row_in_chunks_equals_its_documents_token_by_token(small_chunks, kind, row):
    assert_near(*both_ways(build(SPECS[kind]), *ROWS[row]), 2e-5)


@KINDS
@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_whole_chunks_stand_any_decay(monkeypatch, kind, at_once, dtype, tolerance):
    monkeypatch.setattr(scan, "takes_all_at_once", lambda device: at_once)
    block = build(SPECS[kind])
    block.mixer.A_log.data = torch.tensor([-12.0, -4.0, 0.0, 2.0, 4.0, 12.0])
    assert_near(*both_ways(block, [270, 30], [0, 0], dtype), tolerance)


@KINDS
@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("size", [1, 2, 7, 20])
def test_a_state_is_carried_from_tile_to_tile(small_chunks, kind, row, size):
    block, (lengths, shared) = build(SPECS[kind]), ROWS[row]
    batch = Batch.pack(torch.zeros(sum(lengths)), None, lengths, 1, shared)
    x, dy = torch.randn(2, batch.computed_tokens, HIDDEN)
    y = run(block, x.requires_grad_(), lengths, shared)
    expected = y, *torch.autograd.grad(y, [x, *block.parameters()], dy)
    tiles, carry = Tiles(batch.tree, size, CPU), Carry()

    def through(rows):
        context = Context(batch, CPU, x.dtype, tile=Tile(tiles, rows, carry))
        return context.tile, block(x[rows], block.prepare(context))[0]

    y = torch.cat([through(rows)[1] for rows in tiles.rows])
    for tile, part in map(through, reversed(tiles.rows)):
        tile.backward([part], [dy[tile.rows]])
    assert_near([y, x.grad, *(each.grad for each in block.parameters())], expected, 2e-5)


@KINDS
def test_recomputation_changes_nothing(small_chunks, kind):
    block = build(SPECS[kind])
    set_recompute([block], "full")
    assert_near(*both_ways(block, [12, 14], [0, 5]), 2e-5)


@KINDS
@torch.inference_mode()
def test_decoding_continues_each_document(small_chunks, kind):
    block = build(SPECS[kind])
    documents, caches = (
        torch.randn(2, 24, HIDDEN),
        {block.mixer: block.mixer.new_cache(CacheShape(3, 24, torch.float32, CPU))},
    )
    expected, done = [slowly(block, document) for document in documents], [0, 0]
    for rows, lengths in [((1, 0), [2, 11]), (None, [1, 1]), ((0, 1), [10, 1]), (None, [1, 1]), (None, [1])]:
        pairs = zip(rows or range(len(lengths)), lengths, strict=True)
        parts = [(row, slice(done[row], done[row] + length)) for row, length in pairs]
        y = run(block, torch.cat([documents[part] for part in parts]), lengths, decoding=Decoding(caches, rows))
        tiny.assert_close(y, torch.cat([expected[row][span] for row, span in parts]))
        for row, span in parts:
            done[row] = span.stop


def test_a_gpu_takes_one_product_for_each_chunk_of_the_longest_document():
    runs = scan.cut_into_chunks(Tree.flat((256, 1024, 512, 384) * 8).tokens(), 4, torch.device("meta")).runs_N3
    assert runs[:, -1].count_nonzero() == 1024 // scan.chunk_size(is_gpu=True) - 1


@KINDS
def test_compiled_equals_eager_with_no_new_graphs_at_new_lengths(small_chunks, monkeypatch, kind):
    tiny.compile_with(monkeypatch, "eager")
    compile_blocks([block := build(SPECS[kind])])
    assert_near(*both_ways(block, [12, 14], [0, 0]), 2e-5)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near(*both_ways(block, [30, 21, 3], [0, 11, 0]), 2e-5)


@pytest.mark.full
@KINDS
def test_one_graph_serves_a_whole_branch_if_it_takes_all_chunks_at_once(monkeypatch, kind):
    monkeypatch.setattr(scan, "takes_all_at_once", lambda device: True)
    monkeypatch.setattr(scan, "chunk_size", lambda at_once: 8)
    tiny.compile_with(monkeypatch, "aot_eager_decomp_partition")
    compile_blocks([block := build(SPECS[kind])], context=Context(None, CPU, torch.float32, may_compile=True))
    assert "project" not in vars(block.mixer)
    assert_near(*both_ways(block, [12, 14], [0, 0]), 2e-5)
    with torch.compiler.set_stance("fail_on_recompile"):
        for row in [*ROWS.values(), ([2], [0])]:
            assert_near(*both_ways(block, *row), 2e-5)


@pytest.mark.parametrize("kind", ["delta", "mamba"])
def test_declared_flops_are_those_of_the_reference(kind):
    mixer = build(SPECS[kind]).mixer
    shapes = (50, 2, 10), (50, 2, 10), (50, 6, 7), (50, 6), (50, 6)
    with FlopCounterMode(display=False) as counter:
        inputs = [torch.zeros(shape, requires_grad=True) for shape in shapes]
        reference_recurrence(*inputs, mixer.IS_DELTA).sum().backward()
    assert mixing_flops(mixer, np.array([20, 30])) == counter.get_total_flops()


@pytest.mark.parametrize(
    "spec",
    [
        DeltaRuleSpec(2, 4, 48, 64, kernel_size=4),
        MambaSpec(8, 32, 48, groups=2, kernel_size=4),
        ChannelDeltaSpec(4, 48, 4, -5.0),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_declared_saved_bytes_are_the_measured_ones(monkeypatch, spec, compiled):
    block = build(spec, hidden=128)
    if compiled:
        tiny.compile_with(monkeypatch, "aot_eager_decomp_partition")
        compile_blocks([block])

    def saved_bytes(tokens):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            run(block, torch.randn(tokens, 128, requires_grad=True), [tokens])
        return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}.values())

    declared = block_memory(block, 128, Conditions(4, False, compiled), "none")
    assert declared.saved + declared.held == pytest.approx((saved_bytes(256) - saved_bytes(128)) / 128, rel=0.05)
