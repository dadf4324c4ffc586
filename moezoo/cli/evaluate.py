"""Opens and loads a stored model for the commands that do not train, and measures its loss and its routing."""

import gc
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from moezoo.checkpoint import listed
from moezoo.console import say
from moezoo.data.cache import load_data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.data.files import locate, parse_json
from moezoo.data.messages import fold
from moezoo.data.prompts import PromptShapes
from moezoo.data.reader import Reader
from moezoo.distributed.memory import explain_out_of_memory
from moezoo.distributed.sync import leaders_first, on_rank_zero
from moezoo.distributed.world import World, joined_for
from moezoo.errors import DataError, DivergenceError, UsageError
from moezoo.hf.source import CHECKPOINT_MANIFEST, RECIPE_FILE, Source, source_with_base
from moezoo.inference.evaluate import Evaluation, evaluate, measure_routing, routing_drift, routing_entries
from moezoo.load.api import build, make_encoder
from moezoo.load.meta_model import BaseWeights, MetaModel, Vocabulary, fetch_weights
from moezoo.nn.decoder import Decoder
from moezoo.plan import placement
from moezoo.plan.advice import after_running_out
from moezoo.plan.costs import Needs
from moezoo.plan.search import Plan
from moezoo.recipe import DataSettings, Recipe, changed, data_files, value_of
from moezoo.recipe_file import as_toml
from moezoo.tokenizer.templates import BUILT_IN
from moezoo.tokenizer.tokenizer import tokens_beyond

LOSS_KEYS = ("data.max_length", "data.on_long", "data.on_error")
MODEL_KEYS = ("model.dtype", "model.quantize")
_COLUMNS = ("data.prompt_column", "data.completion_column", "data.messages_column", "data.text_column")
_FIRST_RECORDS = 100  # of a file, which show whether it has the run's columns
_IDLE = 0.1  # of an even load
# A cell's mark, and the multiple of an even load from which it is used.
_SHADES = {"·": 0, "░": _IDLE, "▒": 0.5, "▓": 1.5, "█": 3}


def open_model(name: str, adapter: str | None, recipe: Recipe, world: World) -> MetaModel:
    return _open_frozen(partial(source_with_base, name, adapter, recipe.model.name, recipe.model.revision), world)


def _open_frozen(open_source: Callable[[], Source], world: World) -> MetaModel:
    return leaders_first(lambda: MetaModel(open_source(), world.device, frozen=True))


def plan_for(
    meta_model: MetaModel,
    recipe: Recipe,
    world: World,
    tokens: int,
    longest: int,
    *,
    answer_tokens: int = 0,
    rows: int = 1,
    is_alone: bool = False,
) -> Plan:
    """Plans the memory for forward passes over so many tokens in all, and for `rows` answers at once on a rank."""
    recipe = changed(recipe, {"model.name": meta_model.source.base.name, "train.compile": False})
    recipe = changed(recipe, {"train.batch_examples": rows * world.size} if answer_tokens else {})
    problem = placement.on_world(meta_model, recipe, world, Needs(answer_tokens=answer_tokens), is_alone=is_alone)
    return placement.choose_plan(replace(problem, largest_step=tokens, longest_example=longest + answer_tokens))


def read_examples(meta_model: MetaModel, files: Sequence[str], recipe: Recipe) -> Examples:
    return leaders_first(partial(read_on_this_rank, meta_model, encoder_for_loss(meta_model, recipe), files, recipe))


def encoder_for_loss(meta_model: MetaModel, recipe: Recipe) -> Encoder:
    return make_encoder(meta_model, recipe, on_rank_zero(partial(date_of_run, meta_model.source)))


def read_on_this_rank(meta_model: MetaModel, encoder: Encoder, files: Sequence[str], recipe: Recipe) -> Examples:
    examples = load_data(files, encoder).examples.for_model(meta_model.model.spec, meta_model.device.type != "cpu")
    encoder.warn_past_context(examples)
    examples.check_fit("train.micro_batch_tokens", recipe.train.micro_batch_tokens)
    return examples


def load(
    meta_model: MetaModel, recipe: Recipe, world: World, plan: Plan, weights: BaseWeights | None = None
) -> Decoder:
    weights = weights or leaders_first(partial(fetch_weights, meta_model))
    recipe = changed(recipe, {"model.quantize": plan.settings.quantize})
    settings, may_compile = plan.settings, recipe.train.compile is not False
    return build(weights, recipe, world, settings.sharding, settings.streaming, may_compile=may_compile)


def evaluate_file(name: str, adapter: str | None, files: Sequence[str], recipe: Recipe) -> Evaluation:
    with joined_for(recipe) as world:
        meta_model = open_model(name, adapter, recipe, world)
        examples = read_examples(meta_model, files, recipe)
        plan = plan_for(meta_model, recipe, world, examples.tokens, examples.longest())
        with explain_out_of_memory(partial(after_running_out, plan)):
            return loss_of(name, load(meta_model, recipe, world, plan), examples, recipe, world, plan)


def loss_of(name: str, model: Decoder, examples: Examples, recipe: Recipe, world: World, plan: Plan) -> Evaluation:
    share = recipe.train.share_prefixes
    result = evaluate(model, examples, world, plan.settings.pass_limit, share=share)
    if not math.isfinite(result.loss):
        raise DivergenceError(f"The loss of {name} is not finite ({result.loss}). Its weights may be damaged.")
    return result


def route_file(
    name: str, adapter: str | None, other: str | None, files: Sequence[str], recipe: Recipe
) -> list[dict[str, Any]]:
    """Returns routing statistics for each MoE layer. Drift is against `other`, or else an adapter's base."""
    with joined_for(recipe) as world:
        meta_models = [open_model(name, adapter, recipe, world)]
        source = meta_models[0].source
        if not meta_models[0].model.moes:
            raise UsageError(f"{name} is a dense model, so it has no routing to show. See moezoo models for MoEs.")
        if compares := bool(other or source.adapter):
            open_other = partial(Source, other) if other else source.without_adapter
            meta_models.append(_comparable(meta_models[0], _open_frozen(open_other, world)))
        examples, usages = read_examples(meta_models[0], files, recipe), []
        plan = plan_for(meta_models[0], recipe, world, examples.tokens, examples.longest())
        tokens, share = plan.settings.pass_limit, recipe.train.share_prefixes
        with explain_out_of_memory(partial(after_running_out, plan)):
            while meta_models:
                model = load(meta_models.pop(0), recipe, world, plan)
                usages.append(measure_routing(model, examples, world, tokens, choices=compares, share=share))
                del model  # one is in memory at a time
                gc.collect()
        return routing_entries(usages[0], routing_drift(usages[0], usages[1], world) if compares else None)


def _comparable(one: MetaModel, other: MetaModel) -> MetaModel:
    """Returns `other` with rows for the tokens that only `one` has, as the tokenizer of `one` serves both."""
    routers = [
        {n: (moe.router.spec.experts, moe.router.spec.top_k) for n, moe in m.model.moes.items()} for m in (one, other)
    ]
    if routers[0] != routers[1]:
        raise UsageError(f"{other.source.base.name} does not have the same layers of experts, so nothing compares.")
    new = tokens_beyond(one.files, other.files, other.source.base.name)
    return MetaModel(other.source, other.device, Vocabulary(new=new, size=one.model.spec.vocab_size), frozen=True)


def routing_table(layers: list[dict[str, Any]]) -> Iterator[str]:
    experts, has_drift = len(layers[0]["load"]), "drift" in layers[0]
    width = max(experts, len("gate mass"))
    beside = experts <= 32  # two maps side by side fit a terminal

    def shaded(shares: list[float]) -> str:
        marks = (
            next(mark for mark, least in reversed(_SHADES.items()) if share * experts >= least) for share in shares
        )
        return "".join(marks).ljust(width)

    maps = ["load", *["gate mass"] * beside]
    yield f"layer  {'  '.join(name.ljust(width) for name in maps)}{'  drift' * has_drift}  busiest     idle"
    for layer in layers:
        load = layer["load"]
        busiest = max(range(experts), key=load.__getitem__)
        idle = [str(expert) for expert, share in enumerate(load) if share * experts < _IDLE]
        cells = [shaded(layer[name.replace(" ", "_")]) for name in maps]
        cells += [f"{layer['drift']:>5.1%}" if layer["drift"] < 0.9995 else " 100%"] if has_drift else []
        cells += [
            f"{busiest:>3} {load[busiest] * experts:>5.1f}x",
            " ".join(idle[:6]) + f" +{len(idle) - 6}" * (len(idle) > 6),
        ]
        yield f"{layer['layer']:>5}  {'  '.join(cells)}".rstrip()
    if not beside:
        yield "\nlayer  gate mass"
        yield from (f"{layer['layer']:>5}  {shaded(layer['gate_mass'])}" for layer in layers)
    scale = "  ".join(f"{mark} {f'from {least:g}' if least else 'idle'}" for mark, least in _SHADES.items())
    yield f"\nA column is an expert, from 0. In multiples of an even share:  {scale}"


# The settings with which a run read its data, for the commands that are given its result.


def as_in_run(recipe: Recipe, name: str, files: Sequence[str], more: Sequence[str] = ()) -> Recipe:
    """Takes the template, the columns and `more` keys from the run that `name` is, unless the user has set them."""
    folder = Path(name).expanduser().absolute()
    folder = folder.parent if folder.name == "final" else folder
    if not ((folder / "final").is_dir() and (folder / RECIPE_FILE).is_file()):
        return recipe
    run = Recipe.load(folder / RECIPE_FILE)
    keys = ["data.system_column", *_columns_in(files, run.data), *more] if files else []
    keys += ["data.template"] * (run.data.template in BUILT_IN)  # the result has a copy of a file, which may have moved
    own = {Path(file.path).name for file in (*data_files(run.data.train), *data_files(run.data.eval))}
    keys += ["data.encoding"] * bool(files and all(Path(file).name in own for file in files))
    values = {key: value_of(run, key) for key in keys if not _is_set(recipe, key)}
    if not run.lora:  # only an adapter's base is stored as it was in training
        values.pop("model.quantize", None)
    values["data.template_options"] = run.data.template_options | recipe.data.template_options
    if values := {key: value for key, value in values.items() if value != value_of(recipe, key)}:
        say("As in the run: " + ", ".join(f"{key} = {as_toml(value)}" for key, value in values.items()))
    return changed(recipe, values)


def date_of_run(source: Source) -> datetime:
    """Returns the date that a template printed in the run whose result this is, or else today's."""
    result = (source.adapter or source.base).folder
    for checkpoint in listed(result.parent / "checkpoints").values() if result.name == "final" else ():
        with suppress(OSError, ValueError, LookupError, TypeError):
            return datetime.fromisoformat(json.loads((checkpoint / CHECKPOINT_MANIFEST).read_bytes())["started"])
    return datetime.now()


def _is_set(recipe: Recipe, dotted: str) -> bool:
    table, key = dotted.split(".")
    return key in getattr(recipe, table).model_fields_set


def _columns_in(files: Sequence[str], run: DataSettings) -> list[str]:
    """Returns the keys of the run's columns, unless the files have others. Those are then read as usual."""
    named = {key: fold(name) for key in _COLUMNS if (name := getattr(run, key.removeprefix("data.")))}
    if not named or any(Path(name).exists() and not Path(name).is_file() for name in files):  # a pipe is read once
        return list(named)
    found = set[str]()
    for file in locate(files, Path(gettempdir())):
        with suppress(DataError):  # as for a table with no such header
            for _, raw in islice(Reader(file, PromptShapes(run), run.encoding), _FIRST_RECORDS):
                with suppress(DataError):
                    record = parse_json(raw) if isinstance(raw, str) else raw
                    found.update(map(fold, record) if isinstance(record, dict) else ())
    present = [key for key, name in named.items() if name in found or name.partition(".")[0] in found]
    return present if not present or present == ["data.prompt_column"] else list(named)
