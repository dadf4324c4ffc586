"""Prunes a stored model: scores its routed experts on a file, and writes it with the best of each layer."""

import gc
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from moezoo.cli.sources import load, loss_of, open_model, plan_for, read_examples
from moezoo.console import size, warn
from moezoo.distributed.memory import check_disk, explain_out_of_memory
from moezoo.distributed.sync import leaders_first, on_rank_zero
from moezoo.distributed.world import joined_for
from moezoo.errors import OutputError, UsageError, counted
from moezoo.hf.folder import check_destination
from moezoo.hf.pruned import Pruner
from moezoo.hf.source import PACKED_BASE_FILE
from moezoo.hf.write import ExportOptions
from moezoo.inference.evaluate import Evaluation
from moezoo.inference.pruning import best_experts, only_experts, possible_counts, score_experts
from moezoo.load.meta_model import BaseWeights, MetaModel, fetch_weights
from moezoo.plan.advice import after_running_out
from moezoo.recipe import Recipe


class Figures(NamedTuple):
    """Describes a model before or after pruning."""

    experts: int  # in each layer
    parameters: int  # of the text model
    nbytes: int  # of all the weights in its files
    evaluation: Evaluation


def prune(
    name: str, files: Sequence[str], recipe: Recipe, keep: int, output: str, overwrite: bool = False
) -> tuple[Figures, Figures]:
    """Returns the figures before and after. The folder comes last, so a command that was stopped can be run again."""
    gib = recipe.train.max_memory_gib
    options = ExportOptions(output, overwrite=overwrite, max_memory=math.inf if gib == "auto" else gib * 2**30)
    with joined_for(recipe) as world:
        folder = on_rank_zero(partial(check_destination, output, overwrite))
        meta_model = open_model(name, None, recipe, world)
        _check(name, meta_model, keep)
        if meta_model.source.base.folder.resolve().is_relative_to(folder):
            raise OutputError(f"{output} holds the model itself, whose other experts would be lost. Choose another.")
        examples = read_examples(meta_model, files, recipe)
        plan = plan_for(meta_model, recipe, world, examples.tokens, examples.longest())
        weights = leaders_first(partial(fetch_weights, meta_model))
        pruner, shapes = leaders_first(partial(pruner_for, weights)), meta_model.base_model
        experts = shapes.spec.moes[0].router.experts
        parameters = meta_model.parameter_count, _parameters_with(meta_model, keep)
        any_LE = torch.zeros(len(shapes.moes), experts)
        sizes = [pruner.check(best_experts(shapes, any_LE, count)) for count in (experts, keep)]
        on_rank_zero(partial(check_disk, sizes[1], folder, "The pruned model", "Free some space."))
        _warn_of_losses(meta_model, pruner)

        with explain_out_of_memory(partial(after_running_out, plan)):
            model = load(meta_model, recipe, world, plan, weights)
            scores = score_experts(model, examples, world, plan.settings.pass_limit, recipe.train.share_prefixes)
            with only_experts(model, kept := best_experts(shapes, scores.saliency_LE, keep)):
                after = loss_of(f"{name} with {keep} experts", model, examples, recipe, world, plan)
        if unscored := int((scores.tokens_LE == 0).sum()):
            warn(
                f"No token of the data chose {unscored:,} of the {scores.tokens_LE.numel():,} experts, so they were "
                "the first to go. If the model will meet other kinds of text, add some to the data."
            )
        del model, meta_model, weights  # to make room for writing
        gc.collect()
        pruner.write(kept, options)
    return Figures(experts, parameters[0], sizes[0], scores.evaluation), Figures(keep, parameters[1], sizes[1], after)


def pruner_for(weights: BaseWeights) -> Pruner:
    meta_model, config = weights.meta_model, weights.meta_model.config
    keys = type(config).model_fields
    return Pruner(meta_model.source.base, meta_model.base_model, weights.metadata, config.is_carried, keys)


def _check(name: str, meta_model: MetaModel, keep: int) -> None:
    if not (moes := meta_model.model.spec.moes):
        raise UsageError(f"{name} is a dense model, so it has no experts to prune. See moezoo models for MoEs.")
    if meta_model.source.adapter:
        raise UsageError(f"{name} is an adapter. Prune the result of: moezoo export {name} --merge --output DIR")
    router, counts = moes[0].router, possible_counts(moes[0].router)
    if keep not in counts:
        nearest = [n for n in counts if n < keep][-1:] + [n for n in counts if n > keep][:1]
        groups = f" from {router.top_groups} of {router.groups} equal groups" * (router.groups > 1)
        raise UsageError(
            f"{name} cannot keep {counted(keep, 'expert')}: a layer has {router.experts}, and a token takes "
            f"{router.top_k}{groups}. Use the nearest count that it can hold: --keep {' or '.join(map(str, nearest))}."
        )


def _parameters_with(meta_model: MetaModel, keep: int) -> int:
    moes = meta_model.base_model.moes.values()
    routers = (each for moe in moes for each in moe.router.parameters() if each is not moe.router.scale)
    by_expert = [*routers, *(each for moe in moes for each in moe.experts.parameters())]
    return meta_model.parameter_count - sum(each[keep:].numel() for each in by_expert)


def _warn_of_losses(meta_model: MetaModel, pruner: Pruner) -> None:
    """Names what pruning costs this model beyond the experts with the lowest scores."""
    if pruner.has_draft_experts:
        warn(
            "The layers for multi-token prediction have no scores, and keep the same experts as the last layer. "
            "Speculative decoding may accept fewer of their tokens."
        )
    if tables := sum(moe.router.by_token for moe in meta_model.base_model.spec.moes):
        warn(
            f"In {counted(tables, 'layer')} a table gives each token its experts. A token that loses one gets another, "
            "which never trained on it. Heal the result with moezoo train distill."
        )
    if meta_model.source.base.has(PACKED_BASE_FILE):
        warn(
            "This model was widened from a packed one, which the result no longer matches, so packing the result "
            "would undo its tuning. For a packed result, first run moezoo export --quantize stored, and prune that."
        )


def summary(before: Figures, after: Figures) -> list[str]:
    (loss_before, labels), (loss_after, _) = before.evaluation, after.evaluation
    return [
        f"experts     {before.experts} -> {after.experts} in each layer",
        f"parameters  {before.parameters:,} -> {after.parameters:,}",
        f"size        {size(before.nbytes)} -> {size(after.nbytes)}",
        f"loss        {loss_before:.4f} -> {loss_after:.4f}  over {counted(labels, 'label token')}",
    ]
