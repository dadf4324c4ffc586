"""What is slowed on purpose is named. The machine may be noisy, so nothing is said of what is not slowed."""

import json
import re
import socket
from pathlib import Path

import pytest

from tests import tiny

HOST = socket.gethostname()


@pytest.fixture
def doctor(forked, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "absent")  # compiling would take most of the time

    def run(slowed, ranks, nodes):
        report = forked(Path(__file__).with_name("slowed.py"), slowed, ranks=ranks, nodes=nodes).stdout
        (measured,) = {(tmp_path / f"links-{rank}.json").read_text() for rank in range(ranks)}
        within, across, process_groups = json.loads(measured)
        assert process_groups == 1
        assert report.count("versions") == 1
        return report, within, across

    return run


def test_a_slow_rank_and_a_slow_link_within_a_node_are_named(doctor):
    report, within, across = doctor("within", ranks=2, nodes=1)
    assert f"Rank 1 on {HOST} is slow" in report and "Rank 0" not in report
    assert re.search(rf"link within {re.escape(HOST)} \(ranks 0 to 1\) is slow: .*parallel.reshard=false", report)
    assert 0 < within <= 2e6 and across is None
    assert "the group for checkpoints works" in report


def test_two_nodes_give_both_bandwidths_and_a_slow_link_between_them_is_named(doctor):
    report, within, across = doctor("across", ranks=4, nodes=2)
    measured = re.findall(r"^link +(.*): all-gather .*B/s, all-to-all .*B/s$", report, re.MULTILINE)
    assert measured == [f"within {HOST} (ranks 0 to 1)", f"within {HOST} (ranks 2 to 3)", "across 2 nodes"]
    assert re.search(r"link across nodes is slow: .*parallel.replicas=2, .*expert_degree .* divisor of 2", report)
    assert within > 0 and 0 < across <= 2e6
    assert "the group for checkpoints fails" in report
    assert re.search(r"problem .* \(rank 3\): .*absent.* set GLOO_SOCKET_IFNAME", report)


@pytest.mark.full
def test_each_rank_is_profiled(forked, checkpoint, data, tmp_path):
    settings = ("--set=train.compile=false", "--set=train.steps=3", "--set=train.recompute=full")
    settings += ("--set=train.batch_examples=10", "--profile")
    for name, flags in (("plain", settings[:-1]), ("run", settings)):
        arguments = ("train", "full", "--model", checkpoint(), "--data", data, "--output", name, *flags)
        said = forked("-m", "moezoo", *arguments).stderr
    assert float(re.search(r"communication +([\d.]+)%.* by rank", said)[1]) > 0
    assert sorted(path.name for path in tmp_path.glob("run/profile/*")) == ["rank-0.json", "rank-1.json"]
    tiny.assert_close(tiny.outcome(tmp_path / "run"), tiny.outcome(tmp_path / "plain"), 0)
