"""Measures which experts a stored model uses for some files, and draws that."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from moezoo.cli.run_settings import LOSS_KEYS
from moezoo.cli.sources import Stored, load, open_frozen, open_stored, plan_for, read_examples
from moezoo.distributed.memory import explain_out_of_memory
from moezoo.distributed.world import World, joined_for
from moezoo.errors import UsageError
from moezoo.inference.evaluate import measure_routing, routing_drift, routing_entries
from moezoo.load.meta_model import MetaModel, Vocabulary
from moezoo.nn.lora import adapted
from moezoo.plan.advice import after_running_out
from moezoo.recipe import Recipe, changed, value_of
from moezoo.tokenizer.tokenizer import tokens_beyond

_IDLE = 0.1  # of an even load
# A cell's mark, and the multiple of an even load from which it is used.
_SHADES = {"·": 0, "░": _IDLE, "▒": 0.5, "▓": 1.5, "█": 3}


def route_file(
    name: str, adapter: str | None, other: str | None, files: Sequence[str], recipe: Recipe
) -> list[dict[str, Any]]:
    """Returns routing statistics for each MoE layer. Drift is against `other`, or else an adapter's base."""
    with joined_for(recipe) as world:
        models = [open_stored(name, adapter, recipe, world, files, LOSS_KEYS)]
        recipe = models[0].recipe
        if not models[0].meta_model.model.moes:
            raise UsageError(f"{name} is a dense model, so it has no routing to show. See moezoo models for MoEs.")
        if compares := bool(other or adapted(models[0].meta_model.model)):
            models.append(_to_compare(models[0], other, world))
        examples, usages = read_examples(models[0].meta_model, files, recipe, models[0].started), []
        plan = plan_for(models[0].meta_model, recipe, world, examples.tokens, examples.longest())
        tokens, share = plan.settings.pass_limit, recipe.train.share_prefixes
        with explain_out_of_memory(partial(after_running_out, plan)):
            while models:
                stored = models.pop(0)
                model = load(stored.meta_model, recipe, world, plan, stored.fetch())
                usages.append(measure_routing(model, examples, world, tokens, choices=compares, share=share))
                if models and not other:
                    models[0].meta_model.inherit(stored.meta_model)
                del model, stored  # one is in memory at a time
                gc.collect()
        return routing_entries(usages[0], routing_drift(usages[0], usages[1], world) if compares else None)


def _to_compare(stored: Stored, name: str | None, world: World) -> Stored:
    """Opens `name` or else the adapter's base, with rows for all the tokens of `stored`, which reads the files."""
    one = stored.meta_model
    if name:
        kept = {key: value_of(stored.recipe, key) for key in ("data.template", "model.dtype")}  # whatever its run had
        other = open_stored(
            name, None, changed(stored.recipe, kept | {"model.name": None, "model.revision": None}), world
        )
    else:
        other = Stored(
            one.source.base.name, open_frozen(one.source.without_adapter, world), stored.recipe, stored.started
        )
    routers = [
        {n: (moe.router.spec.experts, moe.router.spec.top_k) for n, moe in each.model.moes.items()}
        for each in (one, other.meta_model)
    ]
    if routers[0] != routers[1]:
        raise UsageError(f"{other.name} does not have the same layers of experts, so nothing compares.")
    vocabulary = Vocabulary(
        new=tokens_beyond(one.files, other.meta_model.files, other.name), size=one.model.spec.vocab_size
    )
    if not other.checkpoint:
        return replace(other, meta_model=MetaModel(other.meta_model.source, world.device, vocabulary, frozen=True))
    if vocabulary.new or vocabulary.size > other.meta_model.model.spec.vocab_size:
        raise UsageError(f"{other.name} lacks tokens that {stored.name} has. Give it first, and --compare the other.")
    return other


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
