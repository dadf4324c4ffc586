"""From a name to a model. It is built on the meta device, and gets memory only when everything has been checked."""

from collections.abc import Callable
from typing import get_args

import torch
from torch import nn

from moezoo.errors import ResourceError, UsageError, suggest
from moezoo.families import read_config
from moezoo.families.config import with_version_4_keys
from moezoo.nn.decoder import Decoder
from moezoo.nn.linear import Lora, RMSNorm
from moezoo.spec import Recompute
from moezoo.weights.adapter import attach_adapter
from moezoo.weights.capacity import check_memory
from moezoo.weights.checkpoint import Checkpoint
from moezoo.weights.origin import Origin
from moezoo.weights.repository import CONFIG
from moezoo.weights.source import Name, Source

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def from_pretrained(
    source: Name,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    revision: str | None = None,
    token: str | bool | None = None,
    adapter: Name | None = None,
    recompute: Recompute | str = "none",
) -> Decoder:
    """Loads a model from a hub id or a folder, and returns it in eval mode.

    `dtype` is the checkpoint's by default. On the "meta" device only the config is needed. `adapter` is a PEFT folder
    or hub id; `source` may also be an adapter or a run's folder, which names its own base.
    """
    wanted, place = _dtype(dtype), _device(device)
    blueprint = Blueprint(Source(source, adapter=adapter, revision=revision, token=token), place, recompute)
    if place.type != "meta":
        blueprint.check_weights_fit(wanted)
        blueprint.fetch()
    return blueprint.build(wanted)


def from_config(
    source: Name,
    *,
    seed: int = 0,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    revision: str | None = None,
    token: str | bool | None = None,
    adapter: Name | None = None,
    recompute: Recompute | str = "none",
) -> Decoder:
    """As `from_pretrained`, with random weights. A seed gives the same ones on any device."""
    wanted, place = _dtype(dtype), _device(device)
    blueprint = Blueprint(Source(source, adapter=adapter, revision=revision, token=token), place, recompute)
    blueprint.stored_dtype = wanted or blueprint.stored_dtype
    if place.type == "meta":
        return blueprint.build(wanted)
    blueprint.check_weights_fit(wanted)
    model = blueprint.build(wanted)
    _randomize(model, seed)
    return model


class Blueprint:
    """A model without its weights. The caller may adapt `model` between the steps: `fetch`, then `build`."""

    def __init__(self, source: Source, device: torch.device, recompute: str = "none") -> None:
        self.source, self.device = source, device
        self._raw = source.base.json(CONFIG)
        config = read_config(self._raw, source.base.name)
        self._layouts = config.LAYOUTS
        self._checkpoint: Checkpoint | None = None
        self.stored_dtype = DTYPES[config.torch_dtype or "float32"]  # by the config's word
        with torch.device("meta"):
            self.model = Decoder(config.spec())
            self._bare = Decoder(config.spec())
        self.parameter_count = sum(parameter.numel() for parameter in self._bare.parameters())
        set_recompute(self.model, recompute)
        if source.adapter:
            attach_adapter(self.model, self._layouts[0], source.adapter)

    def check_weights_fit(self, dtype: torch.dtype | None) -> None:
        dtype = dtype or self.stored_dtype
        narrower = "load it in bfloat16, " if dtype.itemsize > 2 else ""
        check_memory(
            self.parameter_count * dtype.itemsize,
            self.device,
            f"{self.source.base.name} in {_name(dtype)}",
            f'Use a larger machine, {narrower}shard it with torchrun, or inspect it with device="meta".',
        )

    def fetch(self) -> None:
        """Downloads the weights, and checks their names and shapes."""
        size = self.parameter_count * self.stored_dtype.itemsize
        self._checkpoint = Checkpoint(self.source.base, self._bare, self._layouts, size)

    def build(self, dtype: torch.dtype | None, arrange: Callable[[Decoder], None] | None = None) -> Decoder:
        """Gives the model its memory, and its weights if they were fetched. Without `dtype`, each keeps its own.

        `arrange` sees the model just before that, when sharding it or changing a dtype costs nothing.
        """
        model, checkpoint = self.model, self._checkpoint
        stored = checkpoint.dtypes if checkpoint else dict.fromkeys(self._bare.state_dict(), self.stored_dtype)
        for name, stored_dtype in stored.items():
            # The router computes in float32, so one that is stored so loses nothing to a narrower model.
            keeps = dtype is None or (name.endswith("router.weight") and stored_dtype == torch.float32)
            parameter = model.get_parameter(name)
            parameter.data = parameter.data.to(stored_dtype if keeps else dtype)
        model.origin = self._origin(stored)
        if self.device.type == "meta":
            return model.to("meta").eval()
        for lora in (module for module in model.modules() if isinstance(module, Lora)):
            if lora.b.is_meta:  # added to the blueprint, and not read from an adapter
                lora.to_empty(device=self.device).reset_parameters()
            lora.to(self.device)
        if arrange:
            arrange(model)
        for module in reversed(list(model.modules())):  # FSDP takes note of new storage when it reaches a parent
            if not isinstance(module, Lora):
                module.to_empty(device=self.device, recurse=False)
        if checkpoint:
            checkpoint.load(model)
        return model.eval()

    def _origin(self, stored: dict[str, torch.dtype]) -> Origin:
        config = with_version_4_keys(self._raw) | {"torch_dtype": _name(stored["embed_tokens.weight"])}
        files = {} if self.device.type == "meta" else self.source.files
        name, commit = (self.source.base.name, self.source.base.commit) if self._checkpoint else (None, None)
        return Origin(name, commit, config, self._layouts[0], stored, files)


def set_recompute(model: Decoder, recompute: str) -> None:
    if recompute not in (choices := ("auto", *get_args(Recompute))):
        raise UsageError(f"recompute cannot be {recompute!r}. {suggest(str(recompute), choices)}")
    for block in model.blocks:
        block.recompute = "none" if recompute == "auto" else recompute  # only the trainer knows the batch


@torch.no_grad()
def _randomize(model: Decoder, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        for name, parameter in () if isinstance(module, Lora) else module.named_parameters(recurse=False):
            if isinstance(module, RMSNorm) or name == "bias":
                nn.init.constant_(parameter, name != "bias")
                continue
            for matrix in parameter if parameter.ndim == 3 else [parameter]:
                matrix.copy_(torch.empty(matrix.shape).normal_(std=model.spec.init_std, generator=generator))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise UsageError(f"dtype cannot be {dtype!r}. {suggest(name, DTYPES)}")
    return DTYPES[name]


def _device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ResourceError(f'Cannot use device {device!r}: {reason}. Give "cpu", "cuda" or "meta".') from error
