"""The packages that the check needs, and the wheels that bring them to a machine with no network."""

import subprocess
import sys
import tomllib
from collections.abc import Iterator
from importlib import invalidate_caches, metadata
from pathlib import Path

from packaging.requirements import Requirement  # transformers brings it

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / ".gpu-wheels"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TOOLS = {"hypothesis", "peft", "pytest", "pytest-xdist", "transformers"}  # of the dev extra


def requirements() -> list[Requirement]:
    tools = [each for each in map(Requirement, PROJECT["optional-dependencies"]["dev"]) if each.name in TOOLS]
    return [*map(Requirement, PROJECT["dependencies"]), *tools]


def unmet() -> Iterator[str]:
    invalidate_caches()
    for requirement in requirements():
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            version = None
        applies = not requirement.marker or requirement.marker.evaluate()
        if applies and not (version and requirement.specifier.contains(version, prereleases=True)):
            yield f"{requirement} (found {version or 'none'})"


def provide(site: Path, wheels: Path) -> None:
    """Fills the folder `site` with what this Python lacks, and puts it first on the path. Nothing else is changed."""
    # The checkout is not installed, and `doctor` asks for its version.
    (record := site / f"moezoo-{PROJECT['version']}.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: moezoo\nVersion: {PROJECT['version']}\n")
    sys.path.insert(0, str(site))
    if any(unmet()) and (files := sorted(wheels.glob("*.whl"))):
        install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
        ran = subprocess.run([*install, "--target", site, *files], capture_output=True, text=True)
        if ran.returncode:
            cause = ran.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(f"The wheels in {wheels} do not install: {cause} See scripts/gpu_wheels.py --help.")
    if missing := ", ".join(unmet()):
        raise RuntimeError(
            f"This Python lacks {missing}. Run `make gpu-wheels` where there is a network, and bring its folder to "
            f"{wheels}. It has all but torch and transformers, which must be installed."
        )
