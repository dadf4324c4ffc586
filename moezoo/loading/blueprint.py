"""A model without its weights. It is shaped on the meta device, and gets memory only when all has been checked."""

from collections.abc import Callable, Mapping
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.console import warn
from moezoo.errors import ModelError, UsageError, suggest
from moezoo.families import read_config
from moezoo.nn.decoder import Decoder
from moezoo.nn.linear import Lora
from moezoo.nn.parts import patches, tables
from moezoo.nn.patch import Patch
from moezoo.nn.roles import Role
from moezoo.spec import Recompute
from moezoo.storage import DENSE
from moezoo.weights.adapter import attach_adapter, fits_base
from moezoo.weights.dtypes import DTYPES, dtype_name, keeps_float32
from moezoo.weights.origin import Origin
from moezoo.weights.pretrained import Pretrained
from moezoo.weights.repository import CONFIG
from moezoo.weights.shards import gather, local_rows
from moezoo.weights.source import Source


class Blueprint:
    """The caller may adapt `model` before the steps: `fetch`, then `build`."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self.source, self.device = source, device
        self._raw = source.base.json(CONFIG)
        config = self._config = read_config(self._raw, source.base.name)
        self.files: Mapping[str, bytes] = {} if device.type == "meta" else source.files
        self._licence = {} if device.type == "meta" else source.licence
        self.new_tokens: list[int] = []  # whose rows start at the mean of those before them
        self.weights: Pretrained | None = None
        self.stored_dtype = DTYPES[config.torch_dtype or "float32"]  # by the config's word
        with torch.device("meta"):
            self.model = Decoder(config.spec())
            self._bare = Decoder(config.spec())
        self.parameter_count = sum(parameter.numel() for parameter in self._bare.parameters())
        self._edits = attach_adapter(self.model, config.LAYOUTS, source.adapter) if source.adapter else {}

    def fetch(self, *, strict: bool = False) -> Pretrained:
        """Downloads the weights, and checks their names and shapes.

        If they are not those that an adapter was trained on, it warns, or with `strict` refuses.
        """
        size = self.parameter_count * self.stored_dtype.itemsize
        drafts = range(len(self._bare.layers), len(self._bare.layers) + self._config.draft_layers)
        self.weights = Pretrained(self.source.base, self._bare, self._config.LAYOUTS, size, drafts)
        if (adapter := self.source.adapter) and not fits_base(adapter, self.weights.weights_digest()):
            message = (
                f"The weights of {self.source.base.name} are not those that the adapter {adapter.name} was trained on: "
                "its base has changed. If the adapter has been merged into them, it would be applied twice."
            )
            if strict:
                raise ModelError(f"{message} Name the original, or this one to go on, with --set model.name=BASE.")
            warn(message)
        return self.weights

    def read(self, name: str) -> Tensor:
        """One of the base's tensors, as the adapter and the new tokens leave it. LoRA is not in it."""
        tensor = self.weights.read(name) if self.weights else gather(self.model, name).cpu()
        if name not in self._changed():
            return tensor
        tensor = tensor.float()
        if is_table := name in tables(self.model):
            tensor = F.pad(tensor, (0, 0, 0, self.model.spec.vocab_size - len(tensor)))
        for rows, values in self._edits.get(name, ()):
            tensor[slice(len(values)) if rows is None else rows] = values
        if is_table and self.new_tokens:
            tensor[self.new_tokens] = tensor[: min(self.new_tokens)].mean(dim=0)
        return tensor

    def build(
        self,
        dtype: torch.dtype | None,
        arrange: Callable[[Decoder], None] = lambda model: None,
        *,
        quantize: str = "none",
        on_host: bool = False,
        seed: int | None = None,
        read: bool = True,
    ) -> Decoder:
        """Gives the model its memory, and the fetched weights or a seed's. Without `dtype`, each keeps its own.

        `arrange` sees the model just before that, when sharding it or changing a dtype costs nothing.
        """
        model = self.model
        stored = self.weights.dtypes if self.weights else dict.fromkeys(self._bare.state_dict(), self.stored_dtype)
        self._set_dtypes(stored, dtype, quantize)
        model.origin = self.origin(stored)
        if self.device.type == "meta":
            arrange(model.to("meta"))
            return model.eval()
        for lora in (module for module in model.modules() if isinstance(module, Lora)):
            if lora.b.is_meta:  # added to the blueprint, and not read from an adapter
                lora.to_empty(device=self.device).reset_parameters()
            lora.to(self.device)
        arrange(model)
        for module in reversed(list(model.modules())):  # FSDP takes note of new storage when it reaches a parent
            if not isinstance(module, Lora):
                module.to_empty(device="cpu" if on_host else self.device, recurse=False)
        for module in model.modules():  # FSDP neither shards nor offloads a buffer
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device=self.device))
        if seed is not None:
            _randomize(model, seed)
        if read:
            self._load()
        return model.eval()

    def origin(self, stored: dict[str, torch.dtype]) -> Origin:
        config = self._config.portable(self._raw) | {"torch_dtype": dtype_name(stored["embed_tokens.weight"])}
        config |= {"num_nextn_predict_layers": 0} if self._config.draft_layers else {}
        config |= {"vocab_size": self.model.spec.vocab_size} if self._is_resized else {}
        name, commit = (self.source.base.name, self.source.base.commit) if self.weights else (None, None)
        digest = self.weights.weights_digest() if self.weights else None
        return Origin(name, commit, config, self._config.LAYOUTS, stored, {**self.files, **self._licence}, digest)

    @property
    def _is_resized(self) -> bool:
        return self.model.spec.vocab_size != self._bare.spec.vocab_size

    def _changed(self) -> list[str]:
        return sorted({*self._edits, *(tables(self.model) if self.new_tokens or self._is_resized else ())})

    def _set_dtypes(self, stored: dict[str, torch.dtype], dtype: torch.dtype | None, quantize: str) -> None:
        model = self.model
        for name, _ in self._bare.named_parameters():  # a buffer stays in float32
            keeps = dtype is None or keeps_float32(name, stored[name])
            if name not in model.replaced:
                parameter = model.get_parameter(name)
                parameter.data = parameter.data.to(stored[name] if keeps else dtype)
        for slot in model.quantizable() if quantize != DENSE else ():
            slot.hold_as(quantize)

    def _load(self) -> None:
        """Most tensors go from the files to their place in slices. One that `read` changes is made whole first."""
        if self.weights:
            self.weights.load(self.model, skip=self._changed())
        tensors, patched = self.model.state_dict(keep_vars=True), patches(self.model)
        for name in self._changed():
            tensor = self.read(name)
            local, rows = local_rows(tensors[name])
            local.copy_(tensor[rows])
            if patch := patched.get(name):
                local, rows = local_rows(patch.values)
                local.copy_(tensor[patch.ids[rows]])
        for name in patched.keys() - self._changed():
            self._load_patch(name, patched[name])

    def _load_patch(self, name: str, patch: Patch) -> None:
        """Reads only those of its tokens or experts of which this rank holds a part."""
        assert self.weights is not None
        local, rows = local_rows(patch.values)
        height = len(patch.values) // len(patch.ids)
        for slot in range(rows.start // height, -(-rows.stop // height)):
            stored = self.weights.read(name, slice(patch.ids[slot], patch.ids[slot] + 1)).flatten(0, -2)
            start, stop = max(rows.start, slot * height), min(rows.stop, (slot + 1) * height)
            local[start - rows.start : stop - rows.start].copy_(stored[start - slot * height : stop - slot * height])


def set_recompute(model: Decoder, recompute: str) -> None:
    if recompute not in (choices := ("auto", *get_args(Recompute))):
        raise UsageError(f"recompute cannot be {recompute!r}. {suggest(str(recompute), choices)}")
    for block in model.blocks:
        block.recompute = "none" if recompute == "auto" else recompute  # only the trainer knows the batch


@torch.no_grad()
def _randomize(model: Decoder, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)

    def draw(shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape).normal_(std=model.spec.init_std, generator=generator)

    for slot in (slot for slot in model.slots().values() if not slot.role.is_added):
        local, rows = local_rows(slot.tensor)
        if slot.role in (Role.NORM, Role.BIAS, Role.STATE):
            local.fill_(slot.role is Role.NORM)
        elif slot.role is Role.EXPERT:
            for expert in range(slot.shape[0]):
                matrix = draw(slot.shape[1:])  # every rank draws them all, to stay at one place in the stream
                if rows.start <= expert < rows.stop:
                    slot.storage.store(local[expert - rows.start], matrix)
        else:
            slot.storage.store(local, draw(slot.shape)[rows])
