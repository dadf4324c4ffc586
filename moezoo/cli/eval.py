import json
import math
from typing import Any

import click

from moezoo.cli.options import DATA_HELP, MEASURING_KEYS, adapter_option, json_option, set_option, settings
from moezoo.console import is_first_rank


@click.command("eval")
@click.argument("model")
@click.option("--data", metavar="FILE", required=True, multiple=True, help=DATA_HELP)
@adapter_option
@json_option
@set_option
def eval_command(
    model: str, data: tuple[str, ...], adapter: str | None, as_json: bool, overrides: dict[str, Any]
) -> None:
    """Measure the loss on a file's label tokens.

    MODEL is a hub id, a model's folder, an adapter or a run's folder.
    """
    recipe = settings(overrides, *MEASURING_KEYS)
    from moezoo.job.inference import evaluate_file

    loss, label_tokens = evaluate_file(model, adapter, data, recipe)
    perplexity = math.exp(min(loss, 700))  # beyond that, it is no float
    if not is_first_rank():
        return
    if as_json:
        click.echo(json.dumps({"loss": loss, "perplexity": perplexity, "label_tokens": label_tokens}))
    else:
        click.echo(f"loss {loss:.4f}  perplexity {perplexity:,.3f}  over {label_tokens:,} label tokens")
