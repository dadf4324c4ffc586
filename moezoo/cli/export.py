from typing import Any

import click

from moezoo.cli.options import set_option, settings
from moezoo.console import say


@click.command("export")
@click.argument("source")
@click.option("--output", metavar="DIR", required=True, help="The folder to write.")
@click.option("--merge", is_flag=True, help="Fold an adapter into its base, and write a whole model.")
@click.option("--overwrite", is_flag=True, help="Replace a result that is already in DIR.")
@set_option
def export_command(source: str, output: str, merge: bool, overwrite: bool, overrides: dict[str, Any]) -> None:
    """Write a result for transformers or PEFT.

    SOURCE is a run's folder, one of its checkpoints, an adapter or a model. If an adapter's base has moved,
    name it with --set model.name=BASE.
    """
    recipe = settings(overrides)
    from moezoo.exporting import export

    export(source, output, base=recipe.model.name, merge=merge, overwrite=overwrite)
    say(f"result    {output}")
