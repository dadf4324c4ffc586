"""Kills runs with SIGKILL, and resumes them. The arguments are a JSON list of seeds, and those of `moezoo train`.

A moment is the run's n-th operation on a file in its folder. A seed picks one in a save, in the export, or anywhere.
Each run is a fork of this process, which spares it the imports.
"""

import json
import os
import random
import signal
import sys
from pathlib import Path

import torch._dynamo  # noqa: F401

import moezoo.train.loop  # noqa: F401
from moezoo import cli

SEEDS, ARGUMENTS = json.loads(sys.argv[1]), sys.argv[2:]


def run(folder, fatal=None):
    """Returns the exit status, and the operations that the run reached."""
    log = Path(f"{folder}.operations")
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), log.read_text().splitlines()
    seen, opened = [], log.open("w", buffering=1)

    def watch(event, arguments):
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod"):
            name = str(arguments[0])
            if folder in name or name.endswith(".distcp"):  # rmtree names a file without its folder
                seen.append(name)
                print(event, name, file=opened)
                if len(seen) - 1 == fatal:
                    os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    sys.argv = ["moezoo", "train", *ARGUMENTS, "--output", folder, "--resume"]
    try:
        cli.main()
    except SystemExit as ended:
        os._exit(ended.code)


status, operations = run("whole-run")
assert status == 0
for seed in SEEDS:
    within = ("checkpoints", ".final.", "", "checkpoints")[seed % 4]
    moment = random.Random(seed).choice([index for index, line in enumerate(operations) if within in line])
    status, reached = run(f"killed-{seed}", moment)
    assert status == -signal.SIGKILL, reached
    print(seed, reached[-1])
    assert run(f"killed-{seed}")[0] == 0
