"""Defines the commands and their options. Each imports torch only when it runs, so that --help answers at once."""

import json
import math
import os
import sys
import tomllib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
from pydantic import ByteSize, TypeAdapter, ValidationError

import moezoo
from moezoo.cli.overrides import TOKEN_KEYS, read_overrides, settings
from moezoo.console import is_first_rank, printable, say
from moezoo.recipe import ENCODING_KEYS, KEYS, Recipe
from moezoo.recipe_file import bundled, presets

_LOADING_KEYS = [
    "model.revision",
    "model.device",
    "model.dtype",
    "model.quantize",
    "model.stream",
    "train.max_memory_gib",
    "train.tile_tokens",
]
# The keys of the commands that run a model over a file.
_MEASURING_KEYS = [*_LOADING_KEYS, *ENCODING_KEYS]
_MEASURING_KEYS += ["train.compile", "train.micro_batch_tokens", "train.share_prefixes", "train.check_memory"]
_MEASURING_KEYS += [key for key in KEYS if key.startswith("parallel.")]


set_option = click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    callback=lambda context, option, settings: read_overrides(settings),
    help="Set a recipe key. Repeatable.",
)
DATA_HELP = "JSON Lines, JSON, CSV, TSV, Parquet or text; a glob in quotes; an hf://datasets/ path. Repeatable."
adapter_option = click.option("--adapter", metavar="DIR", help="A PEFT adapter, or a LoRA run, to put on the model.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON alone on standard output.")
batch_option = click.option(
    "--batch", metavar="N", type=click.IntRange(min=1), help="Answer at most N records at once; by default, by length."
)


@click.group()
@click.help_option("-h", "--help")
@click.version_option(package_name="moezoo")
def program() -> None:
    """Fine-tune mixture-of-experts language models.

    \b
    Start with:
      moezoo train lora --model MODEL --data train.jsonl
    """


@program.command("train")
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
    settings = Recipe.load(recipe, overrides=overrides)  # before torch loads, so that a typo is told at once
    moezoo.finetune(settings, **how)


@program.command("eval")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--data", metavar="FILE", required=True, multiple=True, help=DATA_HELP)
@click.option("--metric", metavar="NAME", help="Also score greedy answers: exact, number, calls or FILE.py:FUNCTION.")
@click.option(
    "--output", metavar="FILE", help="A new file of JSON Lines, for each answer, its reference and its score."
)
@click.option("--max-new-tokens", metavar="N", type=click.IntRange(min=1), help="Of each answer.  [default: 256]")
@batch_option
@adapter_option
@json_option
@set_option
def eval_command(
    sources: tuple[str, ...],
    data: tuple[str, ...],
    metric: str | None,
    output: str | None,
    max_new_tokens: int | None,
    batch: int | None,
    adapter: str | None,
    as_json: bool,
    overrides: dict[str, Any],
) -> None:
    """Measure models on a file, and compare them.

    SOURCE is a hub id, a model's folder, an adapter, a run's folder or one of its checkpoints. Each later one is
    compared with the first. For preference pairs, it also tells how often the chosen answer is the likelier.
    """
    if metric is None and (max_new_tokens or batch or output is not None):
        raise click.UsageError("--output, --max-new-tokens and --batch are for answers to score. Give --metric too.")
    if adapter and len(sources) > 1:
        raise click.UsageError("--adapter is for one SOURCE. To compare an adapter, give it as a SOURCE of its own.")
    recipe = settings(overrides, *_MEASURING_KEYS)
    from moezoo.cli.evaluate import evaluate_sources
    from moezoo.cli.results import figures, in_words, table

    path = None if output is None else Path(output).expanduser()
    results = evaluate_sources(sources, adapter, data, recipe, metric, max_new_tokens or 256, batch, path)
    if is_first_rank():
        text = table(results) if len(results) > 1 else in_words(results[0])
        click.echo("\n".join(map(json.dumps, figures(results)) if as_json else text))


_PROMPT_KEYS = [*_LOADING_KEYS, "data.template", "data.template_options", "train.compile", "train.check_memory"]
# The options that each way of asking has no use for.
_REFUSED = {
    "--prompt": ("--output", "--batch"),
    "--data": ("--system", "--tools"),
    "--chat": ("--output", "--batch", "--raw"),
}


@program.command("generate")
@click.argument("model")
@click.option("--prompt", metavar="TEXT", help="The user's turn.")
@click.option("--chat", is_flag=True, help="Hold a conversation, one line a turn.")
@click.option("--system", metavar="TEXT", help="The system prompt, for --prompt or --chat.")
@click.option("--tools", metavar="FILE.json", help="The schemas of tools that it may call, for --prompt or --chat.")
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
    tools: str | None,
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

    MODEL is a hub id, a model's folder, an adapter, a run's folder or one of its checkpoints.
    """
    flags: dict[str, object] = {"--prompt": prompt, "--data": data or None, "--chat": chat or None}
    flags |= {"--raw": raw or None, "--system": system, "--tools": tools, "--output": output, "--batch": batch}
    _check_flags([flag for flag, value in flags.items() if value is not None])
    if data and raw:
        overrides |= {"data.template": "none"}
    recipe = settings(overrides, *(_MEASURING_KEYS if data else _PROMPT_KEYS))
    from moezoo.cli.batch import Request, write_answers
    from moezoo.cli.generate import Responder, read_questions, show
    from moezoo.data.calls import read_tools_file
    from moezoo.inference.generate import Sampling

    sampling = Sampling(**drawing)
    if output is not None:
        write_answers(Request(model, adapter, data, recipe, max_new_tokens, batch), sampling, Path(output).expanduser())
    else:
        schemas = None if tools is None else read_tools_file(Path(tools).expanduser())
        responder = Responder(model, adapter, recipe, sampling, max_new_tokens, is_chat=not raw, tools=schemas)
        show(responder.converse(read_questions(), system) if prompt is None else responder.answer(prompt, system))


def _check_flags(given: list[str]) -> None:
    if len(ways := [flag for flag in _REFUSED if flag in given]) != 1:
        raise click.UsageError("Give one of --prompt TEXT, --data FILE and --chat.")
    if idle := [flag for flag in _REFUSED[ways[0]] if flag in given]:
        fix = f'Give the records a "{idle[0][2:]}" key.' if ways == ["--data"] else "Leave it out."
        raise click.UsageError(f"{idle[0]} does not go with {ways[0]}. {fix}")
    if "--raw" in given and (idle := [flag for flag in ("--system", "--tools") if flag in given]):
        raise click.UsageError(f"{idle[0]} needs the chat template, which --raw leaves out. Give only one of them.")
    if "--data" in given and "--output" not in given:
        raise click.UsageError("--data needs --output, a new file for the answers.")


def _bytes(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    with suppress(ValidationError):
        if count := TypeAdapter(ByteSize).validate_python(text):
            return int(count)
    raise click.BadParameter("give a size such as 500MB or 2GiB.")


@program.command("export")
@click.argument("source")
@click.option("--output", metavar="DIR", required=True, help="The folder to write.")
@click.option("--merge", is_flag=True, help="Fold an adapter into its base, and write a whole model.")
@click.option(
    "--quantize",
    type=click.Choice(["stored", "fp8", "mxfp4", "nvfp4", "int4"]),
    help="Pack the weights of a whole model. stored is the format that its base was published in.",
)
@click.option("--overwrite", is_flag=True, help="Replace a result that is already in DIR.")
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32"]),
    help="By default the source's, or a checkpoint's output.dtype.",
)
@click.option(
    "--shard-size",
    "shard_bytes",
    metavar="SIZE",
    callback=_bytes,
    help="Of each file; by default 4GB, or a quarter of the memory.",
)
@click.option("--text-only", is_flag=True, help="Leave out a vision tower and layers for multi-token prediction.")
@set_option
def export_command(source: str, overrides: dict[str, Any], **target: Any) -> None:
    """Write a result for transformers or PEFT.

    SOURCE is a run's folder, one of its checkpoints, an adapter or a model. If an adapter's base has moved,
    name it with --set model.name=BASE.
    """
    recipe = settings(overrides, "train.max_memory_gib")
    from moezoo.cli.export import export, serving_command
    from moezoo.hf.write import ExportOptions

    gib = recipe.train.max_memory_gib
    export(source, ExportOptions(**target, max_memory=math.inf if gib == "auto" else gib * 2**30), recipe.model.name)
    say(f"result    {target['output']}")
    say(f"serve     {serving_command(target['output'])}")


@program.command("prune")
@click.argument("model")
@click.option("--data", metavar="FILE", required=True, multiple=True, help=DATA_HELP)
@click.option("--keep", metavar="N", type=int, required=True, help="The routed experts to keep in each layer.")
@click.option("--output", metavar="DIR", required=True, help="The folder to write.")
@click.option("--overwrite", is_flag=True, help="Replace a result that is already in DIR.")
@json_option
@set_option
def prune_command(model: str, data: tuple[str, ...], as_json: bool, overrides: dict[str, Any], **target: Any) -> None:
    """Keep only the experts that matter most for a file.

    MODEL is a hub id, a model's folder or a full fine-tune's. The result is an ordinary checkpoint in its format.
    """
    recipe = settings(overrides, *_MEASURING_KEYS)
    from moezoo.cli.prune import prune, summary
    from moezoo.cli.run_settings import LOSS_KEYS, as_in_run

    before, after = prune(model, data, as_in_run(recipe, model, data, LOSS_KEYS), **target)
    figures: dict[str, float] = {"experts": after.experts, "parameters": after.parameters}
    figures |= {"loss_before": before.evaluation.loss, "loss_after": after.evaluation.loss}
    if is_first_rank():
        click.echo(json.dumps(figures) if as_json else "\n".join(summary(before, after)))
    say(f"result      {target['output']}")


@program.command("data")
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

    from moezoo.data.overview import describe, read

    data, encoder = read(files, recipe, may_be_pairs=name is None)
    try:
        if as_json:
            for record in data.examples.records():
                print(json.dumps(record))
        else:
            sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
            console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
            for line in describe(data, encoder, recipe.train):
                console.print(line)
        sys.stdout.flush()
    except BrokenPipeError:  # as when piped to head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@program.command("plan")
@click.argument("recipe")
@click.option("--model", metavar="M", help="A hub id or a folder. Only its config is read. Short for model.name.")
@click.option("--gpus", "ranks", metavar="N", type=click.IntRange(min=1), help="How many devices, over all nodes.")
@click.option("--gpu", metavar="NAME", help="Such as a100-80g, h100-80g, rtx4090-24g, t4-16g, or a memory alone: 12g.")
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
    from moezoo.plan.advice import in_full
    from moezoo.train.settings import as_train_would, from_config_alone

    plan = as_train_would(from_config_alone(settings, **machine)).solve()
    if as_json:
        peak_gib = round(plan.peak.total / 2**30, 3)
        found = {"fits": plan.fits, "peak_gib": peak_gib, "settings": plan.settings.by_key(), "needs": plan.needs}
        found |= {
            "host_gib": round(plan.host_bytes / 2**30, 3),
            "tokens_per_second": round(1 / plan.seconds_a_token, 1),
        }
        click.echo(json.dumps(found))
    else:
        click.echo(printable("\n".join(in_full(plan))))


@program.command("routing")
@click.argument("model")
@click.option("--data", metavar="FILE", required=True, multiple=True, help=DATA_HELP)
@adapter_option
@click.option("--compare", metavar="OTHER", help="A second model, such as the base of a full fine-tune.")
@json_option
@set_option
def routing_command(
    model: str,
    data: tuple[str, ...],
    adapter: str | None,
    compare: str | None,
    as_json: bool,
    overrides: dict[str, Any],
) -> None:
    """Show which experts a model uses for a file.

    With an adapter or --compare, it also shows drift: the share of tokens whose experts differ from those of the
    adapter's base, or of OTHER.
    """
    recipe = settings(overrides, *_MEASURING_KEYS)
    from moezoo.cli.routing import route_file, routing_table

    layers = route_file(model, adapter, compare, data, recipe)
    if not is_first_rank():
        return
    text = json.dumps({"layers": layers}) if as_json else "\n".join(routing_table(layers))
    try:
        click.echo(text)
    except UnicodeEncodeError:
        click.echo(text.translate(str.maketrans("·░▒▓█", ".-+*#")))


def _tell(heading: str, text: str) -> None:
    if is_first_rank():
        click.echo(f"{heading:<10}{printable(text)}")


@program.command("doctor")
@set_option
def doctor_command(overrides: dict[str, Any]) -> None:
    """Check the machines, and name what is broken or slow.

    It reads model.device and model.dtype. To compare ranks and time their links, start it as you would train:
    torchrun --nproc-per-node N -m moezoo doctor
    """
    recipe = settings(overrides, "model.device", "model.dtype")
    from moezoo.doctor.checks import examine
    from moezoo.load.api import compute_dtype

    examine(recipe.model.device, partial(compute_dtype, recipe), _tell)


@program.command("models")
def models_command() -> None:
    """List published models that are known to fit a family.

    Any other model of these families loads too. A token passes through the active parameters alone.
    """
    rows = [("model", "family", "parameters", "active")]
    for entry in listed_models():
        counts = (f"{entry[key] / 1e9:.2f}B" for key in ("parameters", "active"))
        rows.append((entry["id"], entry["figures"]["model_type"], *counts))  # type: ignore[arg-type]
    width = max(len(row[0]) for row in rows)
    for name, family, total, active in rows:
        click.echo(f"{name:<{width}}  {family:<11}  {total:>10}  {active:>7}")


@program.command("recipes")
def recipes_command() -> None:
    """List the recipes that train takes by name."""
    recipes = listed_recipes()
    for name, summary in recipes.items():
        click.echo(f"{name:<{max(map(len, recipes))}}  {summary}")


def listed_models() -> list[dict[str, Any]]:
    entries = (tomllib.loads(path.read_text(encoding="utf-8")) for path in bundled("models").glob("*.toml"))
    return sorted(entries, key=lambda entry: (entry["figures"]["model_type"], entry["parameters"], entry["id"]))


def listed_recipes() -> dict[str, str]:
    """Returns each bundled recipe's name, with the comment on its first line."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in presets().items()}
    return {name: text.partition("\n")[0].removeprefix("# ") for name, text in texts.items()}
