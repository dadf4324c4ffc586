"""Apart from `tiny`, so that the ranks that a test starts need not import `transformers`."""

import shutil


def rewind(run, step, copy=None):
    """Leaves a finished run, or a copy of it, as if it had died with this step's checkpoint as its newest."""
    run = shutil.copytree(run, copy) if copy else run
    later = [path for path in run.glob("checkpoints/step-*") if int(path.name.removeprefix("step-")) > step]
    for folder in (run / "final", *later):
        shutil.rmtree(folder)
    return run
