"""SDPA per document = blocks of queries = FlexAttention = the slow reference, on rows and on trees."""

from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention

import moezoo
from moezoo.experts import reference
from moezoo.kernels import attention
from moezoo.kernels.tree import Tree, query_blocks
from tests import tiny

LENGTHS = [1, 290, 7, 130, 22]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])
SINKS = torch.tensor([-1.0, 0.3, 2, 4], requires_grad=True)
TREES = {
    "flat": Tree.flat(LENGTHS),
    "forked": Tree.grow([7, 150, 290, 290, 260, 9, 149, 20, 3], [0, 0, 140, 290, 200, 3, 9, 0, 2])[0],
}


@pytest.fixture
def flex_on_cpu(monkeypatch):
    """Uncompiled, and with its check of the device removed, FlexAttention has a backward pass on a CPU too."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(attention, "_compiled_flex", lambda *_: attention._flex)


def inputs(kv_heads=2, value_size=16, tokens=450):
    torch.manual_seed(0)
    shapes = [(4, 16), (kv_heads, 16), (kv_heads, value_size)]
    return [torch.randn(tokens, *shape, requires_grad=True) for shape in shapes]


def attend_by(path, tree, window):
    if path == "flex":
        ends = None if tree.is_flat else torch.from_numpy(tree.ends())
        return attention.Flex(torch.from_numpy(tree.positions()), window, ends_U=ends)
    if path == "a GPU's blocks":
        return partial(attention._in_blocks, list(query_blocks(tree.tokens(), window, torch.device("cpu"))))
    return attention.without_flex(tree, window)


def results(attend, qkv, scale, sinks):
    out = attend(*qkv, scale, sinks_H=sinks)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(out.dtype)
    return out, *torch.autograd.grad(out, qkv if sinks is None else [*qkv, sinks], grad)


def expected_results(tree, window, qkv, scale, sinks):
    attend = partial(reference.attention, positions_T=torch.from_numpy(tree.positions()), window=window)
    return results(attend, [x.float() for x in qkv], scale, sinks)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("path", ["cpu", "a GPU's blocks", "flex"])
@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
@pytest.mark.parametrize("window", [None, 5, 200])
@pytest.mark.parametrize(
    ("sizes", "sinks"), [((2, 16), None), ((4, 10), None), ((1, 24), SINKS)], ids=["grouped-query", "latent", "sinks"]
)
def test_outputs_and_gradients_match_the_reference(flex_on_cpu, path, tree, window, sizes, sinks):
    arguments = inputs(*sizes, sum(tree.spans)), 0.3, sinks
    tiny.assert_close(results(attend_by(path, tree, window), *arguments), expected_results(tree, window, *arguments))


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("queries", [1, 7, 30])
def test_a_documents_last_queries_see_their_sinks(window, queries):
    q, k, v = inputs(tokens=30)
    outs = (
        attention.sdpa(q[-queries:], k, v, 0.3, window, SINKS),
        reference.attention(q, k, v, 0.3, torch.arange(30), window, SINKS)[-queries:],
    )
    tiny.assert_close(*((out, *torch.autograd.grad(out.sin().sum(), (q, k, v, SINKS))) for out in outs))


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
@pytest.mark.parametrize(
    ("window", "sizes", "sinks"), [(None, (2, 16), None), (100, (4, 10), SINKS + 75)], ids=["plain", "sinks"]
)
def test_bfloat16_gradients_hold_with_large_scores(monkeypatch, is_native, tree, window, sizes, sinks):
    monkeypatch.setattr("moezoo.kernels.gemm.cpu_has_native", lambda dtype: is_native)
    # Scores are near 70, which bfloat16 would hold to the nearest 0.5.
    arguments = [(x + 3).bfloat16() for x in inputs(*sizes, sum(tree.spans))], 0.5, sinks
    actual, expected = results(attend_by("cpu", tree, window), *arguments), expected_results(tree, window, *arguments)
    assert all((a - e).norm() < 0.06 * e.norm() for a, e in zip(actual, expected, strict=True))


@pytest.mark.parametrize("sinks", [None, SINKS], ids=["plain", "sinks"])
@pytest.mark.parametrize("keys", [4096, 32])
def test_bfloat16_gradients_hold_with_scores_in_the_thousands(monkeypatch, sinks, keys):
    """Granite's first layer has such scores."""
    monkeypatch.setattr("moezoo.kernels.cpu_attention._MAX_KEYS", keys)
    monkeypatch.setattr("moezoo.kernels.gemm.cpu_has_native", lambda dtype: True)
    tree, (q, k, v) = Tree.flat([90]), inputs(2, 16, 90)
    arguments = [x.bfloat16() for x in (30 * q + 30, k + 10, v)], 0.5, sinks
    actual, expected = results(attend_by("cpu", tree, None), *arguments), expected_results(tree, None, *arguments)
    assert all((a - e).norm() < 0.06 * e.norm() for a, e in zip(actual[:4], expected[:4], strict=True))


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
def test_gradients_are_the_same_with_a_few_keys_at_a_time(monkeypatch, tree, window):
    monkeypatch.setattr("moezoo.kernels.cpu_attention._MAX_KEYS", 64)
    arguments = inputs(tokens=sum(tree.spans)), 0.3, SINKS
    tiny.assert_close(results(attend_by("cpu", tree, window), *arguments), expected_results(tree, window, *arguments))


def test_a_query_may_see_none_of_its_blocks_first_keys():
    """The CPU's kernel takes 512 keys at a time."""
    tree, arguments = Tree.flat([600, 40]), (inputs(tokens=640), 0.3, SINKS)
    tiny.assert_close(results(attend_by("cpu", tree, 590), *arguments), expected_results(tree, 590, *arguments))


@pytest.mark.parametrize("window", [None, 5, 200])
def test_a_trees_block_mask_misses_no_block_and_skips_no_masking(window):
    tree = Tree.grow([700, 450, 600, 130, 300], [0, 400, 270, 0, 129])[0]
    mask = attention.document_mask(torch.from_numpy(tree.positions()), window, torch.from_numpy(tree.ends()))
    mask = mask.for_tokens(*[sum(tree.spans)] * 2)
    expected = flex_attention.create_block_mask(mask.mask_mod, None, None, *mask.seq_lengths, device="cpu")
    assert (mask.to_dense() >= expected.to_dense()).all() and (
        window or torch.equal(mask.to_dense(), expected.to_dense())
    )
    assert torch.equal(mask.full_kv_num_blocks, expected.full_kv_num_blocks)
    assert torch.equal(mask.full_kv_indices, expected.full_kv_indices)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [None, 5, 200])
@pytest.mark.parametrize("rows", [slice(128, 440), slice(301, 600), slice(512, 770), slice(900, 1200)], ids=str)
def test_a_stretch_attends_to_earlier_tokens_as_the_whole_row_does(flex_on_cpu, window, rows):
    tree = Tree.grow([700, 450, 600, 130, 300], [0, 400, 270, 0, 129])[0]
    earlier = tree.tokens().looked_back_on(rows, window)
    tokens, (q, k, v) = tree.tokens().stretch(rows, earlier), inputs(tokens=sum(tree.spans))
    depths, ends = map(torch.from_numpy, tokens[:2])
    expected = attention.without_flex(tree, window)(q, k, v, 0.3, SINKS)[rows]
    arguments = q[rows], *(torch.cat([x[earlier], x[rows]]) for x in (k, v)), 0.3, SINKS
    for attend in (
        attention.Flex(depths, window, None, ends, len(earlier)),
        attention.without_flex(tokens, window),
        partial(attention._in_blocks, list(query_blocks(tokens, window, torch.device("cpu")))),
    ):
        tiny.assert_close(attend(*arguments), expected)

    mask = attention.document_mask(depths, window, ends, len(earlier)).for_tokens(len(expected), len(depths))
    exact = flex_attention.create_block_mask(mask.mask_mod, None, None, *mask.seq_lengths, device="cpu")
    assert (mask.to_dense() >= exact.to_dense()).all()
    assert torch.equal(mask.full_kv_num_blocks, exact.full_kv_num_blocks)
    assert torch.equal(mask.full_kv_indices, exact.full_kv_indices)


@pytest.mark.parametrize("window", [None, 5, 128, 129, 256])
@pytest.mark.parametrize("lengths", [LENGTHS, [512], [128, 384], [127, 1, 385, 127]], ids=str)
def test_block_mask_lists_the_blocks_that_torch_finds(lengths, window):
    """The uncompiled kernel ignores the lists of blocks, so they get a test of their own."""
    mask = attention.document_mask(torch.cat([torch.arange(length) for length in lengths]), window)
    mask = mask.for_tokens(*[sum(lengths)] * 2)
    expected = flex_attention.create_block_mask(mask.mask_mod, None, None, sum(lengths), sum(lengths), device="cpu")
    assert torch.equal(mask.to_dense(), expected.to_dense())
    assert torch.equal(mask.full_kv_num_blocks, expected.full_kv_num_blocks)
    assert torch.equal(mask.full_kv_indices, expected.full_kv_indices)
    for name in ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices"):
        assert torch.equal(getattr(mask, name), getattr(expected, name))


@pytest.mark.full
def test_compiled_flex_matches_the_reference():
    qkv = [tensor.detach() for tensor in inputs()]
    tiny.assert_close(attention.Flex(POSITIONS, 200)(*qkv, 0.3), reference.attention(*qkv, 0.3, POSITIONS, 200))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v2"])
def test_a_model_gives_the_same_on_both_paths(flex_on_cpu, monkeypatch, checkpoint, family):
    model, ids = moezoo.from_pretrained(checkpoint(family)), tiny.token_ids(2, 90)
    options = {
        "labels": ids,
        "document_ids": (torch.arange(90) // 40).expand(2, -1),
        "attention_mask": torch.ones(2, 90).triu(0),
    }
    expected = torch.autograd.grad(model(ids, **options).loss, list(model.parameters()))
    monkeypatch.setattr("moezoo.nn.backends.pick_flex", lambda *_: True)
    tiny.assert_close(torch.autograd.grad(model(ids, **options).loss, list(model.parameters())), expected)


def test_flex_that_does_not_compile_gives_way_to_sdpa(monkeypatch, capsys):
    def fails(*_):
        raise torch._dynamo.exc.FailOnRecompileLimitHit("too many")

    monkeypatch.setattr(attention, "_compiled_flex", lambda *_: fails)
    monkeypatch.setattr(attention, "_failed_kinds", set())
    attend, qkv = attention.Flex(POSITIONS, 5, attention.without_flex(Tree.flat(LENGTHS), 5)), inputs()
    tiny.assert_close([attend(*qkv, 0.3), attend(*qkv, 0.3)], 2 * [reference.attention(*qkv, 0.3, POSITIONS, 5)])
    assert capsys.readouterr().err.count("so SDPA is used") == 1
