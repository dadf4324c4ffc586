"""LoRA: low-rank factors train beside the frozen projections, and the result is a PEFT adapter."""

from typing import Any

import torch

from moezoo.checkpoint import TensorReader
from moezoo.console import warn
from moezoo.errors import UsageError, some
from moezoo.hf.hub import ADAPTER_CONFIG, Repository
from moezoo.hf.metadata import ModelMetadata
from moezoo.hf.peft_write import ReadRows, merged, write_adapter
from moezoo.hf.source import ADAPTER_FILES, Source
from moezoo.hf.write import ExportOptions, write_model
from moezoo.methods.method import Method, Trained
from moezoo.nn import linear
from moezoo.nn.decoder import Decoder
from moezoo.nn.lora import adapted, add_lora, lora_scale, sites, train_whole, whole_parts
from moezoo.recipe import LoraSettings, Recipe


class Lora(Method):
    NAME, TITLE, RECIPE_HAS = "LoRA", "A LoRA fine-tune", "has a [lora] table"

    @property
    def _settings(self) -> LoraSettings:
        assert self.recipe.lora is not None
        return self.recipe.lora

    @property
    def has_optional_parts(self) -> bool:
        return bool(self._settings.also_train)

    @property
    def has_dropout(self) -> bool:
        return bool(self._settings.dropout)

    def check(self, source: Source) -> None:
        if self.recipe.train.share_prefixes is True and self.has_dropout:
            raise UsageError(
                "train.share_prefixes is true, but lora.dropout drops other inputs in each example, so no token can be "
                "shared. Use --set lora.dropout=0, or --set train.share_prefixes=auto."
            )
        if self.recipe.output.dtype != "auto":
            warn(
                "output.dtype is for a whole model. An adapter is written in float32; "
                "merge it with moezoo export --dtype."
            )

    def apply(self, model: Decoder) -> Recipe:
        if adapted(model):
            return self.recipe.model_copy(update={"lora": _continue_adapter(model, self._settings)})
        add_lora(model, **dict(self._settings))
        return self.recipe

    def restore(self, model: Decoder, checkpoint: TensorReader) -> None:
        """Takes the targets from the checkpoint, as a run that continued an adapter has that adapter's."""
        train_whole(model, list(filter(checkpoint.has, model.state_dict())))
        for site in (site for site in sites(model) if checkpoint.has(f"{site.path}.b")):
            a = checkpoint.weight(f"{site.path}.a") if checkpoint.has(f"{site.path}.a") else None
            b = checkpoint.weight(f"{site.path}.b")
            scale = lora_scale(self._settings.alpha, b.shape[-1], self._settings.rank_stabilized)
            site.attach(linear.Lora(a, b, scale))

    def comparable(self, key: str, value: Any) -> Any:
        if key == "lora.expert_rank" and value == self._settings.rank:
            return None
        is_set = key in ("lora.targets", "lora.also_train", "lora.layers") and value is not None
        return sorted(set(value)) if is_set else value

    def added_values(self, trained_values: int) -> int:
        return trained_values

    def result_bytes(self, trained_values: int, base_values: int, stored_bytes: int) -> int:
        return 4 * trained_values

    def bytes_to_write(self, result_bytes: int, largest_weight: int) -> int:
        return 2 * result_bytes  # gathered, and then as one file

    def result_dtypes(self, model: Decoder) -> dict[str, torch.dtype]:
        return {}

    def result_files(self, result: Repository) -> list[str]:
        return [ADAPTER_CONFIG, ADAPTER_FILES[0]]

    def is_written_in(self, result: Repository, dtype: str) -> bool:
        return True

    def write(self, trained: Trained, options: ExportOptions) -> None:
        if not options.merge:
            write_adapter(trained.model, trained.metadata, trained.read, options)
            return
        metadata = self.output_metadata(trained, options)
        # The seed is the one with which the adapter is merged apart from its run.
        write_model(trained.model.spec, metadata, self.whole_model(trained, metadata), options, seed=0, by_rows=True)

    def whole_model(self, trained: Trained, metadata: ModelMetadata) -> ReadRows:
        return merged(trained.model, super().whole_model(trained, metadata), metadata)


def _continue_adapter(model: Decoder, settings: LoraSettings) -> LoraSettings:
    """Applies `also_train` and the dropout to a loaded adapter. Returns the settings with its ranks and scale."""
    named = whole_parts(model, settings.also_train)
    if unnamed := set(model.trained_whole) & {name for name, _ in model.named_parameters()} - set(named):
        warn(f"The adapter holds {some(unnamed)} whole, so they go on training too. To freeze them, merge it first.")
    train_whole(model, named)
    loras = [(site.is_routed, site.lora) for site in adapted(model) if site.lora]
    for _, lora in loras:
        lora.dropout = settings.dropout
    ranks, last = {is_routed: lora.rank for is_routed, lora in loras}, loras[-1][1]
    rank = ranks.get(False) or ranks[True]
    kept: dict[str, Any] = {"rank": rank, "alpha": round(last.scale * last.rank, 10)}
    kept |= {"expert_rank": None if ranks.get(True) == rank else ranks.get(True), "rank_stabilized": False}
    if settings.layers is not None:
        own = {site.layer for site in adapted(model) if site.layer is not None}
        kept["layers"] = settings.layers if own == set(settings.layers) else tuple(sorted(own))
    asked = {key: value for key, value in settings if value != getattr(LoraSettings(), key)}
    if unused := [f"lora.{key}" for key in (*kept, "targets") if key in asked and asked[key] != kept.get(key)]:
        keys = " and ".join(unused)
        warn(f"The adapter keeps its own targets, rank ({rank}), scale and layers, so {keys} will not apply.")
    return settings.model_copy(update=kept)
