"""What each kind of GPU gets, from its description alone."""

import pytest
import torch

from moezoo import quant
from moezoo.kernels import gemm
from moezoo.nn import backends
from moezoo.plan.machine import figures_of, gpus
from moezoo.quant import eight_bit

CUDA, BF16, FP32 = torch.device("cuda"), torch.bfloat16, torch.float32
NEITHER, PROJECTIONS, BOTH = (False, False), (True, False), (True, True)  # the second is a stack of experts
# Capability, KiB of shared memory, the dtype, the experts' backend, and what is multiplied in int8 and in FP8.
CARDS = {
    "Tesla V100-SXM2-32GB": ((7, 0), 96, FP32, "bmm", NEITHER, NEITHER),
    "Tesla T4": ((7, 5), 64, FP32, "bmm", NEITHER, NEITHER),
    "NVIDIA A100-SXM4-80GB": ((8, 0), 164, BF16, "bmm", BOTH, NEITHER),
    "NVIDIA GeForce RTX 3090": ((8, 6), 100, BF16, "bmm", BOTH, NEITHER),
    "NVIDIA GeForce RTX 4090": ((8, 9), 100, BF16, "bmm", BOTH, BOTH),
    "NVIDIA L40S": ((8, 9), 100, BF16, "bmm", BOTH, BOTH),
    "NVIDIA H100 80GB HBM3": ((9, 0), 228, BF16, "grouped", PROJECTIONS, BOTH),
    "NVIDIA H200": ((9, 0), 228, BF16, "grouped", PROJECTIONS, BOTH),
    "NVIDIA B200": ((10, 0), 228, BF16, "grouped", PROJECTIONS, PROJECTIONS),
    "NVIDIA B300 SXM6 AC": ((10, 3), 228, BF16, "grouped", NEITHER, PROJECTIONS),
    "NVIDIA GeForce RTX 5090": ((12, 0), 100, BF16, "bmm", BOTH, BOTH),
}


@pytest.fixture
def insert(monkeypatch):
    def describe(name):
        card = gemm.Card(CARDS[name][0], CARDS[name][1] * 2**10)
        monkeypatch.setattr(gemm, "_described", lambda device: card)
        monkeypatch.setattr(eight_bit, "has_gemm", eight_bit.has_gemm.__wrapped__)
        return card

    return describe


@pytest.mark.parametrize("name", CARDS)
def test_a_card_gets_the_gemms_that_it_has(insert, name):
    insert(name)
    in_8_bits = [
        tuple(eight_bit.gains(code, CUDA, is_stack) for is_stack in (False, True))
        for code in (eight_bit.INT8, eight_bit.FP8)
    ]
    dtype = gemm.native_dtype(CUDA)
    assert (dtype, backends.backends(CUDA, dtype)[0], *in_8_bits) == CARDS[name][2:]
    assert backends.backends(CUDA, FP32)[0] == "bmm" and backends.backends(torch.device("cpu"), dtype)[0] == "fused"


@pytest.mark.parametrize("name", CARDS)
def test_wide_heads_get_small_tiles_where_shared_memory_is_small(insert, name):
    """tests/dry_run compiles these tiles, and so shows that they fit."""
    card, is_small = insert(name), CARDS[name][1] <= 100
    assert not card.flex_tiles(64, BF16)
    assert [bool(card.flex_tiles(*head)) for head in ((192, BF16), (256, BF16), (128, FP32))] == [is_small] * 3


def test_int8_on_a_card_without_its_gemms_saves_memory_and_suggests_fp8(insert, capsys):
    insert("NVIDIA B300 SXM6 AC")
    quant._suggest_fp8.cache_clear()
    assert {quant.storage_for("int8", CUDA, is_stack) for is_stack in (False, True)} == {"int8-memory"}
    assert capsys.readouterr().err.count("model.quantize=fp8") == 1


@pytest.mark.parametrize(
    ("device", "card"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100-40g"),
        ("NVIDIA A100 80GB PCIe", "a100-80g"),
        ("NVIDIA H100 PCIe", "h100-pcie-80g"),
        ("NVIDIA H100 80GB HBM3", "h100-80g"),
        ("NVIDIA B200", "b200-180g"),
        ("NVIDIA L40S", "l40s-48g"),
        ("NVIDIA GeForce RTX 5090", "rtx5090-32g"),
        ("NVIDIA RTX A1000", None),
        ("Tesla T4", "t4-16g"),
        ("NVIDIA T400", None),
    ],
)
def test_a_card_is_known_by_the_name_that_cuda_gives_it(device, card):
    assert figures_of(device) is gpus().get(card)
