from contextlib import suppress
from typing import Any

import click
from pydantic import ByteSize, TypeAdapter, ValidationError

from moezoo.cli.options import set_option, settings
from moezoo.console import say


def _bytes(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    with suppress(ValidationError):
        if count := TypeAdapter(ByteSize).validate_python(text):
            return int(count)
    raise click.BadParameter("give a size such as 500MB or 2GiB.")


@click.command("export")
@click.argument("source")
@click.option("--output", metavar="DIR", required=True, help="The folder to write.")
@click.option("--merge", is_flag=True, help="Fold an adapter into its base, and write a whole model.")
@click.option("--overwrite", is_flag=True, help="Replace a result that is already in DIR.")
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32"]),
    help="By default the source's, or a checkpoint's output.dtype.",
)
@click.option("--shard-size", "shard_bytes", metavar="SIZE", callback=_bytes, help="Of each file; by default 4GB.")
@click.option("--text-only", is_flag=True, help="Leave out a vision tower and layers for multi-token prediction.")
@set_option
def export_command(source: str, overrides: dict[str, Any], **target: Any) -> None:
    """Write a result for transformers or PEFT.

    SOURCE is a run's folder, one of its checkpoints, an adapter or a model. If an adapter's base has moved,
    name it with --set model.name=BASE.
    """
    recipe = settings(overrides)
    from moezoo.run_folder.exporting import export, serving_command
    from moezoo.weights.export import ExportOptions

    export(source, ExportOptions(**target), recipe.model.name)
    say(f"result    {target['output']}")
    say(f"serve     {serving_command(target['output'])}")
