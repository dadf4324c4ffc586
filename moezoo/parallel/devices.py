"""Picks the device, and says so when GPUs would go to waste."""

import os
import shlex
import subprocess
import sys

import torch

from moezoo.console import warn
from moezoo.errors import ResourceError, counted


def nvidia_gpus() -> int:
    """Counts the GPUs that the driver sees, whatever torch can use."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def pick_device(setting: str) -> torch.device:
    if setting == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        index, present = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > present:
            raise ResourceError(f"{ranks} processes were started for {present} GPUs. Use --nproc-per-node {present}.")
        return torch.device("cuda", index)
    on_cpu = "To run on the CPU, use --set model.device=cpu."
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and (present := nvidia_gpus()):
        if torch.version.cuda is None:
            cause = f"torch {torch.__version__} is built without CUDA. Install a CUDA build"
        else:
            cause = f"its CUDA {torch.version.cuda} does not start. Update the driver, or install a torch that suits it"
        raise ResourceError(
            f"This machine has {counted(present, 'NVIDIA GPU')} that torch cannot use: {cause} "
            f"(https://pytorch.org/get-started). {on_cpu}"
        )
    if setting == "cuda":
        raise ResourceError(f"model.device is cuda, but no NVIDIA GPU is visible. {on_cpu}")
    return torch.device("cpu")


def warn_of_idle_gpus(device: torch.device, local_ranks: int) -> None:
    if device.type == "cuda" and (present := torch.cuda.device_count()) > local_ranks:
        program = ["-m", "moezoo"] if sys.argv[0].endswith(("moezoo", "__main__.py")) else sys.argv[:1]
        command = shlex.join(["torchrun", "--nproc-per-node", str(present), *program, *sys.argv[1:]])
        warn(f"Using {local_ranks} of {present} GPUs. To use all of them:\n  {command}")
