from typing import Any

import click

from moezoo.cli.options import adapter_option, set_option, settings


@click.command("generate")
@click.argument("model")
@click.option("--prompt", metavar="TEXT", required=True, help="The user's turn.")
@adapter_option
@click.option("--max-new-tokens", metavar="N", type=click.IntRange(min=1), default=256, show_default=True)
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@set_option
def generate_command(
    model: str, prompt: str, adapter: str | None, max_new_tokens: int, raw: bool, overrides: dict[str, Any]
) -> None:
    """Answer a prompt, greedily.

    MODEL is a hub id, a model's folder, an adapter or a run's folder.
    """
    recipe = settings(overrides, "model.device", "model.dtype", "data.template", "train.compile")
    from moezoo.training.inference import answer

    click.echo(answer(model, adapter, prompt, recipe, max_new_tokens=max_new_tokens, raw=raw))
