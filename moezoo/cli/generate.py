import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from moezoo.cli.options import DATA_HELP, MEASURING_KEYS, adapter_option, batch_option, set_option, settings
from moezoo.console import printable, say

if TYPE_CHECKING:
    from moezoo.job.answering import Piece

_STREAMING_KEYS = ["model.revision", "model.device", "model.dtype", "model.quantize"]
_STREAMING_KEYS += ["data.template", "data.template_options", "train.compile", "train.check_memory"]
# The options that each way of asking has no use for.
_REFUSED = {"--prompt": ("--output", "--batch"), "--data": ("--system",), "--chat": ("--output", "--batch", "--raw")}


@click.command("generate")
@click.argument("model")
@click.option("--prompt", metavar="TEXT", help="The user's turn.")
@click.option("--chat", is_flag=True, help="Hold a conversation, one line a turn.")
@click.option("--system", metavar="TEXT", help="The system prompt, for --prompt or --chat.")
@click.option("--data", metavar="FILE", multiple=True, help=f"Answer each record. {DATA_HELP}")
@click.option("--output", metavar="FILE", help="JSON Lines, for the answers to --data. If stopped, run it again.")
@batch_option
@adapter_option
@click.option("--max-new-tokens", metavar="N", type=click.IntRange(min=1), default=256, show_default=True)
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@click.option("--temperature", metavar="T", type=float, default=0.0, help="Sample; by default it is greedy.")
@click.option("--top-p", metavar="P", type=float, default=1.0, help="Sample from the likeliest tokens that reach P.")
@click.option("--seed", metavar="N", type=int, help="Repeat a sample.")
@set_option
def generate_command(
    model: str,
    prompt: str | None,
    chat: bool,
    system: str | None,
    data: tuple[str, ...],
    output: str | None,
    batch: int | None,
    adapter: str | None,
    max_new_tokens: int,
    raw: bool,
    overrides: dict[str, Any],
    **drawing: Any,
) -> None:
    """Answer a prompt or a file of them, or chat.

    MODEL is a hub id, a model's folder, an adapter or a run's folder.
    """
    flags: dict[str, object] = {
        "--prompt": prompt,
        "--data": data or None,
        "--chat": chat or None,
        "--raw": raw or None,
    }
    flags |= {"--system": system, "--output": output, "--batch": batch}
    _check([flag for flag, value in flags.items() if value is not None])
    if data and raw:
        overrides |= {"data.template": "none"}
    recipe = settings(overrides, *(MEASURING_KEYS if data else _STREAMING_KEYS))
    from moezoo.inference.generation import Sampling
    from moezoo.job.answering import answer, converse
    from moezoo.job.completing import Request, write_answers
    from moezoo.job.run_settings import as_in_run

    recipe = as_in_run(recipe, adapter or model, data)
    sampling = Sampling(**drawing)
    if output is not None:
        write_answers(Request(model, adapter, data, recipe, max_new_tokens, batch), sampling, Path(output).expanduser())
    elif prompt is None:
        _show(converse(model, adapter, _questions(), recipe, sampling, max_new_tokens=max_new_tokens, system=system))
    else:
        _show(answer(model, adapter, prompt, recipe, sampling, max_new_tokens=max_new_tokens, raw=raw, system=system))


def _check(given: list[str]) -> None:
    if len(ways := [flag for flag in _REFUSED if flag in given]) != 1:
        raise click.UsageError("Give one of --prompt TEXT, --data FILE and --chat.")
    if idle := [flag for flag in _REFUSED[ways[0]] if flag in given]:
        fix = 'Give the records a "system" key.' if idle[0] == "--system" else "Leave it out."
        raise click.UsageError(f"{idle[0]} does not go with {ways[0]}. {fix}")
    if "--raw" in given and "--system" in given:
        raise click.UsageError("--system needs the chat template, which --raw leaves out. Give only one of them.")
    if "--data" in given and "--output" not in given:
        raise click.UsageError("--data needs --output, a new file for the answers.")


def _questions() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        with suppress(ImportError):  # Windows has none
            import_module("readline")  # which gives `input` editing, and lines of any length
        say("Each line is a turn. Ctrl-D or Ctrl-C ends the chat.")
    with suppress(EOFError):
        while True:
            if (line := input("> " if is_terminal and sys.stdout.isatty() else "")).strip():
                yield line


def _show(pieces: Iterable["Piece"]) -> None:
    """Prints each answer and then its calls, one a line. Reasoning goes to standard error."""
    is_thinking = has_text = False
    for (content, reasoning, calls), is_last in pieces:
        if reasoning:
            click.secho(printable(reasoning), nl=False, err=True, dim=True)
        if (is_thinking := is_thinking or bool(reasoning)) and (content or is_last):
            click.echo(err=True)
            is_thinking = False
        if is_last:
            lines = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
            content = "\n".join([content] * bool(has_text or content) + list(map(printable, lines))) + "\n"
        has_text = not is_last and bool(has_text or content)
        # A terminal would obey control characters. A pipe gets them all, which click would strip without `color`.
        click.echo(printable(content) if sys.stdout.isatty() else content, nl=False, color=True)
