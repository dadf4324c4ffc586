"""A new format needs only its three methods and a line in the table."""

from typing import Literal

import pytest
import torch

import moezoo
from moezoo.quant import FORMATS, QuantFormat
from moezoo.quant.format import read_after
from tests import tiny

IDS = tiny.token_ids()


class FixedPoint(QuantFormat):
    summary = "weights in steps of 1/32"

    def empty(self, shape, dtype):
        return torch.empty(shape, dtype=torch.int8, device="meta")

    def quantize(self, weight):
        return (32 * weight).round().clamp(-127, 127).to(torch.int8)

    def dequantize(self, packed, inputs, dtype, after=None):
        return read_after(packed, after).to(dtype) / 32


def lora_losses(model):
    moezoo.add_lora(model, rank=6)
    optimizer = torch.optim.SGD([p for p in tiny.randomize_lora(model).parameters() if p.requires_grad], lr=0.01)
    losses = []
    for _ in range(3):
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("backend", ["fused", "bmm", "grouped"])
def test_lora_over_a_new_format_trains_as_over_its_rounded_weights(checkpoint, monkeypatch, backend):
    monkeypatch.setitem(FORMATS, "fixed", FixedPoint())
    monkeypatch.setattr("moezoo.load.api.Quantize", Literal["none", "fixed"])  # the values of model.quantize
    monkeypatch.setattr("moezoo.nn.backends.pick_experts", lambda *_: backend)
    model, twin = (moezoo.from_pretrained(checkpoint(), quantize=each) for each in ("fixed", None))
    assert {slot.tensor.dtype for slot in model.quantizable()} == {torch.int8}
    for slot in twin.quantizable():
        slot.tensor.data = (32 * slot.tensor.data).round().clamp(-127, 127) / 32
    losses = lora_losses(model)
    tiny.assert_close(losses, lora_losses(twin))
    assert losses[-1] < losses[0]
