"""These run on a GPU if there is one, and otherwise on the CPU's paths, so that they cannot rot."""

import os

import pytest
import torch


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Unlike the other tests, these may see the GPU."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def device():
    return torch.device(os.environ.get("MOEZOO_TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu"))
