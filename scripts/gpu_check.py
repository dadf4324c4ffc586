"""Checks the GPU paths, then times them at the true widths of Qwen2-57B-A14B and DeepSeek-V2-Lite.

It needs no network, only the package's dev extra. With --device cpu it runs the same steps at small sizes.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from benchmark import report, worker
from benchmark.cases import CASES, Case
from benchmark.race import Track

ROOT = Path(__file__).parent.parent
PEER_AIM, TWIN_AIM = 1.5, 0.9
SMALL = {"hidden_size": 448, "intermediate_size": 128, "moe_intermediate_size": 32, "vocab_size": 512}


def sized(case: Case, device: str) -> Case:
    case = replace(case, speed_target=PEER_AIM, memory_target=None, tokens=4096, micro_batches=4)
    if device == "cuda":
        return case
    changes = SMALL | {"shared_expert_intermediate_size": 64}
    return replace(case, tokens=256, micro_batches=1, changes=changes, cuts=("a small width",))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--peers", nargs="+", help="the peer's variants; by default grouped_mm, with and without flex")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check"))
    options = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "MOEZOO_TEST_DEVICE": options.device}
    try:
        machine = worker.apart(worker.describe, options.device)
    except RuntimeError as error:
        parser.exit(2, f"error: cannot start on {options.device}: {str(error).splitlines()[-1]}\n")
    options.output.mkdir(parents=True, exist_ok=True)

    tests = [sys.executable, "-m", "pytest", "-q", "--numprocesses", str(min(4, os.cpu_count() or 1)), "tests/gpu"]
    tested = subprocess.run(tests, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(tested.stdout)
    outcome = f"tests/gpu: {tested.stdout.strip().splitlines()[-1]}\n\n"
    (options.output / "tests.log").write_text(tested.stdout)

    results: report.Results = {"machine": machine, "cases": {}}
    peers = options.peers or ["grouped_mm", *["grouped_mm+flex"] * (options.device == "cuda")]
    track = Track(options.device, machine["dtype"], rounds=1, steps=5, peers=peers)
    for name in ("qwen", "deepseek"):  # written after each, in case time runs out
        results["cases"][name] = track.against_peer(sized(CASES[name], options.device))
        text = outcome + report.markdown(results, TWIN_AIM) + report.profiles(results)
        (options.output / "results.json").write_text(json.dumps(results, indent=1))
        (options.output / "report.md").write_text(text)
    print(text)
    sys.exit(tested.returncode)


if __name__ == "__main__":
    main()
