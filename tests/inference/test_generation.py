"""Cached = uncached, and sampling."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moezoo
from moezoo.experts import decode as few
from moezoo.inference import cache, generate
from moezoo.inference.cache import CachedModel, Capacity, split_in_order, split_shared
from moezoo.inference.generate import Sampling, decode
from moezoo.kernels import gemm
from moezoo.kernels.gemm import cpu_has_native
from moezoo.nn.decoder import Decoder
from moezoo.spec import GroupedQuerySpec, usual_layer
from tests import tiny

IDS = tiny.token_ids(2, 7)
SYSTEM, TURN, *OWN = tiny.token_ids(5, 20).tolist()
# Equal prompts, one that starts another, nested prefixes, and two that share too little or nothing.
PROMPTS = [SYSTEM + TURN + OWN[0][:2], OWN[1][:1], SYSTEM + OWN[1], SYSTEM, SYSTEM + TURN + OWN[2], SYSTEM + OWN[1]]
PROMPTS += [SYSTEM[:3] + OWN[0][:6]]


def answers(model, prompts, **options):
    found = defaultdict(list)
    for token in decode(model, prompts, Sampling(), **options):
        found[token.prompt].append(token.id)
    return [found[number] for number in range(len(prompts))]


@torch.no_grad()
def assert_greedy(model, prompts, found):
    for prompt, answer in zip(prompts, found, strict=True):
        assert model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].argmax(dim=-1).tolist() == answer


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_prompts_that_share_and_take_turns_in_rows_get_the_uncached_tokens(checkpoint, family):
    moezoo.add_lora(model := moezoo.from_pretrained(checkpoint(family)))
    stops = range(0, tiny.VOCAB, 5)
    found = answers(tiny.randomize_lora(model), PROMPTS, max_new_tokens=7, stops=stops, rows=3)
    assert_greedy(model, PROMPTS, found)
    assert len(set(map(len, found))) > 1
    assert all((len(ids) == 7 or ids[-1] in stops) and not set(ids[:-1]) & set(stops) for ids in found)


@pytest.mark.parametrize("rows", [1, 3, 7])
def test_each_shared_token_is_computed_once_and_then_let_go(checkpoint, monkeypatch, rows):
    model, passes, parts = moezoo.from_pretrained(checkpoint()), [], split_shared(PROMPTS)
    model.embed_tokens.register_forward_hook(lambda module, inputs, output: passes.append(len(output)))
    monkeypatch.setattr(generate, "split_shared", lambda prompts: parts)
    monkeypatch.setattr(cache, "PASS_TOKENS", 25)
    found = answers(model, PROMPTS, max_new_tokens=1, stops=(), rows=rows)
    assert sum(passes) == 4 * 20 + 2 + 1 + 9 and max(passes) <= 25
    assert all(part.kept is None for path in parts for part in path)
    assert_greedy(model, PROMPTS, found)


def test_caches_grow_and_rings_wrap_under_windows_and_sinks(checkpoint, monkeypatch):
    spec = moezoo.from_config(checkpoint("llama"), device="meta").spec
    mixers = (GroupedQuerySpec(4, 2, 12, 0.3, window=window, sinks=True) for window in (5, 27, None))
    model = Decoder(replace(spec, layers=tuple(usual_layer(each, spec.layers[0].sublayers[1].body) for each in mixers)))
    for parameter in model.eval().parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.3)
    monkeypatch.setattr(generate, "FIRST_ROOM", 1)
    monkeypatch.setattr(cache, "_LENGTH_MULTIPLE", 4)
    prompts = [SYSTEM[:18] + own[:3] for own in OWN]
    assert_greedy(model, prompts, answers(model, prompts, max_new_tokens=20, stops=(), rows=2))


@pytest.mark.parametrize("query_rank", [None, 14])
def test_latent_attention_caches_its_latents_alone_and_keeps_its_lora(checkpoint, query_rank):
    moezoo.add_lora(model := moezoo.from_pretrained(checkpoint("deepseek_v2", q_lora_rank=query_rank)))
    output = moezoo.generate(tiny.randomize_lora(model), IDS, max_new_tokens=9)
    assert torch.equal(output[:, 7:], model(output).logits.argmax(dim=-1)[:, 6:-1])
    (latents,) = model.new_caches(2, 15)[model.layers[0].self_attn].by_row
    assert latents.shape == (2, 1, 1 + 15, 20 + 8)


@pytest.mark.parametrize("quantize", ["none", "nf4"])
@pytest.mark.parametrize("tokens", [1, 2, 9], ids=["one token", "gathered", "all experts"])
def test_the_experts_of_a_gpu_step_equal_those_of_training(checkpoint, monkeypatch, quantize, tokens):
    moezoo.add_lora(model := moezoo.from_pretrained(checkpoint("deepseek_v2"), quantize=quantize))
    expected = tiny.randomize_lora(model)(ids := tiny.token_ids(1, tokens)).logits
    monkeypatch.setattr(few, "suits", lambda *given: True)
    monkeypatch.setattr(few, "routed_experts", few.with_static_shapes)
    with torch.no_grad():
        tiny.assert_close(model(ids).logits, expected)


@pytest.mark.parametrize("tokens", [1, 30], ids=["in turn", "at a capacity"])
def test_the_experts_of_a_cpu_step_equal_those_of_training(checkpoint, monkeypatch, tokens):
    monkeypatch.setattr(few, "_CALL_IN_EXPERTS", tokens)
    moezoo.add_lora(model := moezoo.from_pretrained(checkpoint("gpt_oss")))
    expected = tiny.randomize_lora(model)(ids := tiny.token_ids(1, tokens)).logits
    with torch.no_grad():
        tiny.assert_close(model(ids).logits, expected)


needs_bfloat16 = pytest.mark.skipif(not cpu_has_native(torch.bfloat16), reason="only native bfloat16 is packed")


@needs_bfloat16
def test_a_packer_keeps_to_its_room_and_to_the_matrices_that_it_was_given():
    stack, x = torch.randn(3, 512, 512).bfloat16(), torch.randn(5, 512).bfloat16()
    matrices = stack[0].T, stack[0].clone(), *stack
    with (packer := gemm.Packer([stack], 2 * stack[0].nbytes)).in_use():
        for matrix in matrices * (gemm.USES_BEFORE_PACKING + 1):
            assert torch.equal(gemm.packed_linear(x, matrix), torch.nn.functional.linear(x, matrix))
    assert [packer.find(matrix) is not None for matrix in matrices] == [False, False, True, True, False]


@needs_bfloat16
def test_packed_weights_give_the_same_tokens_and_follow_an_update(checkpoint, monkeypatch):
    model = moezoo.from_pretrained(checkpoint(), dtype=torch.bfloat16)
    for _ in range(2):
        outputs = []
        for least in (0, 2**30):
            monkeypatch.setattr(gemm, "MIN_VALUES", least)
            outputs.append(moezoo.generate(model, IDS, max_new_tokens=24))
        assert torch.equal(*outputs)
        for weight in model.parameters():
            weight.detach().neg_()


class Operators(TorchDispatchMode):
    """Counts operators, and fails on one that touches the host."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        tensors = [x for x in tree_leaves((arguments, keywords, result)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta for x in tensors), function
        self.count += 1
        return result


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_step_needs_no_values_and_its_operators_do_not_grow_with_the_rows(checkpoint, family):
    """The meta device has no values to read, and so no shape can depend on them."""
    folder = checkpoint(family, **{"ple_layer_ids": []} if family == "qwen4_exp" else {})  # which the host looks up
    model, counts = moezoo.from_config(folder, device="meta"), []
    with torch.no_grad():
        rows = CachedModel(model, Capacity(32, 64, 64, keeps_experts=True))
        for size in (8, 16):
            with Operators() as operators:
                rows._step(size, 64)
            counts.append(operators.count)
    assert model.stays_on_device and counts[0] == counts[1]
    model.layers[0].register_forward_hook(print)
    assert not model.stays_on_device


def test_the_command_stops_at_the_end_of_a_turn_if_the_model_has_no_generation_settings(
    command, own_checkpoint, monkeypatch
):
    (folder := own_checkpoint()).joinpath("generation_config.json").unlink()
    script = iter([*moezoo.load_tokenizer(folder).encode("yes", add_special_tokens=False), tiny.END])
    monkeypatch.setattr(Sampling, "choose", lambda *given: torch.tensor([next(script)]))
    assert command("generate", folder, "--prompt=hi").out == "yes\n"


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


def test_in_order_only_near_prompts_share():
    system, own = list(range(20)), [[number] * 20 for number in range(12)]
    prompts = [system + each for each in (own[0], own[1], own[1], *own[2:], own[0])]
    paths = split_in_order(prompts)
    assert [[token for part in path for token in part.ids] for path in paths] == prompts
    assert len({path[0] for path in paths}) == 1 and paths[1] == paths[2] and paths[0][1] is not paths[-1][1]
    assert all(part.waiting == sum(part in path for path in paths) for path in paths for part in path)
