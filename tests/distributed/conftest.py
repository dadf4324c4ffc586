import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def torchrun():
    """Starts CPU ranks that talk over the loopback interface."""

    def run(*arguments, ranks=2, succeeds=True):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
        environment |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        command = [*launcher, "--nproc-per-node", str(ranks), *arguments]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=500, env=environment)
        assert (ran.returncode == 0) == succeeds, ran.stderr
        return ran

    return run
