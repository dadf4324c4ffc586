"""Cached = uncached, and sampling."""

import pytest
import torch

import moezoo
from moezoo.inference.generation import Sampling
from moezoo.ops.kv_cache import KeyValueCache
from tests import tiny

IDS = tiny.token_ids(2, 7)


@pytest.mark.parametrize("query_rank", [None, 14])
def test_latent_attention_caches_its_latents_alone_and_keeps_its_lora(checkpoint, monkeypatch, query_rank):
    caches, extend = [], KeyValueCache.extend
    monkeypatch.setattr(KeyValueCache, "extend", lambda cache, *rows: caches.append(cache) or extend(cache, *rows))
    moezoo.add_lora(model := moezoo.from_pretrained(checkpoint("deepseek_v2", q_lora_rank=query_rank)))
    output = moezoo.generate(tiny.randomize_lora(model), IDS, max_new_tokens=9)
    assert torch.equal(output[:, 7:], model(output).logits.argmax(dim=-1)[:, 6:-1])
    keys, values = caches[-1].past[0]
    assert keys is values and keys.shape == (15, 1, 20 + 8)


def test_a_seed_repeats_a_sample_and_leaves_the_global_generator_alone(checkpoint):
    model, state = moezoo.from_pretrained(checkpoint()), torch.get_rng_state()
    first, again, other = (moezoo.generate(model, IDS, max_new_tokens=8, temperature=1, seed=s) for s in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("top_p", "expected"), [(0.3, [0, 1, 0, 0]), (0.7, [0, 5 / 8, 0, 3 / 8]), (1, [0.05, 0.5, 0.15, 0.3])]
)
def test_top_p_keeps_the_likeliest_tokens_that_reach_it(top_p, expected):
    logits = torch.tensor([0.05, 0.5, 0.15, 0.3]).log().expand(20_000, -1)
    chosen = Sampling(1.0, top_p).choose(logits, torch.Generator().manual_seed(0))
    assert (chosen.bincount(minlength=4) / 20_000).tolist() == pytest.approx(expected, abs=0.015)


def test_the_command_streams_the_same_sample(command, checkpoint):
    tokenizer, options = moezoo.load_tokenizer(checkpoint()), {"temperature": 2.0, "top_p": 0.9, "seed": 3}
    ids = moezoo.generate(moezoo.from_pretrained(checkpoint()), torch.tensor([tokenizer.encode("hi")]), **options)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    arguments = ("generate", checkpoint(), "--prompt=hi", "--raw", "--max-new-tokens=64", "--set=model.dtype=float32")
    assert command(*arguments, *flags).out == tokenizer.decode(ids[0, 3:], skip_special_tokens=True) + "\n"
    assert "top_p must be" in command(*arguments, "--top-p=0", status=2).err
