"""Run on each rank: `moezoo doctor` with something slowed on purpose, and then `measure_links`.

With "within", the last rank's GEMMs and its link within its node are slow. With "across", the link between nodes is,
and that rank names a network interface that gloo cannot find.
"""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from moezoo import cli
from moezoo.distributed import links
from moezoo.distributed.world import joined
from moezoo.doctor import checks, findings

BYTES_A_SECOND = 2e6
slowed, multiply, gather = sys.argv[1], torch.mm, links.all_gather
rank, size, local_size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))


def slow_multiply(left, right, **options):
    time.sleep(0.5 * (len(left) >= 512))
    return multiply(left, right, **options)


def slow_gather(received, sent, group):
    nodes = {member // local_size for member in dist.get_process_group_ranks(group)}
    if (len(nodes) > 1) == (slowed == "across"):
        time.sleep(sent.nbytes / group.size() / BYTES_A_SECOND)
    gather(received, sent, group)


findings.GEMM_SECONDS, links.MAX_ROUNDS = 0.3, 4
if rank == size - 1:
    links.all_gather = slow_gather
    torch.mm = slow_multiply if slowed == "within" else multiply
if slowed == "across":
    checks.gemm_flops = lambda *_: 1e11
    checks.GLOO_TIMEOUT = timedelta(seconds=2)
    checks.try_gloo = patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "absent"} if rank == 3 else {})(checks.try_gloo)
else:
    findings.BYTES_A_FLOP = 1  # so that the verdict on the link does not rest on this machine's GEMM speed
cli.program(["doctor"], standalone_mode=False)
with joined("cpu") as world:
    measured = links.measure_links(world)
    Path(f"links-{rank}.json").write_text(json.dumps([*measured, len(dist.distributed_c10d._world.pg_map)]))
