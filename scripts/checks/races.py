"""The parts that time LoRA steps at the published widths, with all experts. Each has the card to itself."""

from dataclasses import replace

from benchmark import report, worker
from benchmark.cases import CASES, Case
from benchmark.race import Track
from checks.models import small
from checks.parts import Check

PEER_AIM, TWIN_AIM = 1.5, 0.9


def peer(check: Check, name: str) -> None:
    track, case, machine = _set_up(check, name)
    result = track.against_peer(case, with_twin=False)
    results = {"machine": machine, "cases": {name: result}}
    check.record(report.markdown(results, TWIN_AIM) + report.profiles(results), **result)


def twin(check: Check, name: str) -> None:
    track, case, _ = _set_up(check, name)
    sides = track.against_twin(case)
    check.record(report.twins(sides, TWIN_AIM), **sides)


def _set_up(check: Check, name: str) -> tuple[Track, Case, dict[str, str]]:
    machine = worker.apart(worker.describe, check.device)
    case = replace(
        CASES[name], speed_target=PEER_AIM, memory_target=None, tokens=8192, micro_batches=2, own_tokens=None
    )
    track = Track(check.device, machine["dtype"], rounds=1, steps=5, peers=check.peers)
    return track, case if check.on_gpu else small(case), machine
