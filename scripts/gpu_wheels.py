"""Downloads the wheels that scripts/gpu_check.py needs on a Linux machine that has only torch and transformers."""

import argparse
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Iterable, Iterator
from importlib.metadata import PathDistribution
from pathlib import Path
from tempfile import TemporaryDirectory

from checks.packages import WHEELS, requirements
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

# These are too large to carry, or transformers needs the versions that it came with.
PRESENT = {"torch", "transformers", "numpy", "tokenizers", "safetensors", "huggingface-hub"}
MAX_BYTES = 50_000_000


def needs(wheel: Path) -> Iterator[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        record = next(path for path in zipfile.Path(archive).iterdir() if path.name.endswith(".dist-info"))
        yield from map(Requirement, PathDistribution(record).requires or ())


def gather(wanted: Iterable[Requirement], folder: Path, python: str, machine: str) -> None:
    """Follows the dependencies by hand, as pip would fetch torch too, and read markers for the Python that runs it."""
    target = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": machine}
    target |= {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix", "extra": ""}
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    download = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    download += ["--python-version", python, *(f"--platform={tag}_{machine}" for tag in tags)]
    wheels: dict[str, Path] = {}
    while wanted := [each for each in wanted if not each.marker or each.marker.evaluate(target)]:
        absent = [each for each in wanted if canonicalize_name(each.name) not in PRESENT | wheels.keys()]
        if absent and subprocess.run([*download, *(f"{each.name}{each.specifier}" for each in absent)]).returncode:
            raise RuntimeError(f"pip cannot download all of {', '.join(each.name for each in absent)}.")
        new = {parse_wheel_filename(file.name)[0]: file for file in folder.iterdir() if file not in wheels.values()}
        wheels.update(new.items())
        for each in wanted:
            if (file := wheels.get(canonicalize_name(each.name))) and parse_wheel_filename(file.name)[
                1
            ] not in each.specifier:
                raise RuntimeError(f"A package needs {each}, and {file.name} was chosen. Bound it in pyproject.toml.")
        wanted = [each for file in new.values() for each in needs(file)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the version on that machine (default: %(default)s)")
    parser.add_argument("--machine", choices=["x86_64", "aarch64"], default="x86_64")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        try:
            gather(requirements(), Path(scratch), options.python, options.machine)
        except RuntimeError as error:
            parser.exit(2, f"error: {error}\n")
        sizes = {file.name: file.stat().st_size for file in Path(scratch).iterdir()}
        if (total := sum(sizes.values())) > MAX_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            parser.exit(2, f"error: The wheels take {total / 1e6:.0f} MB, over the limit. The largest is {largest}.\n")
        shutil.rmtree(WHEELS, ignore_errors=True)
        shutil.copytree(scratch, WHEELS)
    print(f"{len(sizes)} wheels, {total / 1e6:.1f} MB, in {WHEELS}")


if __name__ == "__main__":
    main()
