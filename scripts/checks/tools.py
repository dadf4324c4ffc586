"""The parts that run another program: the device's tests, and the doctor."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from checks.packages import ROOT
from checks.parts import Check


def describe(device: str) -> None:
    import torch

    hardware = torch.cuda.get_device_name() if device == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    print(f"{hardware}, {os.cpu_count()} cores; Python {platform.python_version()}, {versions}")


def tests(check: Check, file: str) -> None:
    workers = 0 if check.serial else min(4, (os.cpu_count() or 1) // 4)
    command = [sys.executable, "-m", "pytest", "-v", "-p", "xdist.plugin", "-p", "no:cacheprovider", f"-n{workers}"]
    # The machine's own plugins may not suit the pytest in the wheels.
    environment = os.environ | {"MOEZOO_TEST_DEVICE": check.device, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with Path("pytest.log").open("w+") as log:
        status = subprocess.run(
            [*command, f"tests/gpu/{file}"], cwd=ROOT, env=environment, stdout=log, stderr=log
        ).returncode
        log.seek(0)
        lines = log.read().strip().splitlines()
    failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))] or lines[-1:]
    check.record(lines[-1].strip("= "), faults=failures if status else [])


def doctor(check: Check) -> None:
    command = [sys.executable, "-m", "moezoo", "doctor", f"--set=model.device={check.device}"]
    report = subprocess.check_output(command, text=True)
    check.record(f"```\n{report}```", faults=[line for line in report.splitlines() if line.startswith("problem")])
