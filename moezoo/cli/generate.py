import sys
from typing import Any

import click

from moezoo.cli.options import adapter_option, set_option, settings
from moezoo.console import printable


@click.command("generate")
@click.argument("model")
@click.option("--prompt", metavar="TEXT", required=True, help="The user's turn.")
@adapter_option
@click.option("--max-new-tokens", metavar="N", type=click.IntRange(min=1), default=256, show_default=True)
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@click.option("--temperature", metavar="T", type=float, default=0.0, help="Sample; by default it is greedy.")
@click.option("--top-p", metavar="P", type=float, default=1.0, help="Sample from the likeliest tokens that reach P.")
@click.option("--seed", metavar="N", type=int, help="Repeat a sample.")
@set_option
def generate_command(
    model: str,
    prompt: str,
    adapter: str | None,
    max_new_tokens: int,
    raw: bool,
    overrides: dict[str, Any],
    **sampling: Any,
) -> None:
    """Answer a prompt.

    MODEL is a hub id, a model's folder, an adapter or a run's folder.
    """
    used = ("model.device", "model.dtype", "model.quantize", "data.template", "train.compile", "train.check_memory")
    recipe = settings(overrides, "model.revision", *used)
    from moezoo.inference.generation import Sampling
    from moezoo.job.inference import answer

    for text in answer(model, adapter, prompt, recipe, Sampling(**sampling), max_new_tokens=max_new_tokens, raw=raw):
        # A terminal would obey control characters. A pipe gets them all, which click would strip without `color`.
        click.echo(printable(text) if sys.stdout.isatty() else text, nl=False, color=True)
    click.echo()
