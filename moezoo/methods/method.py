"""The interface of a fine-tuning method, whose defaults write a whole model, and the full fine-tune."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from moezoo.checkpoint import TensorReader
from moezoo.data.examples import Examples
from moezoo.distributed.world import World
from moezoo.errors import UsageError
from moezoo.hf.hub import CONFIG, INDEX_FILE, SINGLE_FILE, Repository
from moezoo.hf.layout import ALL_ROWS
from moezoo.hf.metadata import ModelMetadata
from moezoo.hf.peft_write import Read, ReadRows, as_trained
from moezoo.hf.source import Source
from moezoo.hf.tensors import DTYPES
from moezoo.hf.write import SHARD_BYTES, ExportOptions, write_model
from moezoo.nn.decoder import Decoder
from moezoo.nn.lora import patch_names
from moezoo.quant import DENSE
from moezoo.recipe import Recipe


class Probe(NamedTuple):
    """The frozen base model and the training data, for a method that measures one on the other."""

    load_base: Callable[[], Decoder]
    examples: Examples
    world: World
    micro_batch_tokens: int


class Trained(NamedTuple):
    """Gives a trained model's tensors one at a time, from memory or from a checkpoint."""

    model: Decoder
    metadata: ModelMetadata
    read: Read  # only the tensors that were trained
    open_base: Callable[[], ReadRows]  # which may download the frozen ones


@dataclass(frozen=True)
class Method(ABC):
    """A method decides what trains. Checkpoints hold those parameters, their optimizer state and the patches' ids."""

    recipe: Recipe

    NAME: ClassVar[str]
    TITLE: ClassVar[str]  # of a model card
    RECIPE_HAS: ClassVar[str]  # completes "the run's recipe ..."
    FREEZES_BASE: ClassVar = True  # so a whole model can be written only with the base's files at hand

    def check(self, source: Source) -> None:
        """Refuses a source or a setting that the method cannot train with."""
        if source.adapter:
            name = self.recipe.model.name or ""
            raise UsageError(
                f"{name} is an adapter. Go on training it with the recipe lora, or make a whole model of it with: "
                f"moezoo export {shlex.quote(name)} --merge --output DIR"
            )

    @abstractmethod
    def apply(self, model: Decoder) -> Recipe:
        """Freezes and adds parameters in a model that has no weights yet. Returns the recipe as it applies."""

    def before_loading(self, model: Decoder, probe: Probe) -> None:  # noqa: B027
        """Lets the data decide what trains. A resumed run skips this, and takes its checkpoint's patches."""

    def restore(self, model: Decoder, checkpoint: TensorReader) -> None:  # noqa: B027
        """Gives a base model without weights what `write` needs from a checkpoint, apart from the patches."""

    @property
    def has_optional_parts(self) -> bool:
        """Whether the recipe asks to train routers or embeddings that the method would leave frozen."""
        return False

    @property
    def has_dropout(self) -> bool:
        """Whether each example draws its own dropout, so that examples cannot share their prefixes."""
        return False

    def comparable(self, key: str, value: Any) -> Any:
        """Returns a setting in a form that is equal for all the values that give the same result."""
        return value

    def added_values(self, trained_values: int) -> int:
        """Counts the trained values that are not the base's."""
        return 0

    def result_bytes(self, trained_values: int, base_values: int, stored_bytes: int) -> int:
        return base_values * {"bfloat16": 2, "float32": 4}.get(self.recipe.output.dtype, stored_bytes)

    def bytes_to_write(self, result_bytes: int, largest_weight: int) -> int:
        """Estimates the host memory that `write` takes: one file, and one parameter in float32."""
        return min(SHARD_BYTES, result_bytes) + 4 * largest_weight

    def result_dtypes(self, model: Decoder) -> dict[str, torch.dtype]:
        """Returns the dtype in which each parameter is written. Any that is left out is written in float32."""
        dtypes = dict(model.metadata.in_dtype(DTYPES.get(self.recipe.output.dtype)).dtypes)
        return dtypes | {values: dtypes[name] for name, values in patch_names(model).items() if name in dtypes}

    def result_files(self, result: Repository) -> list[str]:
        """Lists the files, apart from the tokenizer's, without which a written result is damaged."""
        shards = result.json(INDEX_FILE).get("weight_map", {}).values() if result.has(INDEX_FILE) else [SINGLE_FILE]
        return [CONFIG, *shards]

    def is_written_in(self, result: Repository, dtype: str) -> bool:
        """Returns whether a written result already is what this value of `output.dtype` would give."""
        return bool(result.json(CONFIG).get("torch_dtype", dtype) == dtype)

    def write(self, trained: Trained, options: ExportOptions) -> None:
        """Writes the result, which by default is a whole model."""
        metadata = self.output_metadata(trained, options)
        # A run that computed in the output's dtype has trained and evaluated the nearest values, so it keeps those.
        seed = None if DTYPES[self.recipe.model.dtype] == metadata.dtype else self.recipe.train.seed
        write_model(trained.model.spec, metadata, self.whole_model(trained, metadata), options, seed=seed)

    def output_metadata(self, trained: Trained, options: ExportOptions) -> ModelMetadata:
        return trained.metadata.in_dtype(DTYPES.get(options.dtype or self.recipe.output.dtype))

    def whole_model(self, trained: Trained, metadata: ModelMetadata) -> ReadRows:
        """Returns a reader of the tuned model, which rounds to no narrower dtypes than those of `metadata`."""
        if self.FREEZES_BASE:
            return as_trained(trained.model, trained.open_base(), trained.read)
        fixed = trained.model.fixed
        base = trained.open_base() if fixed else None
        return lambda name, rows=ALL_ROWS: base(name, rows) if base and name in fixed else trained.read(name)[rows]


class Full(Method):
    NAME, TITLE, RECIPE_HAS = "full", "A full fine-tune", "is a full fine-tune, with no [lora] or [esft]"
    FREEZES_BASE = False

    def check(self, source: Source) -> None:
        super().check(source)
        if self.recipe.model.quantize != DENSE:
            raise UsageError("model.quantize is for the frozen weights under LoRA or ESFT, and this run is full.")

    def apply(self, model: Decoder) -> Recipe:
        model.train_all()
        return self.recipe
