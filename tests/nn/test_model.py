"""The model as a plain module, in a user's own loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import moezoo
from moezoo.kernels import loss
from moezoo.nn.moe import Router
from tests import tiny

IDS = tiny.token_ids()


def reference_cross_entropy_sum(hidden_TD, head, targets_T, *, cap=None, weights_T=None):
    logits = F.linear(hidden_TD, head)
    losses_T = F.cross_entropy(logits if cap is None else cap * torch.tanh(logits / cap), targets_T, reduction="none")
    return losses_T.sum() if weights_T is None else losses_T @ weights_T


@pytest.fixture(params=tiny.FAMILIES)
def model(request, checkpoint):
    return moezoo.from_pretrained(checkpoint(request.param))


def gradients(model, **options):
    out = model(IDS, labels=IDS, **options)
    return torch.autograd.grad(out.loss + out.aux_loss, [p for p in model.parameters() if p.requires_grad])


def test_packed_documents_match_separate_ones(model):
    documents = IDS[:1].split([6, 1, 12], dim=1)
    document_ids = torch.tensor([[7] * 6 + [3] + [7] * 12])  # an id may come back, for another document
    tiny.assert_close(
        model(IDS[:1], document_ids=document_ids).logits, torch.cat([model(d).logits for d in documents], 1)
    )
    packed, apart = model(IDS[:1], labels=IDS[:1], document_ids=document_ids), [model(d, labels=d) for d in documents]
    assert packed.label_tokens == 16
    tiny.assert_close(packed.loss, sum(out.loss * out.label_tokens for out in apart) / 16)


def test_changing_one_document_leaves_the_next_alone(model):
    document_ids, other = (torch.arange(19) >= 8)[None].long(), torch.cat([IDS[1:, :8], IDS[:1, 8:]], dim=1)
    labels = IDS[:1].masked_fill(document_ids == 0, -100)
    tiny.assert_close(*(model(ids, document_ids=document_ids).logits[:, 8:] for ids in (IDS[:1], other)), 1e-5)
    tiny.assert_close(*(model(ids, document_ids=document_ids, labels=labels).loss for ids in (IDS[:1], other)), 1e-5)


def test_padding_changes_neither_loss_nor_balance(model):
    padded, mask = (torch.nn.functional.pad(tensor, (3, 4)) for tensor in (IDS, torch.ones_like(IDS)))
    plain, out = model(IDS, labels=IDS), model(padded, attention_mask=mask, labels=padded)
    assert (out.loss, out.aux_loss, out.label_tokens) == (plain.loss, plain.aux_loss, plain.label_tokens)


@pytest.mark.parametrize("options", [{"labels": IDS * 0 - 100}, {"labels": IDS, "attention_mask": IDS * 0}])
def test_no_labels_give_a_loss_of_zero_that_backpropagates(model, options):
    out = model(IDS, **options)
    (out.loss + 0 * out.aux_loss).backward()
    assert (out.loss, out.label_tokens) == (0, 0)
    assert not any(parameter.grad.any() for parameter in tiny.trained(model))


@pytest.mark.parametrize("softmax", [None, loss.fused_softmax], ids=["in pieces", "fused"])
@pytest.mark.parametrize(("cap", "weights"), [(None, None), (2.5, torch.linspace(-1, 3, 10))], ids=["plain", "capped"])
@pytest.mark.parametrize("padding", [0, 33])
@pytest.mark.parametrize("chunk", [1, 4, 100])
def test_chunked_loss_matches_the_reference(monkeypatch, chunk, padding, cap, weights, softmax):
    monkeypatch.setattr(loss, "head_padding", lambda *_: padding)
    monkeypatch.setattr(loss, "CPU_CHUNK_LOGITS", 31 * chunk)
    monkeypatch.setattr(loss, "CPU_CACHED_LOGITS", 31 * 3)
    leaves, targets = [torch.randn(rows, 8, requires_grad=True) for rows in (10, 31)], torch.arange(10) * 3
    sums = (
        loss.cross_entropy_sum(*leaves, targets, softmax, cap=cap, weights_N=weights),
        loss.cross_entropies(*leaves, targets, cap=cap) @ (torch.ones(10) if weights is None else weights),
    )
    *actual, expected = [
        (each, torch.autograd.grad(0.3 * each, leaves))
        for each in (*sums, reference_cross_entropy_sum(*leaves, targets, cap=cap, weights_T=weights))
    ]
    tiny.assert_close(actual, [expected] * 2)


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_recomputation_keeps_the_forward_choice_of_tied_experts(checkpoint, monkeypatch, recompute):
    def run(recompute):
        model, ties = moezoo.from_pretrained(checkpoint(), recompute=recompute), torch.Generator().manual_seed(0)
        for block in model.layers:
            block.mlp.router.weight.data.zero_()
        monkeypatch.setattr(
            Router, "choose", lambda _, scores: torch.rand(scores.shape, generator=ties).topk(2).indices
        )
        return gradients(model)

    tiny.assert_close(run(recompute), run("none"), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_recomputation_keeps_less_and_repeats_dropout(checkpoint, monkeypatch, dtype):
    monkeypatch.setattr("moezoo.kernels.gemm.cpu_has_native", lambda dtype: True)
    kept, results = {}, {}
    for recompute in ("none", "selective", "full"):
        torch.manual_seed(0)
        model, sizes = moezoo.from_pretrained(checkpoint(), dtype=dtype, recompute=recompute), []
        moezoo.add_lora(model, dropout=0.3)
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.nbytes) or t, lambda t: t):
            results[recompute] = gradients(tiny.randomize_lora(model).train())
        kept[recompute] = sum(sizes)
    assert kept["full"] < kept["selective"] < kept["none"]
    tiny.assert_close([results["selective"], results["full"]], [results["none"]] * 2, 1e-6)


class GemmDtypes(TorchDispatchMode):
    """Records the dtype of each matrix product, inside custom operators too."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "moezoo":
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        if any(part in operator.__name__ for part in ("mm", "scaled_dot_product")):
            self.seen.add(args[0].dtype)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("backend", ["fused", "bmm", "grouped"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("lora", [False, True])
def test_no_gemm_is_emulated(checkpoint, monkeypatch, backend, dtype, lora):
    monkeypatch.setattr("moezoo.kernels.gemm.cpu_has_native", lambda dtype: False)
    monkeypatch.setattr("moezoo.nn.backends.pick_experts", lambda *_: backend)
    model = moezoo.from_pretrained(checkpoint("deepseek_v2"), dtype=dtype)
    if lora:
        moezoo.add_lora(model)
    with GemmDtypes() as gemms:
        gradients(model)
        moezoo.generate(model, IDS, max_new_tokens=2)
    assert gemms.seen == {torch.float32}


def test_frozen_bfloat16_weights_in_float32_give_the_float32_result(checkpoint):
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        model = moezoo.from_pretrained(checkpoint(dtype=torch.bfloat16), dtype=dtype)
        model.compute_dtype = torch.float32
        moezoo.add_lora(model)
        results.append(gradients(tiny.randomize_lora(model)))
    tiny.assert_close(*results, 1e-6)


def test_autocast_sets_the_compute_dtype(model):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert model(IDS).logits.dtype == torch.bfloat16
        out = model(IDS, labels=IDS)
    out.loss.backward()
    tiny.assert_close(out.loss, model(IDS, labels=IDS).loss, 0.02)
    assert {parameter.grad.dtype for parameter in tiny.trained(model)} == {torch.float32}


def test_a_copy_is_an_independent_model(model):
    twin, logits = copy.deepcopy(model), model(IDS).logits
    moezoo.add_lora(twin)
    assert torch.equal(twin(IDS).logits, logits)
    assert {parameter.dtype for parameter in twin.parameters() if parameter.requires_grad} == {torch.float32}
    assert not torch.equal(tiny.randomize_lora(twin)(IDS).logits, logits)
    assert torch.equal(model(IDS).logits, logits)


def test_sampling_follows_the_seed_and_the_temperature(checkpoint):
    model = moezoo.from_pretrained(checkpoint())

    def sample(seed, temperature):
        torch.manual_seed(seed)
        return moezoo.generate(model, IDS, max_new_tokens=6, temperature=temperature).tolist()

    assert sample(0, 2.0) == sample(0, 2.0) != sample(1, 2.0)
    assert sample(0, 1e-5) == sample(1, 0.0)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model: model(IDS + tiny.VOCAB), "outside the model's vocabulary of 272"),
        (lambda model: model(IDS, labels=IDS * 0 - 1), "labels holds token id -1"),
        (lambda model: model(IDS[0]), r"\[batch, tokens\]"),
        (lambda model: model(IDS, labels=IDS[:, 1:]), "labels must be a tensor with the shape"),
        (lambda model: moezoo.add_lora(model, targets=["qproj"]), "Did you mean q_proj"),
        (lambda model: moezoo.add_lora(model, targets=["experts"]), "match nothing"),
        (lambda model: moezoo.add_lora(model, rank=0), "rank must be a whole number from 1 to 8,192, not 0"),
        (lambda model: moezoo.add_lora(model, expert_rank=10**9), "expert_rank must be"),
        (lambda model: [moezoo.add_lora(model), moezoo.add_lora(model)], "already has LoRA"),
        (lambda model: [moezoo.add_lora(model), moezoo.save_pretrained(model, "out")], "merge_lora"),
        (lambda model: moezoo.save_adapter(model, "out"), "no LoRA"),
        (moezoo.merge_lora, "no LoRA"),
        (lambda model: moezoo.generate(model, IDS[:, :0]), "empty"),
        (lambda model: moezoo.save_pretrained(torch.nn.Linear(1, 1), "out"), "not Linear"),
    ],
)
def test_misuse_is_explained(checkpoint, misuse, message):
    with pytest.raises(moezoo.MoezooError, match=message):
        misuse(moezoo.from_pretrained(checkpoint("llama")))
