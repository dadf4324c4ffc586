"""Races an objective of moezoo against TRL's trainer with PEFT, each side in a process of its own.

It needs Linux, and a machine that is doing nothing else. docs/performance.md gives the method.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmark import agent, distill, dpo, grpo, worker
from benchmark.cases import CASES
from benchmark.objectives import Race, Run, Setup

RACES = {"dpo": dpo.RACE, "grpo": grpo.RACE, "agent": agent.RACE, "distill": distill.RACE}
TOLERANCE = 0.02  # relative. A trained model amplifies rounding


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("race", choices=RACES)
    add("--data", type=Path, required=True, help='JSON Lines with a "question" and an "answer", as GSM8K has')
    add("--model", default=CASES["granite"].published["id"])
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--records", type=int, help="in a step")
    add("--steps", type=int, default=2, help="timed steps in each process")
    add("--rounds", type=int, default=3, help="processes for each side, in turns")
    add("--peers", nargs="*", help="variants such as eager+4+recompute. The fastest counts")
    options = parser.parse_args()
    if min(options.steps, options.rounds) < 1 or (options.records is not None and options.records < 1):
        parser.error("--records, --steps and --rounds are at least 1")
    if not options.data.is_file():
        parser.error(f"{options.data} is not a file")
    return options


def run_all(race: Race, setup: Setup, peers: Sequence[str], rounds: int) -> dict[str, list[Run]]:
    """Returns the runs of each side that fits in memory, the fastest first. Only the best peer runs again."""
    sides: dict[str, tuple[Callable[[Setup, Any], Run], Any]] = {f"TRL, {each}": (race.peer, each) for each in peers}
    sides |= {name: (race.ours, overrides) for name, overrides in race.overrides.items()}
    worker.apart(race.write_inputs, setup)
    runs: dict[str, list[Run]] = {}
    for _ in range(rounds):
        for name, (function, argument) in sides.items():
            try:
                run = worker.apart(function, setup, argument)
            except MemoryError:
                print(f"{name} ran out of memory.")
            else:
                print(f"{name}: {run}", file=sys.stderr)
                runs[name] = sorted([*runs.get(name, ()), run], key=seconds_of)
        ran = [name for name in sides if name in runs]
        rivals = {name: seconds_of(runs[name][0]) for name in ran if name not in race.overrides}
        best = min(rivals, key=rivals.__getitem__, default=None)
        sides = {name: sides[name] for name in ran if name == best or name in race.overrides}
    return runs


def seconds_of(run: Run) -> float:
    return sum(run.seconds.values())


def check_alike(runs: dict[str, Run]) -> None:
    (first, expected), *others = runs.items()
    for name, run in others:
        gaps = [abs(run.same[key] / value - 1) for key, value in expected.same.items()]
        if run.trained != expected.trained or not all(gap <= TOLERANCE for gap in gaps):
            sys.exit(f"error: {name} and {first} do not do the same work.\n{run}\n{expected}")


def table(race: Race, setup: Setup, rounds: dict[str, list[Run]]) -> Iterator[str]:
    """Yields the lines of a table with each side's median run, and the range of its times."""
    runs = {name: each[len(each) // 2] for name, each in rounds.items()}
    speeds = {name: race.work(setup) / seconds_of(run) for name, run in runs.items()}
    best = max((name for name in runs if name not in race.overrides), key=speeds.__getitem__, default=None)
    phases = [f"{phase}, s" for phase in next(iter(runs.values())).seconds]
    memory = "ratio" + f" (aim {race.memory_aim})" * (race.memory_aim is not None)
    heads = ["side", f"{race.unit}/s", f"ratio (aim {race.speed_aim})", "peak GiB", memory, *phases]
    heads += ["range, s", "computed tokens"]
    yield f"| {' | '.join(heads)} |\n{'| --- ' * len(heads)}|"
    for name, run in runs.items():
        faster, smaller = (f"{speeds[name] / speeds[best]:.2f}", f"{run.peak / runs[best].peak:.2f}") if best else "--"
        cells = [name, f"{speeds[name]:.3g}", faster, f"{run.peak / 2**30:.1f}", smaller]
        cells += [f"{seconds:.1f}" for seconds in run.seconds.values()]
        cells += [f"{seconds_of(rounds[name][0]):.1f} to {seconds_of(rounds[name][-1]):.1f}", f"{run.computed:,}"]
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    options = parse()
    race, machine = RACES[options.race], worker.apart(worker.describe, options.device)
    with TemporaryDirectory() as folder:
        sizes = options.records or race.records, options.steps
        setup = Setup(options.model, options.data, Path(folder), options.device, machine["dtype"], *sizes)
        runs = run_all(race, setup, race.peers if options.peers is None else options.peers, options.rounds)
    if not runs:
        sys.exit("error: No side fits in memory. Lower --records.")
    check_alike({name: each[0] for name, each in runs.items()})
    print("; ".join(machine.values()), "", *table(race, setup, runs), sep="\n")


if __name__ == "__main__":
    main()
