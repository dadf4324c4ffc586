from functools import partial
from typing import Any

import click

from moezoo.cli.options import set_option, settings
from moezoo.console import is_first_rank, printable


def _tell(heading: str, text: str) -> None:
    if is_first_rank():
        click.echo(f"{heading:<10}{printable(text)}")


@click.command("doctor")
@set_option
def doctor_command(overrides: dict[str, Any]) -> None:
    """Check the machines, and name what is broken or slow.

    It reads model.device and model.dtype. To compare ranks and time their links, start it as you would train:
    torchrun --nproc-per-node N -m moezoo doctor
    """
    recipe = settings(overrides, "model.device", "model.dtype")
    from moezoo.diagnosis.doctor import examine
    from moezoo.job.choices import compute_dtype

    examine(recipe.model.device, partial(compute_dtype, recipe), _tell)
