"""What a rank makes of its node: memory limits, threads, the allocator and its groups' timeouts."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from moezoo import MoezooError, cli
from moezoo.distributed.memory import cgroup_headroom
from moezoo.distributed.world import TIMEOUT, device_mesh, pick_device, share_of_cores

V1 = "4:cpu,memory:", "cgroup", "memory.limit_in_bytes", "rss 1\ntotal_rss {}\ntotal_shmem 5\n", 2**63 - 4096
V2 = "0::", "cgroup2", "memory.max", "file 900\nanon {}\nshmem 5\n", "max"


@pytest.mark.parametrize("root", ["/", "/docker/abc"])
@pytest.mark.parametrize("tightest", ["", "job", "job/step/task"])
@pytest.mark.parametrize("version", [V1, V2], ids=["v1", "v2"])
def test_the_tightest_cgroup_above_a_process_counts(tmp_path, version, tightest, root):
    membership, system, limit_file, statistics, unlimited = version
    (tmp_path / "cgroup").write_text(f"7:pids:/other\n{membership}{root.rstrip('/')}/job/step/task\n")
    mounts = f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:3 {root} {tmp_path}/fs rw shared:9 - {system} none rw\n"
    (tmp_path / "mountinfo").write_text(mounts)
    levels = {"": (9000, 0), "job": (8000, 0), "job/step": (unlimited, 0), "job/step/task": (7000, 0), "other": (9, 0)}
    for level, (limit, held) in (levels | {tightest: (9500, 9000)}).items():
        (folder := tmp_path / "fs" / level).mkdir(parents=True)
        (folder / limit_file).write_text(f"{limit}\n")
        (folder / "memory.stat").write_text(statistics.format(held))
    assert min(cgroup_headroom(tmp_path)) == 495


def test_a_system_without_cgroups_has_no_limit(tmp_path):
    assert not list(cgroup_headroom(tmp_path))


@pytest.mark.parametrize(
    ("launcher", "in_script", "expected"),
    [({}, 1, 3), ({"OMP_NUM_THREADS": "1"}, 1, 1), ({"MKL_NUM_THREADS": "1"}, 1, 1), ({}, 2, 2)],
)
def test_ranks_share_the_cores_unless_the_user_chose(monkeypatch, request, launcher, in_script, expected):
    request.addfinalizer(lambda before=torch.get_num_threads(): torch.set_num_threads(before))  # noqa: B008
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(psutil, "Process", lambda _: SimpleNamespace(environ=lambda: launcher))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(48), raising=False)
    torch.set_num_threads(in_script)
    with share_of_cores(8):
        assert torch.get_num_threads() == expected
    assert torch.get_num_threads() == in_script


@pytest.mark.parametrize("chosen", [{}, {"PYTORCH_ALLOC_CONF": ""}, {"PYTORCH_CUDA_ALLOC_CONF": "backend:native"}])
def test_segments_expand_unless_the_user_configured_the_allocator(monkeypatch, chosen):
    monkeypatch.setattr(cli.sys, "platform", "linux")
    monkeypatch.setattr(os, "environ", {"MALLOC_ARENA_MAX": "2"} | chosen)
    cli.tune()
    settings = {name: value for name, value in os.environ.items() if name.startswith("PYTORCH")}
    assert settings == (chosen or {"PYTORCH_ALLOC_CONF": "expandable_segments:True"})


def test_a_mesh_has_torchs_layout_and_the_long_timeout(monkeypatch, request):
    dist.init_process_group("fake", store=FakeStore(), rank=17, world_size=24)
    request.addfinalizer(dist.destroy_process_group)
    sizes, timeouts, make = {"replica": 2, "shard": 3, "expert": 4}, set(), dist.distributed_c10d.new_group
    expected = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    monkeypatch.setattr(dist.distributed_c10d, "new_group", lambda **how: timeouts.add(how["timeout"]) or make(**how))
    mesh = device_mesh(torch.device("cpu"), **sizes)
    assert timeouts == {TIMEOUT}
    assert torch.equal(mesh["replica", "shard"].mesh, expected["replica", "shard"].mesh)
    for name in sizes:
        ours, torchs = (dist.get_process_group_ranks(each[name].get_group()) for each in (mesh, expected))
        assert ours == torchs
    assert device_mesh(torch.device("cpu"), shard=24).get_group() is dist.group.WORLD


@pytest.mark.parametrize(
    ("starts", "message"), [(True, "Use --nproc-per-node 2"), (False, r"CUDA 13\.0 does not start")]
)
def test_gpus_that_are_too_few_or_do_not_start_are_refused(monkeypatch, starts, message):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: starts)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("moezoo.distributed.world.nvidia_gpus", lambda: 2)
    with pytest.raises(MoezooError, match=message):
        pick_device("auto")
