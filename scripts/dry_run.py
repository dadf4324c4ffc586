"""Runs one rank's real CUDA training step on a machine with no GPU. Kernels are compiled, and none is launched.

Start it with `make dry-run ARGS="..."`. docs/dry-run.md says what the figures mean, and what they cannot show.
"""

import argparse
import json
import os
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from no_gpu.cards import CARDS, DOCUMENT
from no_gpu.driver import Driver, build

from benchmark.cases import first_layers
from moezoo.cli.overrides import read_overrides
from moezoo.console import print_error
from moezoo.errors import MoezooError, UsageError

CACHE = Path(__file__).parents[1] / "build/dry-run"
SUMMARY = ("graphs", "host_waits", "launches", "step_ms", "gemm_ms", "peak_gib", "planned_gib", "copied_gib")


def read_config(model: Path, layers: int | None) -> dict[str, Any]:
    path = model / "config.json" if model.is_dir() else model
    try:
        if path.suffix == ".toml":
            entry = tomllib.loads(path.read_text())
            config = entry["figures"] | dict.fromkeys(entry.get("unset", ()))
        else:
            config = json.loads(path.read_bytes())
        return first_layers(config, layers) if layers else config
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is neither a config.json nor a file of models/: {error}") from error


def dry_run(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    card, config = CARDS[options.gpu], read_config(options.model, options.layers)
    os.environ |= {"MOEZOO_CACHE": str(folder), "KINETO_LOG_LEVEL": "6"}  # or the profiler announces itself
    build(card, folder, holds_values=False)
    driver = Driver(folder, options.cache.resolve() / card.name)
    driver.watch()
    from no_gpu.figures import gather  # these import torch, which must find the stand-in loaded
    from no_gpu.run import Run

    from moezoo.plan.advice import schedule, waiting

    run = Run(options, config, card, driver, folder)
    job = run.job
    settings = [
        "compiled" if job.model.may_compile else "eager",
        *job.paths,
        f"recompute {job.plan.settings.recompute}",
    ]
    settings += [str(job.sharding)] * job.sharding.uses_fsdp
    settings += [schedule(job.plan), *waiting(job.plan)] if job.plan.streamed else []
    print(f"{options.ranks} x {card.name}: {', '.join(settings)}", file=sys.stderr)
    return gather(run, [options.tokens, *options.also], driver, card, times=not options.no_times) | {
        "settings": settings
    }


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a folder with a config.json, that file, or a file of models/")
    add("--recipe", default="lora", help="a bundled recipe's name, or a file")
    add("--gpu", choices=CARDS, default="h100-80g", metavar="GPU", help=", ".join(CARDS))
    add("--tokens", type=int, default=4096, help="in a micro-batch")
    add("--length", type=int, metavar="N", help=f"the tokens of one document; by default {DOCUMENT}")
    add("--host-memory", type=float, metavar="GIB", help="of the node; by default, as much as the plan wants")
    add("--no-times", action="store_true", help="take one step and estimate no time, which is quicker for a long one")
    add("--also", type=int, nargs="+", action="extend", default=[], metavar="N", help="sizes for further steps")
    add("--ranks", type=int, default=1)
    add("--passes", type=int, default=1, help="micro-batches in a step, on each rank")
    add("--layers", type=int, help="by default, all")
    add("--skew", type=float, default=1, help="the busiest expert's rows over the mean")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a recipe key")
    add("--cache", type=Path, default=CACHE, metavar="DIR", help="where compiled code is kept")
    add("--kernels", action="store_true", help="also list each kernel's time and launches, on stderr")
    add("--json", action="store_true", help="print the main figures as one line of JSON, and the rest to stderr")
    options = parser.parse_args()
    options.tokens = max(options.tokens, options.length or 0)
    if min([options.tokens, *options.also, options.length or 2]) < 2:
        parser.error("a micro-batch needs at least 2 tokens")
    if not all(each >= 1 for each in (options.ranks, options.passes, options.skew, options.layers or 1)):
        parser.error("--ranks, --passes, --layers and --skew are at least 1")
    return options


def main() -> None:
    options = parse()
    with tempfile.TemporaryDirectory() as folder:
        try:
            options.set = read_overrides(options.set)
            found = dry_run(options, Path(folder))
        except (MoezooError, OSError) as error:
            print_error(UsageError(str(error).replace(folder, str(options.model))))  # which holds a copy of its config
            sys.exit(2)
    kernels = found.pop("kernels", "")
    if options.kernels:
        print(kernels, file=sys.stderr)
    for key, value in found.items():
        print(f"{key:<18}{json.dumps(value)}", file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps({key: found[key] for key in SUMMARY if key in found}))


if __name__ == "__main__":
    main()
