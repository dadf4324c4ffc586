import json
import math
from typing import Any

import click

from moezoo.cli.options import (
    DATA_HELP,
    MEASURING_KEYS,
    adapter_option,
    batch_option,
    json_option,
    set_option,
    settings,
)
from moezoo.console import is_first_rank
from moezoo.errors import counted
from moezoo.recipe import changed


@click.command("eval")
@click.argument("model")
@click.option("--data", metavar="FILE", required=True, multiple=True, help=DATA_HELP)
@click.option("--metric", metavar="NAME", help="Also score greedy answers: exact, number or FILE.py:FUNCTION.")
@click.option("--max-new-tokens", metavar="N", type=click.IntRange(min=1), help="Of each answer.  [default: 256]")
@batch_option
@adapter_option
@json_option
@set_option
def eval_command(
    model: str,
    data: tuple[str, ...],
    metric: str | None,
    max_new_tokens: int | None,
    batch: int | None,
    adapter: str | None,
    as_json: bool,
    overrides: dict[str, Any],
) -> None:
    """Measure the loss on a file, and score answers to it.

    MODEL is a hub id, a model's folder, an adapter or a run's folder.
    """
    if metric is None and (max_new_tokens or batch):
        raise click.UsageError("--max-new-tokens and --batch are for answers to score. Give --metric too.")
    recipe = settings(overrides, *MEASURING_KEYS)
    from moezoo.job.completing import Request, score_answers
    from moezoo.job.inference import evaluate_file
    from moezoo.job.run_settings import LOSS_KEYS, MODEL_KEYS, as_in_run

    as_trained = as_in_run(recipe, adapter or model, data, (*LOSS_KEYS, *MODEL_KEYS))
    # The run's limits on length are for its loss. They would leave prompts out of the score.
    asking = changed(as_trained, {"data.max_length": recipe.data.max_length, "data.on_long": recipe.data.on_long})
    request = Request(model, adapter, data, asking, max_new_tokens or 256, batch)
    score = None if metric is None else score_answers(request, metric, as_trained)
    evaluation = score.evaluation if score else evaluate_file(model, adapter, data, as_trained)
    figures: dict[str, float | None] = {"loss": None, "perplexity": None, "label_tokens": 0}
    lines = []
    if evaluation:
        loss, label_tokens = evaluation
        perplexity = math.exp(min(loss, 700))  # beyond that, it is no float
        figures = {"loss": loss, "perplexity": perplexity, "label_tokens": label_tokens}
        lines.append(f"loss {loss:.4f}  perplexity {perplexity:,.3f}  over {label_tokens:,} label tokens")
    if score:
        figures["score"] = score.mean
        lines.append(f"score {score.mean:.4f}  over {counted(score.records, 'record')}")
    if is_first_rank():
        click.echo(json.dumps(figures) if as_json else "\n".join(lines))
