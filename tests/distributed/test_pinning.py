"""Pinning, against a mock of the CUDA runtime. tests/dry_run/ copies real values through it."""

from types import SimpleNamespace

import torch

from moezoo.distributed.memory import pin


def test_a_refusal_to_pin_is_a_warning_and_what_was_pinned_is_released(monkeypatch, capsys):
    pinned, zeros = {}, torch.zeros

    def register(start, size, flags):
        return 2 if sum(pinned.values()) + size > 100 else pinned.update({start: size}) or 0

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=pinned.pop)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch, "zeros", lambda size, device: zeros(size))
    unpin = pin([zeros(5), zeros(0), zeros(9), zeros(20)], owner=register)
    assert list(pinned.values()) == [20, 36]
    assert "Cannot pin more than" in capsys.readouterr().err
    unpin()
    assert not pinned
