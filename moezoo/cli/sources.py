"""Opens, plans and loads a stored model for the commands that do not train."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path

import torch

from moezoo.checkpoint import MODEL_FOLDER, Checkpoint, TensorReader
from moezoo.cli.run_settings import as_in_checkpoint, as_in_run, date_of_run
from moezoo.data.cache import Data, load_data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.distributed.sync import leaders_first, on_rank_zero
from moezoo.distributed.world import World
from moezoo.errors import DivergenceError, UsageError
from moezoo.hf.source import Source, is_checkpoint, needs_no_base, source_with_base
from moezoo.inference.evaluate import Evaluation, evaluate
from moezoo.load.api import build, make_encoder
from moezoo.load.from_checkpoint import CheckpointWeights, open_base
from moezoo.load.meta_model import MetaModel, StoredWeights, Vocabulary, fetch_weights
from moezoo.methods import method_for
from moezoo.nn.decoder import Decoder
from moezoo.nn.lora import add_patches
from moezoo.plan import placement
from moezoo.plan.costs import Needs
from moezoo.plan.search import Plan
from moezoo.recipe import Recipe, changed

_META = torch.device("meta")


@dataclass(frozen=True)
class Stored:
    """A model, an adapter, a run or a checkpoint that has been opened, with none of the base's weights yet."""

    name: str
    meta_model: MetaModel
    recipe: Recipe  # the command's, with the settings of the run that made it
    started: datetime  # the date that a template printed in that run
    checkpoint: Checkpoint | None = None
    base: MetaModel | None = None  # that has the tensors which the checkpoint lacks

    @property
    def needs_base(self) -> bool:
        return bool(self.base or self.meta_model.source.adapter)

    def encoder(self) -> Encoder:
        return make_encoder(self.meta_model, self.recipe, self.started)

    def fetch(self) -> StoredWeights:
        if self.checkpoint:
            return leaders_first(partial(CheckpointWeights, self.checkpoint, self.meta_model, self.base))
        return leaders_first(partial(fetch_weights, self.meta_model))


def open_stored(
    name: str,
    adapter: str | None,
    recipe: Recipe,
    world: World,
    files: Sequence[str] = (),
    more: Sequence[str] = (),
    *,
    is_one_of_many: bool = False,
) -> Stored:
    """Opens a source to read `files` with. Among several, `model.name` is only for those that need a base."""
    base, revision = recipe.model.name, recipe.model.revision
    if adapter and (base or _is_checkpoint(name)):
        raise needs_no_base(name) if base else UsageError(f"Export the checkpoint {name} to put an adapter on it.")
    if _is_checkpoint(adapter or name):
        checkpoint = Checkpoint.open(Path(adapter or name).expanduser())
        named = name if adapter else base
        meta_model, of_base = leaders_first(partial(_open_checkpoint, checkpoint, named, revision, world.device))
        if named and not (of_base or is_one_of_many):
            raise UsageError(f"{checkpoint.path} holds a whole model, and needs no base. Give it alone.")
        recipe = as_in_checkpoint(recipe, checkpoint.manifest, files, more)
        return Stored(name, meta_model, recipe, checkpoint.manifest.started, checkpoint, of_base)
    if base and is_one_of_many and not leaders_first(lambda: Source(name).named_is_adapter):
        base, revision = None, revision if name == base else None
    meta_model = open_frozen(partial(source_with_base, name, adapter, base, revision), world)
    recipe = as_in_run(recipe, adapter or name, files, more)
    return Stored(name, meta_model, recipe, on_rank_zero(partial(date_of_run, meta_model.source)))


def _is_checkpoint(name: str) -> bool:
    return is_checkpoint(Path(name).expanduser())


def _open_checkpoint(
    checkpoint: Checkpoint, base: str | None, revision: str | None, device: torch.device
) -> tuple[MetaModel, MetaModel | None]:
    """Returns a checkpoint's model as its run had it, and the model whose files have the tensors that did not train."""
    method, own = method_for(checkpoint.manifest.recipe), Source(checkpoint.path / MODEL_FOLDER)
    if not method.FREEZES_BASE:
        whole = MetaModel(own, device, frozen=True, dtype=torch.float32)
        return whole, MetaModel(open_base(checkpoint, base, revision), _META) if whole.model.fixed else None
    source = open_base(checkpoint, base, revision).without_adapter().with_files_of(own)
    meta_model = MetaModel(source, device, Vocabulary(size=MetaModel(own, _META).model.spec.vocab_size))
    method.restore(meta_model.model, TensorReader(checkpoint.path))
    add_patches(meta_model.model, checkpoint.manifest.patches)
    meta_model.model.requires_grad_(False)
    return meta_model, meta_model


def open_model(name: str, adapter: str | None, recipe: Recipe, world: World) -> MetaModel:
    """Opens a source that has files in the format of Hugging Face, which a checkpoint does not."""
    return open_frozen(partial(source_with_base, name, adapter, recipe.model.name, recipe.model.revision), world)


def open_frozen(open_source: Callable[[], Source], world: World) -> MetaModel:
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


def read_examples(
    meta_model: MetaModel, files: Sequence[str], recipe: Recipe, started: datetime | None = None
) -> Examples:
    encoder = make_encoder(meta_model, recipe, started or on_rank_zero(partial(date_of_run, meta_model.source)))
    return leaders_first(partial(read_on_this_rank, meta_model, encoder, files, recipe)).examples


def read_on_this_rank(meta_model: MetaModel, encoder: Encoder, files: Sequence[str], recipe: Recipe) -> Data:
    data = load_data(files, encoder)
    examples = data.examples.for_model(meta_model.model.spec, meta_model.device.type != "cpu")
    encoder.warn_past_context(examples)
    examples.documents.check_fit("train.micro_batch_tokens", recipe.train.micro_batch_tokens)
    return replace(data, examples=examples)


def load(
    meta_model: MetaModel, recipe: Recipe, world: World, plan: Plan, weights: StoredWeights | None = None
) -> Decoder:
    weights = weights or leaders_first(partial(fetch_weights, meta_model))
    recipe = changed(recipe, {"model.quantize": plan.settings.quantize})
    settings, may_compile = plan.settings, recipe.train.compile is not False
    return build(weights, recipe, world, settings.sharding, settings.streaming, may_compile=may_compile)


def loss_of(name: str, model: Decoder, examples: Examples, recipe: Recipe, world: World, plan: Plan) -> Evaluation:
    result = evaluate(model, examples, world, plan.settings.pass_limit, share=recipe.train.share_prefixes)
    check_finite(name, result.loss)
    return result


def check_finite(name: str, loss: float) -> None:
    if not math.isfinite(loss):
        raise DivergenceError(f"The loss of {name} is not finite ({loss}). Its weights may be damaged.")
