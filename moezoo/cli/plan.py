import json
from typing import Any

import click

from moezoo.cli.options import json_option, set_option
from moezoo.console import printable
from moezoo.recipe import Recipe


@click.command("plan")
@click.argument("recipe")
@click.option("--model", metavar="M", help="A hub id or a folder. Only its config is read. Short for model.name.")
@click.option("--gpus", "ranks", metavar="N", type=click.IntRange(min=1), help="How many devices, over all nodes.")
@click.option("--gpu", metavar="NAME", help="Such as a100-80g, h100-80g, h200-141g, b200-180g or rtx5090-32g.")
@click.option("--nodes", metavar="N", type=click.IntRange(min=1), help="By default, one for every eight GPUs.")
@click.option("--host-memory", "host_gib", metavar="GIB", type=float, help="Of each node.")
@json_option
@set_option
def plan_command(recipe: str, model: str | None, as_json: bool, overrides: dict[str, Any], **machine: Any) -> None:
    """Tell whether a recipe fits, and with which settings.

    It needs no weights and no GPU, and reads data only if data.train names files that are here.
    Without --gpu, the plan is for this machine.
    """
    settings = Recipe.load(recipe, overrides=overrides | ({"model.name": model} if model else {}))
    from moezoo.job.sizing import as_train_would
    from moezoo.planning.advice import in_full
    from moezoo.planning.problems import from_config_alone

    plan = as_train_would(from_config_alone(settings, **machine)).solve()
    if as_json:
        peak_gib = round(plan.peak.total / 2**30, 3)
        found = {"fits": plan.fits, "peak_gib": peak_gib, "settings": plan.settings.by_key(), "needs": plan.needs}
        click.echo(json.dumps(found))
    else:
        click.echo(printable("\n".join(in_full(plan))))
