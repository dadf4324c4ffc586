"""Races whole training steps of moezoo against transformers with PEFT, and against each MoE's dense twin.

It needs Linux, and a machine that is doing nothing else. docs/performance.md gives the method.
"""

import argparse
import json
from pathlib import Path

from benchmark import report, streaming, worker
from benchmark.cases import CASES
from benchmark.race import Track


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [*CASES, "scaling", "nf4"]
    parser.add_argument("--cases", nargs="*", choices=[*usual, *streaming.CASES], default=usual)
    parser.add_argument("--data", type=Path, help="real data for the real checkpoints; by default, random tokens")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="by default, the device's own")
    parser.add_argument("--rounds", type=int, default=3, help="processes for each side")
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each process")
    parser.add_argument("--peers", nargs="+", default=(), help="variants such as grouped_mm+compile, not a search")
    parser.add_argument("--unsloth", type=Path, help="a folder with Unsloth's packages, to race it too on Granite")
    parser.add_argument("--output", type=Path, default=Path("runs/bench"), help="earlier results there are kept")
    options = parser.parse_args()

    machine = worker.apart(worker.describe, options.device)
    machine["dtype"] = options.dtype or machine["dtype"]
    sizes = options.rounds, options.steps
    track = Track(options.device, machine["dtype"], *sizes, options.data, options.peers, options.unsloth)
    options.output.mkdir(parents=True, exist_ok=True)
    stored = options.output / "results.json"
    results: report.Results = {"machine": machine, "cases": {}}
    if stored.exists():
        results = json.loads(stored.read_text())
    if results["machine"] != machine:
        parser.error(f"{stored} is from another machine or other versions. Choose another --output.")
    for name in options.cases:
        if name in streaming.CASES:
            results.setdefault("streaming", {})[name] = streaming.CASES[name](track)
        elif name not in CASES:
            results[name] = track.scaling() if name == "scaling" else track.quantized()
        else:
            results["cases"][name] = track.against_peer(CASES[name])
        stored.write_text(json.dumps(results, indent=1))
    if results["cases"]:
        (options.output / "speed.svg").write_text(report.chart(results))
    (options.output / "report.md").write_text(
        text := report.markdown(results, twin_target=0.85) + streaming.markdown(results)
    )
    print(text)


if __name__ == "__main__":
    main()
