from pathlib import Path
from typing import Any

import click

import moezoo
from moezoo.cli.options import DATA_HELP, set_option


@click.command("train")
@click.argument("recipe")
@click.option("--model", metavar="M", help="A hub id or a folder. Short for model.name.")
@click.option("--data", metavar="FILE", multiple=True, help=f"{DATA_HELP} Short for data.train.")
@click.option("--output", metavar="DIR", help="The run's folder; by default a new one in runs/. Short for output.dir.")
@click.option("--resume", is_flag=True, help="Go on from the newest checkpoint in DIR, or start if there is none.")
@click.option("--profile", is_flag=True, help="Trace a few steps, and print where their time went.")
@set_option
def train_command(
    recipe: str, model: str | None, data: tuple[str, ...], output: str | None, overrides: dict[str, Any], **how: Any
) -> None:
    """Fine-tune a model.

    RECIPE is a TOML file, or a name from moezoo recipes. For several GPUs, start it with
    torchrun --nproc-per-node N -m moezoo train ...
    """
    run = Path(recipe).expanduser().parent
    is_a_runs_own = Path(recipe).name == "recipe.toml" and (run / "metrics.jsonl").exists()
    if how["resume"] and is_a_runs_own and "output.dir" not in overrides:
        output = output or str(run)  # and not the folder that the recipe names, from which the run may have moved
    flags = {"model.name": model, "data.train": data[0] if len(data) == 1 else data or None, "output.dir": output}
    overrides |= {key: value for key, value in flags.items() if value is not None}
    settings = moezoo.Recipe.load(recipe, overrides=overrides)  # before torch loads, so that a typo is told at once
    moezoo.finetune(settings, **how)
