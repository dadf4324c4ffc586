import multiprocessing
import os
import sys
from multiprocessing.connection import wait
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from tests.distributed.forked import run_rank


@pytest.fixture
def forked(tmp_path_factory, request):
    """Starts ranks as the `torchrun` fixture does, without the seconds that each would take to import torch.

    Like torchrun, it terminates a node's ranks when one of them fails. Tests of the launcher, of its store and of the
    interpreter's shutdown use `torchrun` itself.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["moezoo.train.loop"])

    def run(*arguments, ranks=2, nodes=1, backend=None, succeeds=True):
        store, local = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), ranks // nodes
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
        shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": local, "OMP_NUM_THREADS": 1}
        shared |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        out, err = map(tmp_path_factory.mktemp("ranks").joinpath, ("out", "err"))
        out.touch(), err.touch()
        running, failed = {}, set()
        for rank in range(ranks):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank % local, "GROUP_RANK": rank // local}
            environment = os.environ | {name: str(value) for name, value in own.items()}
            process = context.Process(target=run_rank, args=([*map(str, arguments)], environment, out, err, backend))
            process.start()
            request.addfinalizer(process.kill)
            running[process.sentinel] = process, rank // local
        while running:
            ended = wait(running, 500)
            assert ended, err.read_text()
            process, node = running.pop(ended[0])
            process.join()
            assert process.exitcode == 0 or not succeeds, err.read_text()
            if process.exitcode and node not in failed:
                failed.add(node)
                for other in (other for other, its_node in running.values() if its_node == node):
                    other.terminate()
        assert succeeds or len(failed) == nodes, err.read_text()
        return SimpleNamespace(stdout=out.read_text(), stderr=err.read_text())

    return run
