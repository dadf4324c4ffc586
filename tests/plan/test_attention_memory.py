"""Each option of grouped-query attention declares the memory that it saves."""

import pytest

from moezoo.nn.decoder import Decoder
from moezoo.nn.transforms import compile_blocks
from moezoo.plan.layers import Conditions, block_memory
from moezoo.spec import GroupedQuerySpec, MlpSpec, ModelSpec, RotarySpec, usual_layer
from tests import tiny
from tests.plan.test_layers import LENGTHS, TOKENS, run_block, saved_bytes

OPTIONS = {
    "gated": {"output_gate": True, "qk_norm": "head", "rotary": RotarySpec(16, 100.0)},
    "sinks": {"sinks": True, "window": 20},
    "keys are values": {"keys_are_values": True, "value_norm": True, "qk_norm": "head"},
    "normed values": {"value_norm": True, "qk_norm": "head", "rotary": RotarySpec(64, 100.0, turning=8)},
}


def build(**options):
    layer = usual_layer(GroupedQuerySpec(6, 2, 64, 0.1, **options), MlpSpec(32))
    return Decoder(ModelSpec(31, 256, (layer,), None, 1e-5, False, 0.02, norm_offset=1.0))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("compiled", [False, True])
def test_declared_saved_bytes_are_the_measured_ones(monkeypatch, name, compiled):
    block = build(**OPTIONS[name]).blocks[0]
    if compiled:
        tiny.compile_with(monkeypatch, "aot_eager_decomp_partition")
        compile_blocks([block])
    run_block(block, 256)
    measured = (saved_bytes(block, 2 * LENGTHS) - saved_bytes(block, LENGTHS)) / TOKENS
    declared = block_memory(block, 256, Conditions(4, False, compiled), "none")
    assert declared.saved + declared.held == pytest.approx(measured, rel=0.05)
