"""From a name to a model. It is built on the meta device, and gets memory only when everything has been checked."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import get_args

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from moezoo.errors import ResourceError, UsageError, suggest
from moezoo.families import read_config
from moezoo.nn.decoder import Decoder
from moezoo.nn.linear import Lora, RMSNorm
from moezoo.parallel.fsdp import shard_for_user
from moezoo.ranks import leaders_first, together
from moezoo.spec import Recompute
from moezoo.weights.adapter import attach_adapter
from moezoo.weights.capacity import check_memory
from moezoo.weights.origin import Origin
from moezoo.weights.pretrained import Pretrained
from moezoo.weights.repository import CONFIG
from moezoo.weights.shards import local_rows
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
    mesh: DeviceMesh | None = None,
) -> Decoder:
    """Loads a model from a hub id or a folder, and returns it in eval mode.

    `dtype` is the checkpoint's by default. On the "meta" device only the config is needed. `adapter` is a PEFT folder
    or hub id; `source` may also be an adapter or a run's folder, which names its own base. With a `mesh` of one
    dimension, or of replicas by shards, every rank calls this and gets the model sharded by FSDP2.
    """
    opened = partial(Source, source, adapter=adapter, revision=revision, token=token)
    return _load(opened, _dtype(dtype), _device(device, mesh), recompute, mesh, seed=None)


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
    mesh: DeviceMesh | None = None,
) -> Decoder:
    """As `from_pretrained`, with random weights. A seed gives the same ones on any device and any mesh."""
    opened = partial(Source, source, adapter=adapter, revision=revision, token=token)
    return _load(opened, _dtype(dtype), _device(device, mesh), recompute, mesh, seed=seed)


def _load(
    open_source: Callable[[], Source],
    dtype: torch.dtype | None,
    device: torch.device,
    recompute: str,
    mesh: DeviceMesh | None,
    seed: int | None,
) -> Decoder:
    """With the source's weights if there is no `seed`."""

    def download() -> Blueprint:
        blueprint = Blueprint(open_source(), device, recompute)
        if seed is not None:
            blueprint.stored_dtype = dtype or blueprint.stored_dtype
        if device.type != "meta":
            blueprint.check_weights_fit(dtype, 1 if mesh is None else mesh.size(mesh.ndim - 1))
            if seed is None:
                blueprint.fetch()
        return blueprint

    with nullcontext() if mesh is None else together():
        blueprint = download() if mesh is None else leaders_first(download)
        model = blueprint.build(dtype, None if mesh is None else partial(shard_for_user, mesh=mesh))
    if seed is not None and device.type != "meta":
        _randomize(model, seed)
    return model


class Blueprint:
    """A model without its weights. The caller may adapt `model` between the steps: `fetch`, then `build`."""

    def __init__(self, source: Source, device: torch.device, recompute: str = "none") -> None:
        self.source, self.device = source, device
        self._raw = source.base.json(CONFIG)
        config = self._config = read_config(self._raw, source.base.name)
        self._layouts = config.LAYOUTS
        self._files = {} if device.type == "meta" else source.files
        self._weights: Pretrained | None = None
        self.stored_dtype = DTYPES[config.torch_dtype or "float32"]  # by the config's word
        with torch.device("meta"):
            self.model = Decoder(config.spec())
            self._bare = Decoder(config.spec())
        self.parameter_count = sum(parameter.numel() for parameter in self._bare.parameters())
        set_recompute(self.model, recompute)
        if source.adapter:
            attach_adapter(self.model, self._layouts, source.adapter)

    def check_weights_fit(self, dtype: torch.dtype | None, shards: int) -> None:
        dtype = dtype or self.stored_dtype
        narrower = "load it in bfloat16, " if dtype.itemsize > 2 else ""
        check_memory(
            self.parameter_count * dtype.itemsize // shards,
            self.device,
            f"{self.source.base.name} in {dtype_name(dtype)}",
            f'Use a larger machine, {narrower}shard it over more ranks with mesh=, or inspect it with device="meta".',
        )

    def fetch(self) -> Pretrained:
        """Downloads the weights, and checks their names and shapes."""
        size = self.parameter_count * self.stored_dtype.itemsize
        drafts = range(len(self._bare.layers), len(self._bare.layers) + self._config.draft_layers)
        self._weights = Pretrained(self.source.base, self._bare, self._layouts, size, drafts)
        return self._weights

    def build(
        self,
        dtype: torch.dtype | None,
        arrange: Callable[[Decoder], None] | None = None,
        *,
        on_host: bool = False,
        read: bool = True,
    ) -> Decoder:
        """Gives the model its memory, and reads its weights if they were fetched. Without `dtype`, each keeps its own.

        `arrange` sees the model just before that, when sharding it or changing a dtype costs nothing.
        """
        model, weights = self.model, self._weights
        stored = weights.dtypes if weights else dict.fromkeys(self._bare.state_dict(), self.stored_dtype)
        for name, _ in self._bare.named_parameters():  # a buffer stays in float32
            stored_dtype = stored[name]
            # The router computes in float32, so one that is stored so loses nothing to a narrower model.
            keeps = dtype is None or (name.endswith("router.weight") and stored_dtype == torch.float32)
            parameter = model.get_parameter(name)
            parameter.data = parameter.data.to(stored_dtype if keeps else dtype)
        model.origin = self.origin(stored)
        if self.device.type == "meta":
            model.to("meta")
            if arrange:
                arrange(model)
            return model.eval()
        for lora in (module for module in model.modules() if isinstance(module, Lora)):
            if lora.b.is_meta:  # added to the blueprint, and not read from an adapter
                lora.to_empty(device=self.device).reset_parameters()
            lora.to(self.device)
        if arrange:
            arrange(model)
        for module in reversed(list(model.modules())):  # FSDP takes note of new storage when it reaches a parent
            if not isinstance(module, Lora):
                module.to_empty(device="cpu" if on_host else self.device, recurse=False)
        for module in model.modules():  # FSDP neither shards nor offloads a buffer
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device=self.device))
        if weights and read:
            weights.load(model)
        return model.eval()

    def origin(self, stored: dict[str, torch.dtype]) -> Origin:
        config = self._config.portable(self._raw) | {"torch_dtype": dtype_name(stored["embed_tokens.weight"])}
        config |= {"num_nextn_predict_layers": 0} if self._config.draft_layers else {}
        name, commit = (self.source.base.name, self.source.base.commit) if self._weights else (None, None)
        return Origin(name, commit, config, self._layouts[0], stored, self._files)


def set_recompute(model: Decoder, recompute: str) -> None:
    if recompute not in (choices := ("auto", *get_args(Recompute))):
        raise UsageError(f"recompute cannot be {recompute!r}. {suggest(str(recompute), choices)}")
    for block in model.blocks:
        block.recompute = "none" if recompute == "auto" else recompute  # only the trainer knows the batch


@torch.no_grad()
def _randomize(model: Decoder, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)

    def draw(shape: torch.Size) -> torch.Tensor:
        return torch.empty(shape).normal_(std=model.spec.init_std, generator=generator)

    for module in model.modules():
        for name, parameter in () if isinstance(module, Lora) else module.named_parameters(recurse=False):
            local, rows = local_rows(parameter)
            if isinstance(module, RMSNorm) or name == "bias":
                local.fill_(name != "bias")
            elif parameter.ndim == 2:
                local.copy_(draw(parameter.shape)[rows])
            else:
                for expert in range(len(parameter)):
                    matrix = draw(parameter.shape[1:])  # every rank draws them all, to stay at one place in the stream
                    if rows.start <= expert < rows.stop:
                        local[expert - rows.start] = matrix


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise UsageError(f"dtype cannot be {dtype!r}. {suggest(name, DTYPES)}")
    return DTYPES[name]


def _device(device: torch.device | str | int, mesh: DeviceMesh | None) -> torch.device:
    if mesh is not None:
        if not (isinstance(mesh, DeviceMesh) and mesh.ndim <= 2 and mesh.size() == dist.get_world_size()):
            raise UsageError("mesh must be a DeviceMesh of all the ranks: one dimension, or replicas by shards.")
        device = device if str(device) == "meta" else mesh.device_type
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ResourceError(f'Cannot use device {device!r}: {reason}. Give "cpu", "cuda" or "meta".') from error
