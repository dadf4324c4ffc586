import json
import os
import sys
from typing import Any

import click

from moezoo.cli.options import TOKEN_KEYS, set_option, settings
from moezoo.recipe import ENCODING_KEYS


@click.command("data")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--model", metavar="M", help="A hub id or a folder. Its weights are not needed. Short for model.name.")
@click.option("--recipe", "name", metavar="R", help="Read the files as this recipe would, with its model.")
@click.option("--json", "as_json", is_flag=True, help="Print each example's input_ids and labels, a line each.")
@set_option
def data_command(
    files: tuple[str, ...], model: str | None, name: str | None, as_json: bool, overrides: dict[str, Any]
) -> None:
    """Show what a model would learn from a file.

    FILE is JSON Lines, JSON, CSV, TSV, Parquet or text, gzipped or not, a glob, or an hf://datasets/ path.
    """
    batching = [
        f"train.{key}" for key in ("batch_tokens", "batch_examples", "micro_batch_tokens", "share_prefixes", "seed")
    ]
    used = ("model.revision", *ENCODING_KEYS, *TOKEN_KEYS, *batching)
    recipe = settings(overrides | ({"model.name": model} if model else {}), *used, recipe=name or "full")
    if recipe.model.name is None:
        raise click.UsageError("Give --model, whose tokenizer and chat template decide the tokens.")
    from rich.console import Console

    from moezoo.data.inspection import describe, read

    data, encoder = read(files, recipe, may_be_pairs=name is None)
    try:
        if as_json:
            for record in data.examples.records():
                print(json.dumps(record))
        else:
            sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
            console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
            for line in describe(data, encoder, recipe):
                console.print(line)
        sys.stdout.flush()
    except BrokenPipeError:  # as when piped to head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
