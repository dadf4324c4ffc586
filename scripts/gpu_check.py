"""Checks moezoo on a GPU, from a checkout and with no network. docs/gpu-check.md is the manual."""

import argparse
import os
import signal
import subprocess
import sys
from contextlib import closing
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from checks import packages
from checks.parts import LIMIT, PARTS, Check


def parse() -> argparse.Namespace:
    listing = "\n".join(f"{' *'[bool(part.round)]} {name:<15}{part.about}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"parts (* by default):\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="names from the list below, or all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, at small sizes")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check"), help="the report's folder")
    parser.add_argument("--limit", type=float, help=f"seconds for each part; {LIMIT}, and ten times that on a CPU")
    parser.add_argument("--serial", action="store_true", help="one run at a time, for a card of under 80 GB")
    parser.add_argument("--peers", nargs="+", help="the peer's variants; by default grouped_mm, with and without flex")
    parser.add_argument("--wheels", type=Path, default=packages.WHEELS, help="the folder from `make gpu-wheels`")
    options = parser.parse_args()
    if unknown := set(options.parts) - {"all", *PARTS}:
        parser.error(f"there is no part {min(unknown)!r}. Choose from: {', '.join(PARTS)}, all.")
    if options.limit is not None and not options.limit > 0:
        parser.error("--limit must be above 0.")
    named = PARTS if "all" in options.parts else options.parts or [name for name in PARTS if PARTS[name].round]
    options.parts = [name for name in PARTS if name in named]
    options.limit = options.limit or LIMIT * (1 if options.device == "cuda" else 10) * (4 if options.serial else 1)
    options.peers = options.peers or ["grouped_mm", *["grouped_mm+flex"] * (options.device == "cuda")]
    return options


def prepare(options: argparse.Namespace, scratch: Path) -> str:
    """Sets up the packages and the environment of the parts, and returns a description of the machine."""
    options.output.mkdir(parents=True, exist_ok=True)
    packages.provide(site := scratch / "site", options.wheels)
    paths = [packages.ROOT, packages.ROOT / "scripts", site, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "MOEZOO_CACHE": str(scratch / "cache")}
    os.environ["RES_OPTIONS"] = "timeout:1 attempts:1"  # torchrun looks up names, and no name server may answer
    describe = f"from checks.tools import describe; describe({options.device!r})"
    ran = subprocess.run([sys.executable, "-c", describe], capture_output=True, text=True)
    if ran.returncode:
        cause = ran.stderr.strip().rpartition("\n")[2].rstrip(".")
        raise RuntimeError(f"Cannot start on {options.device}: {cause}. With no GPU, rehearse with --device cpu.")
    return ran.stdout.strip()


def main() -> None:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TemporaryDirectory(prefix="gpu-check-") as scratch:
        try:
            print(machine := prepare(options, Path(scratch)), flush=True)
        except (RuntimeError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
        from checks.runner import run_together, write_report  # it needs psutil, which may come from the wheels

        check = Check(options.device, options.serial, options.peers)
        outcomes: dict[str, dict[str, Any]] = {name: {"result": "not finished"} for name in options.parts}
        write_report(options.output, machine, outcomes)
        for _, names in groupby(options.parts, lambda name: name if options.serial else PARTS[name].round or name):
            with closing(run_together(list(names), check, Path(scratch), options.limit)) as ended:
                for name, outcomes[name] in ended:
                    report = write_report(options.output, machine, outcomes)
                    print(f"{name}: {outcomes[name]['result']} after {outcomes[name]['seconds']} s", flush=True)
    print(f"\n{report}\nThe report and the logs are in {options.output}.")
    sys.exit(any(outcome["result"] != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
