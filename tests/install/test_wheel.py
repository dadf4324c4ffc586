"""The built wheel works on its own: outside the checkout, and without the packages that only tests use."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests import tiny

ROOT = Path(__file__).parents[2]
PROGRAM = """
import sys
sys.modules.update(transformers=None, peft=None, accelerate=None)  # importing one of them now fails
import moezoo.cli
assert "site" in moezoo.cli.__file__.split("/")
moezoo.cli.main()
"""


def test_train_runs_from_the_wheel(checkpoint, tmp_path):
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert [path.name for path in Path("site").iterdir() if path.suffix != ".dist-info"] == ["moezoo"]
    assert len(list(Path("site/moezoo/_models").glob("*.toml"))) == len(list(ROOT.glob("models/*.toml")))
    assert all(Path("site", path.relative_to("source")).exists() for path in Path("source/moezoo").rglob("*.py"))

    data = tiny.write_lines(tmp_path / "train.jsonl", [{"question": "2+2", "answer": "4"}])
    arguments = [
        "train",
        "lora",
        "--model",
        checkpoint(),
        "--data",
        data,
        "--output",
        "run",
        "--set=train.compile=false",
    ]
    subprocess.run(
        [sys.executable, "-c", PROGRAM, *arguments], env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True
    )
    assert (tmp_path / "run/final/adapter_model.safetensors").exists()
