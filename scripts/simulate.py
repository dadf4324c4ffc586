"""Runs a moezoo command, with real values, on a simulated card. It is for tiny models.

Start it with `make simulate GPU=h100-80g ARGS="..."`. docs/dry-run.md says what it shows, and what it cannot.
"""

import argparse
import os
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from no_gpu.cards import CARDS
from no_gpu.driver import build

SCRIPTS = Path(__file__).resolve().parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", choices=CARDS, default="h100-80g", metavar="GPU", help=", ".join(CARDS))
    parser.add_argument("--ranks", type=int, default=1, help="start it under torchrun, with a card for each rank")
    parser.add_argument("--module", default="moezoo", help="another module to run, such as pytest")
    parser.add_argument("arguments", nargs="*", help="the command's own, after --")
    options = parser.parse_args()
    if options.ranks < 1:
        parser.error("--ranks is at least 1")

    folder = SCRIPTS.parent / "build/simulate" / f"{options.gpu}-torch-{version('torch')}"
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as staging:  # another simulation may be using the library
        build(CARDS[options.gpu], Path(staging), holds_values=True)
        for file in Path(staging).iterdir():
            file.replace(folder / file.name)
    paths = [SCRIPTS / "no_gpu/site", SCRIPTS, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "SIMULATED_CARD": str(folder)}
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={options.ranks}",
    ]
    command = [sys.executable, *torchrun * (options.ranks > 1), "-m", options.module, *options.arguments]
    os.execv(sys.executable, command)


if __name__ == "__main__":
    main()
