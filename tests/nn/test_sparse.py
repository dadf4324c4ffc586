"""Sparse attention, and the other layers that look along a token's ancestors."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import moezoo
from moezoo.inference.cache import CachedModel, Capacity, split_shared
from moezoo.kernels import sparse
from moezoo.nn.batch import Batch, Context
from moezoo.nn.indexer import Indexer
from moezoo.nn.tiles import Carry, Tile, Tiles
from tests import tiny
from tests.runs import rewind

CPU, IDS = torch.device("cpu"), tiny.token_ids()
FAMILIES = pytest.mark.parametrize("family", ["glm_moe_dsa", "qwen4_exp", "deepseek_v4", "glm5_next"])


@pytest.mark.parametrize("kind", ["groups", "sinks", "latent"])
def test_gathered_attention_in_chunks_is_masked_attention(monkeypatch, kind):
    monkeypatch.setattr(sparse, "CPU_CHUNK_VALUES", 1)
    torch.manual_seed(0)
    places = torch.rand(37, 50).topk(9).indices.masked_fill(torch.rand(37, 9) < 0.3, -1)
    places[:, 0], groups = places[:, 0].where(places[:, 0] >= 0, 50), 2 if kind == "groups" else 1
    shapes = (37, 6, 10), (51, groups, 17), (6,), (6, 10, 17), (6, 17, 7)
    q, table, sinks, key, value = (torch.randn(shape, requires_grad=True) for shape in shapes)
    given = {"groups": [q, table], "sinks": [q, table, sinks], "latent": [q, table, None, key, value]}[kind]
    actual = sparse.attend(sparse.Seen(places.__getitem__, 0.2, 17 if kind == "latent" else 7), *given)

    rows = table.repeat_interleave(6 // groups, dim=1).transpose(0, 1)
    k, v = (rows @ key.mT, rows @ value) if kind == "latent" else (rows[..., :10], rows[..., -7:])
    is_seen = (places[..., None] == torch.arange(51)).any(dim=1)
    scores = (0.2 * q.transpose(0, 1) @ k.mT).masked_fill(~is_seen, -torch.inf)
    sink = sinks if kind == "sinks" else torch.full((6,), -torch.inf)
    expected = (torch.cat([scores, sink[:, None, None].expand(6, 37, 1)], dim=2).softmax(2)[..., :-1] @ v).transpose(
        0, 1
    )
    dy, leaves = torch.randn_like(actual), [each for each in given if each is not None]
    tiny.assert_close(*((y, torch.autograd.grad(y, leaves, dy)) for y in (actual, expected)))


def test_tied_scores_go_to_the_earlier_blocks_wherever_they_lie():
    keys, blocks = torch.tensor([[-1.0], [2.0], [-1.0], [-1.0], [9.0]]), torch.tensor([[7, 9, 2, 5, -1]] * 2)
    chosen = sparse.choose(torch.ones(2, 1, 1), torch.tensor([[1.0], [-1.0]]), keys, blocks, 2, sparse.uncompiled)
    assert chosen.sort().values.tolist() == [[2, 9], [2, 5]]


@FAMILIES
@pytest.mark.parametrize("size", [2, 7])
def test_tiles_of_a_tree_equal_the_whole_row(checkpoint, family, size):
    model, lengths, shared = moezoo.from_pretrained(checkpoint(family)), [17, 16, 5, 2, 11], [0, 10, 4, 1, 0]
    batch, choices = Batch.pack(tiny.token_ids(1, sum(lengths))[0], None, lengths, 1, shared), {}
    whole, tiles = Context(batch, CPU, torch.float32), Tiles(batch.tree, size, CPU)
    for block in model.blocks:
        x, dy = torch.randn(2, batch.computed_tokens, model.spec.residual_size)
        y, carry = block(x.requires_grad_(), block.prepare(whole))[0], Carry()
        expected = y, torch.autograd.grad(y, leaves := [x, *tiny.trained(block)], dy)

        def through(rows, block=block, x=x, carry=carry):
            tile = Tile(tiles, rows, carry)
            context = Context(batch, CPU, x.dtype, tile=tile, choices=choices.setdefault(rows.start, {}))
            return tile, block(x[rows], block.prepare(context))[0]

        y = torch.cat([through(rows)[1] for rows in tiles.rows])
        for tile, part in map(through, reversed(tiles.rows)):
            tile.backward([part], [dy[tile.rows]])
        tiny.assert_close((y, [each.grad for each in leaves]), expected, 1e-3)


@FAMILIES
@torch.no_grad()
def test_decoding_gives_the_uncached_logits_as_its_cache_grows(checkpoint, family):
    model, ids = moezoo.from_pretrained(checkpoint(family)), tiny.token_ids(2, 24)
    expected, cached = model(ids).logits, CachedModel(model, Capacity(2, 16, 32))
    cached.add(split_shared([ids[0, :1].tolist(), ids[1, :8].tolist()]))
    for step in range(12):
        tiny.assert_close(cached.logits([0, 1]), expected[[0, 1], [step, 7 + step]])
        cached.append(ids[[0, 1], [1 + step, 8 + step]].tolist())


@FAMILIES
def test_an_indexer_runs_only_over_its_budget_and_never_in_recomputation(checkpoint, family):
    model, calls = moezoo.from_pretrained(checkpoint(family), recompute="full"), []
    indexers = [module for module in model.modules() if isinstance(module, Indexer)]
    for indexer in indexers:
        indexer.register_forward_hook(lambda module, *_: calls.append(module))
    for ids in (IDS[:, :6], IDS):
        model(ids, labels=ids).loss.backward()
    assert indexers and calls == indexers


@pytest.mark.parametrize("family", ["glm_moe_dsa", "qwen4_exp"])
def test_beyond_the_budget_a_token_saves_no_more_and_only_its_scoring_grows(checkpoint, family):
    model = moezoo.from_pretrained(checkpoint(family))
    layer, found = model.layers[-1].self_attn, []
    for length in (128, 256):
        saved, x = [], torch.randn(length, 48, requires_grad=True)
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t, saved=saved: saved.append(t.numel()) or t, lambda t: t
        )
        with FlopCounterMode(display=False) as counter, hooks:
            layer(x)[0].sum().backward()
        scoring = next(sum(flops.values()) for name, flops in counter.flop_counts.items() if name.endswith(".indexer"))
        found.append((sum(saved), counter.get_total_flops() - scoring))
    assert all(longer <= 2 * shorter for shorter, longer in zip(*found, strict=True))


@pytest.mark.parametrize("family", ["qwen4_exp", "deepseek_v4"])
def test_a_full_run_leaves_indexers_and_tables_as_they_were(checkpoint, train, command, capsys, tmp_path, family):
    settings = {"train__steps": 2, "output__save_every": 1, "optimizer__weight_decay": 0.5, "optimizer__lr": 0.01}
    run, base = train("full", family, **settings), tiny.tensors_in(checkpoint(family))
    assert "in the indexers" in (summary := capsys.readouterr().err) and "residual streams" in summary
    command("export", run / "checkpoints/step-2", "--output=exported")
    tiny.assert_close(tiny.tensors_in(tmp_path / "exported"), result := tiny.tensors_in(run / "final"), 0)
    fixed = ("indexer", "ple_embedding", "tid2eid", "gate.bias", "visual")
    assert {key for key in base if base[key].equal(result[key])} == {k for k in base if any(f in k for f in fixed)}
    rewind(run, 1)
    tiny.assert_close(
        tiny.tensors_in(train("full", family, resume=True, output__dir=run, **settings) / "final"), result, 0
    )


def test_a_vocabulary_cannot_outgrow_the_table_of_experts(train):
    with pytest.raises(moezoo.MoezooError, match="take each token's experts from a fixed table"):
        train("lora", "deepseek_v4", model__add_tokens=[f"<new{n}>" for n in range(12)])
