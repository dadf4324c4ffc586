"""The interface of a fine-tuning method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from moezoo.checkpoint import TensorReader
from moezoo.data.examples import Examples
from moezoo.distributed.world import World
from moezoo.hf.metadata import ModelMetadata
from moezoo.hf.peft_write import Read, as_trained
from moezoo.hf.tensors import DTYPES
from moezoo.hf.write import ExportOptions, write_model
from moezoo.nn.decoder import Decoder
from moezoo.recipe import Recipe


class Probe(NamedTuple):
    """Holds what a method needs to run the frozen base model on the training data."""

    load_base: Callable[[], Decoder]
    examples: Examples
    world: World
    micro_batch_tokens: int


class Trained(NamedTuple):
    """Gives a trained model's tensors one at a time, from memory or from a checkpoint."""

    model: Decoder
    metadata: ModelMetadata
    read: Read  # only the tensors that were trained
    open_base: Callable[[], Read]  # which may download the frozen ones


@dataclass(frozen=True)
class Method(ABC):
    """A method decides what trains. Checkpoints hold those parameters, their optimizer state and the patches' ids."""

    recipe: Recipe

    NAME: ClassVar[str]
    TITLE: ClassVar[str]  # of a model card
    RECIPE_HAS: ClassVar[str]  # completes "the run's recipe ..."
    UNORDERED_KEYS: ClassVar[tuple[str, ...]] = ()  # lists in its table whose order does not change the result
    FREEZES_BASE: ClassVar = True  # so a whole model can be written only with the base's files at hand
    WRITES_ADAPTER: ClassVar = False
    TAKES_QUANTIZED_BASE: ClassVar = False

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

    def write(self, trained: Trained, options: ExportOptions) -> None:
        """Writes the result, which by default is a whole model."""
        metadata = self._output_metadata(trained, options)
        # A run that computed in the output's dtype has trained and evaluated the nearest values, so it keeps those.
        seed = None if DTYPES[self.recipe.model.dtype] == metadata.dtype else self.recipe.train.seed
        write_model(trained.model.spec, metadata, self._whole_model(trained), options, seed=seed)

    def _output_metadata(self, trained: Trained, options: ExportOptions) -> ModelMetadata:
        return trained.metadata.in_dtype(DTYPES.get(options.dtype or self.recipe.output.dtype))

    def _whole_model(self, trained: Trained) -> Read:
        return as_trained(trained.model, trained.open_base(), trained.read) if self.FREEZES_BASE else trained.read


class Full(Method):
    NAME, TITLE, RECIPE_HAS = "full", "A full fine-tune", "is a full fine-tune, with no [lora] or [esft]"
    FREEZES_BASE = False

    def apply(self, model: Decoder) -> Recipe:
        model.requires_grad_(True)
        return self.recipe
