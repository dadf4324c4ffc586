"""bfloat16 weights and state with stochastic rounding = float32, on average."""

import pytest
import torch

import moezoo
from moezoo.kernels.compile import Compiler
from moezoo.recipe import OptimizerSettings
from moezoo.train import optimizer as rounding
from moezoo.train.optimizer import Optimizer
from tests import tiny


def descend(start, grads, precision, *, compiled=False, lr=1e-4, **settings):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(start.to(getattr(torch, precision), copy=True))
    settings = OptimizerSettings(precision=precision, **settings)
    optimizer = Optimizer(torch.nn.ParameterList([weight]), settings, Compiler() if compiled else None)
    for number, grad in enumerate(grads, 1):
        weight.grad = grad.to(weight.dtype, copy=True)
        optimizer.step(number, lr, optimizer.squared_norm().sqrt().item())
    return weight.detach(), (optimizer.exp_avgs["0"], optimizer.exp_avg_sqs["0"])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
def test_updates_too_small_for_bfloat16_add_up(compiled, sign):
    ones = sign * torch.ones(100, 101)
    weight, (mean, square) = descend(ones, [ones] * 100, "bfloat16", compiled=compiled, clip=0.0)
    assert weight.float().mean().item() == pytest.approx(sign * 0.99, abs=3e-4)
    assert square.float().mean().item() == pytest.approx(1 - 0.999**100, rel=3e-3)
    assert 2 * weight.nbytes + mean.nbytes + square.nbytes == 8 * weight.numel()


@pytest.mark.parametrize("value", [1.0, 1.001, -1.999, 0.3337, 7e-12, -123456.7, 0.0])
def test_rounding_picks_a_neighbour_without_bias(value):
    noise = rounding.uniform_noise(200_000, torch.device("cpu"))
    rounded = rounding.round_stochastically(torch.full_like(noise, value), noise)
    assert torch.equal(rounded.bfloat16().float(), rounded)
    assert len(rounded.unique()) == (1 if value in (0, 1) else 2)
    assert rounded.double().mean().item() == pytest.approx(value, rel=6e-5, abs=0)


def test_decay_clipping_and_bias_correction_match_float32():
    torch.manual_seed(0)
    start, grads = torch.randn(50, 40).bfloat16(), [torch.randn(50, 40) * scale for scale in (0.01, 3, 0.1, 1)]
    narrow, wide = (descend(start, grads, p, lr=0.3, weight_decay=0.2, eps=1e-2)[0] for p in ("bfloat16", "float32"))
    assert (narrow - wide).norm() < 0.02 * (wide - start).norm()


def test_the_norm_of_many_bfloat16_gradients_is_not_rounded():
    weight = torch.nn.Parameter(torch.zeros(3000, 1001, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    optimizer = Optimizer(torch.nn.ParameterList([weight]), OptimizerSettings(precision="bfloat16"))
    assert optimizer.squared_norm().sqrt().item() == pytest.approx(weight.numel() ** 0.5, rel=1e-5)


@pytest.mark.parametrize(("recipe", "lr"), [("full", 2e-4), ("lora", 1e-3)])
def test_the_loss_curve_follows_float32s(checkpoint, data, recipe, lr):
    """Most weights here are near 0.2, where rounding to nearest would lose an update of 2e-4."""
    settings = {"model.name": checkpoint(dtype=torch.bfloat16), "data.train": data, "model.dtype": "float32"}
    settings |= {"train.steps": 30, "train.compile": False, "optimizer.lr": lr, "optimizer.schedule": "constant"}
    settings |= {"train.batch_examples": 10}
    runs = [
        moezoo.finetune(moezoo.Recipe.load(recipe, overrides=settings | {"optimizer.precision": p}))
        for p in ("bfloat16", "float32")
    ]
    narrow, wide = (torch.tensor([line["loss"] for line in tiny.read_lines(run / "metrics.jsonl")]) for run in runs)
    assert 0 < (narrow - wide).abs().max() < 0.05 * (wide[0] - wide[-1])
