"""A model on the meta device, which gets memory only when all has been checked, and the weights that fill it.

Those are read from its files or drawn from a seed. Each rank fills only its own rows.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Final, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.console import warn
from moezoo.distributed.sync import gather, local_rows
from moezoo.errors import ModelError, UsageError
from moezoo.families import read_config
from moezoo.hf.hub import CONFIG, json_bytes
from moezoo.hf.layout import ALL_ROWS
from moezoo.hf.metadata import ModelMetadata
from moezoo.hf.peft_read import attach_adapter, fits_base
from moezoo.hf.quantization import read_quantization, unquantized
from moezoo.hf.read import WeightFiles
from moezoo.hf.source import BASE_DIGEST_FILE, PACKED_BASE_FILE, Source, edited_config
from moezoo.hf.tensors import DTYPES, STORED, dtype_name
from moezoo.load.spare import SpareWeights
from moezoo.nn.decoder import Decoder
from moezoo.nn.experts import TrainableRows
from moezoo.nn.linear import Lora
from moezoo.nn.lora import embedding_names, patches
from moezoo.nn.roles import Role
from moezoo.quant import DENSE, FORMATS, QuantFormat, packs_mixers, storage_for


@dataclass(frozen=True)
class Vocabulary:
    """Says how a model's vocabulary differs from its source's. By default it does not."""

    files: Mapping[str, bytes] = field(default_factory=dict)  # in place of the source's tokenizer files
    named: Mapping[str, int] = field(default_factory=dict)  # the ids of the tokens that a recipe names
    new: Sequence[int] = ()  # ids whose rows start at the mean of those before them
    size: int = 0  # at the least


class MetaModel:
    """A source's model and adapter on the meta device, with all that its config says of the base's weights."""

    def __init__(
        self,
        source: Source,
        device: torch.device,
        vocabulary: Vocabulary | None = None,
        *,
        frozen: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`dtype` is that of the stored weights, where the config has another."""
        self.source: Final = source
        self.device: Final = device
        self.vocabulary: Final = vocabulary or Vocabulary()
        self._raw_config = source.base.json(CONFIG)
        self.config: Final = read_config(self._raw_config, source.base.name)
        self._quantization = read_quantization(source.base)
        usual = "bfloat16" if self._quantization else "float32"
        self.stored_dtype: Final = dtype or DTYPES[self.config.torch_dtype or usual]
        self.files: Final = {} if device.type == "meta" else {**source.files, **self.vocabulary.files}
        self._passed_on = {} if device.type == "meta" else source.licence | source.processor
        if device.type != "meta" and source.base.has(PACKED_BASE_FILE):
            self._passed_on[PACKED_BASE_FILE] = source.base.read(PACKED_BASE_FILE)
        with torch.device("meta"):
            self.base_model: Final = Decoder(self.config.spec())  # as the base's files hold it
            self.model: Final = Decoder(self.config.spec())
        self.parameter_count: Final = sum(parameter.numel() for parameter in self.base_model.parameters())
        adapter, layouts = source.adapter, self.config.LAYOUTS
        self._edits, self._tower = (
            attach_adapter(self.model, layouts, adapter, self.config.is_carried) if adapter else ({}, {})
        )
        self.model.resize(max(self.model.spec.vocab_size, self.vocabulary.size))
        if frozen:
            self.model.requires_grad_(False)
        self._is_resized = self.model.spec.vocab_size != self.base_model.spec.vocab_size
        resized = embedding_names(self.model) if self.vocabulary.new or self._is_resized else ()
        self.edited: Final = sorted({*self._edits, *resized})  # the base's tensors that `edit` changes
        self.spare: Final = SpareWeights()

    def inherit(self, loaded: "MetaModel") -> None:
        """Takes the base's weights from a model that holds them as this one will. Drop that one before loading this."""
        self.spare.take(
            loaded.model, {name for each in (self, loaded) for name in (*each.edited, *each.model.trained_whole)}
        )

    @cached_property
    def packed(self) -> dict[str, str]:
        """The format of each parameter that the base's files hold quantized, by its config."""
        layout, formats = self.config.LAYOUTS[0], {}
        for slot in self.base_model.quantizable():
            expert = layout.in_moe(slot.name, f"experts.0.{layout.projection('down_proj')}")
            module = expert if slot.role is Role.EXPERT else layout.key(slot.name).removesuffix(".weight")
            if self._quantization and (scheme := self._quantization.expected(module)):
                formats[slot.name] = scheme.format.name
        return formats

    @property
    def stored_bytes(self) -> int:
        """Estimates the size of the text model in the base's files."""
        return self.bytes_in(self.stored_dtype, self.packed)

    def bytes_in(self, dtype: torch.dtype, formats: Mapping[str, str]) -> int:
        """Returns the size of the base's weights, with some of them packed."""
        slots = self.base_model.slots()
        packed = sum(FORMATS[storage].empty(slots[name].shape, dtype).nbytes for name, storage in formats.items())
        return packed + (self.parameter_count - sum(slots[name].values for name in formats)) * dtype.itemsize

    def frozen_dtype(self, compute: torch.dtype, is_gpu: bool) -> torch.dtype | None:
        """Returns the dtype to hold frozen weights in, or None for as they are stored."""
        # A CPU widens frozen 16-bit weights at each GEMM for almost nothing, which halves their memory.
        is_exact = self._quantization is None or all(each.IS_EXACT_IN_16_BITS for each in self._quantization.schemes)
        return None if compute == torch.float32 and not is_gpu and is_exact else compute

    def edit(self, name: str, tensor: Tensor) -> Tensor:
        """Returns one of the base's tensors as the adapter and the new tokens leave it. LoRA is not folded in."""
        if name not in self.edited:
            return tensor
        tensor = tensor.float()
        if is_embedding := name in embedding_names(self.model):
            tensor = F.pad(tensor, (0, 0, 0, self.model.spec.vocab_size - len(tensor)))
        for rows, values in self._edits.get(name, ()):
            tensor[slice(len(values)) if rows is None else rows] = values
        if is_embedding and (new := list(self.vocabulary.new)):
            tensor[new] = tensor[: min(new)].mean(dim=0)
        return tensor

    def metadata(self, dtypes: Mapping[str, torch.dtype] | torch.dtype) -> ModelMetadata:
        """Returns the metadata for weights that are stored in these dtypes, with no base named in it."""
        slots = self.base_model.slots()
        integers = {name: slot.tensor.dtype for name, slot in slots.items() if not slot.tensor.is_floating_point()}
        stored = dtypes if isinstance(dtypes, Mapping) else dict.fromkeys(slots, dtypes) | integers
        config = unquantized(self.config.portable(self._raw_config))
        config = edited_config(config, torch_dtype=dtype_name(stored["embed_tokens.weight"]))
        config = edited_config(config, vocab_size=self.model.spec.vocab_size) if self._is_resized else config
        # A router computes in float32, so one that is stored so loses nothing to a narrower model.
        wide = {name for name, slot in slots.items() if slot.role in (Role.ROUTER, Role.STATE)}
        float32 = frozenset(name for name in wide if stored[name] == torch.float32)
        files = {**self.files, **self._passed_on}
        return ModelMetadata(config, self.config.LAYOUTS, stored, float32, files, packed=self.packed, tower=self._tower)

    def formats(self, quantize: str) -> dict[str, str]:
        """Returns the storage of each weight that this value of `model.quantize` packs, by the weight's name."""
        if quantize == STORED:
            return self._stored_formats(self.packed)
        packed = [] if quantize == DENSE else self.model.quantizable()
        if self.model.moes and not packs_mixers(quantize):
            mlps = tuple(f"{name}." for name, each in self.model.sublayers.items() if each.GROUP == "mlp")
            packed = [slot for slot in packed if slot.name.startswith(mlps)]
        return {slot.name: storage_for(quantize, self.device, slot.role is Role.EXPERT) for slot in packed}

    def _stored_formats(self, packed: Mapping[str, str]) -> dict[str, str]:
        """Keeps a module packed only if the files pack all its weights alike, as it holds them in one format."""
        slots = self.model.quantizable()
        last = {slot.module: packed.get(slot.name) for slot in slots}
        unpacked = {slot.module for slot in slots if packed.get(slot.name, DENSE) != last[slot.module]}
        formats = {slot.name: packed[slot.name] for slot in slots if slot.module not in unpacked}
        if not formats:
            raise UsageError(
                f'quantize = "{STORED}" keeps the weights of a quantized checkpoint packed, and '
                f'{self.source.base.name} has none. Leave it out, or choose a format such as "nf4".'
            )
        return formats

    def allocate(
        self,
        metadata: ModelMetadata,
        dtype: torch.dtype | None,
        shard: Callable[[Decoder], None] = lambda model: None,
        *,
        quantize: str = DENSE,
        homes: Mapping[str, str] | None = None,
        on_host: bool = False,
    ) -> Decoder:
        """Gives the model its memory, with values only in LoRA. Without `dtype`, each weight takes its stored one.

        `shard` sees the model just before that, when sharding it or changing a dtype costs nothing. `homes` gives the
        device of each weight that waits elsewhere.
        """
        model, dtypes = self.model, metadata.in_dtype(dtype).dtypes
        model.metadata = metadata
        for name, _ in self.base_model.named_parameters():  # a buffer stays in float32
            if name not in model.trained_whole:
                parameter = model.get_parameter(name)
                parameter.data = parameter.data.to(dtypes[name])
        slots = model.slots()
        formats = self._stored_formats(metadata.packed) if quantize == STORED else self.formats(quantize)
        for name, storage in formats.items():
            slots[name].hold_as(storage)
        if self.device.type == "meta":
            shard(model.to("meta"))
            return model.eval()
        if any(FORMATS[storage].is_fallback for storage in formats.values()):
            which = "the routed experts" if len(set(formats.values())) > 1 else "this model"
            warn(f"This device has no faster {quantize} GEMM for {which}, so there {quantize} only saves memory.")
        away = {slots[name].module for name in homes or ()}
        for lora in (module for module in model.modules() if isinstance(module, Lora)):
            device = "cpu" if lora in away else self.device
            if lora.b.is_meta:  # added by a method, and not read from an adapter
                lora.to_empty(device=device).reset_parameters()
            lora.to(device)
        shard(model)
        tables = {slot.module for slot in model.tables}
        waiting = {slots[name]: (slots[name].tensor, home) for name, home in (homes or {}).items()}
        for slot in waiting:  # set aside, so that they never take room on the device
            setattr(slot.module, slot.attribute, None)
        owned = defaultdict(list)
        for slot in (slot for slot in slots.values() if slot not in waiting):
            owned[slot.module].append(slot)
        for module in reversed(list(model.modules())):  # FSDP takes note of new storage when it reaches a parent
            if not isinstance(module, Lora):
                module.to_empty(device="cpu" if on_host or module in tables else self.device, recurse=False)
                self.spare.move_into(owned[module])
        for slot, (weight, home) in waiting.items():
            held = torch.empty_like(weight, device=home) if weight.is_meta else weight
            setattr(slot.module, slot.attribute, nn.Parameter(held, weight.requires_grad))
            self.spare.move_into([slot])
        for module in model.modules():  # FSDP neither shards nor offloads a buffer
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device=self.device))
        return model.eval()


class StoredWeights(Protocol):
    """Weights on a disk, from which a model can be filled or can stream."""

    @property
    def meta_model(self) -> MetaModel: ...

    @property
    def metadata(self) -> ModelMetadata: ...

    def fill(self, model: Decoder) -> None: ...

    def copy_rows(self, name: str, rows: slice, storage: QuantFormat, target: Tensor) -> None: ...


@dataclass(frozen=True)
class BaseWeights:
    meta_model: MetaModel
    files: WeightFiles
    metadata: ModelMetadata

    def read(self, name: str, rows: slice = ALL_ROWS, *, widened: torch.dtype | None = None) -> Tensor:
        """Reads one of the base's tensors, as the adapter and the new tokens leave it. LoRA is not folded in.

        One that is stored quantized comes in the dtype `widened`, or else in the embedding's.
        """
        if name in self.meta_model.edited:
            return self.meta_model.edit(name, self.files.read(name, widened=widened))[rows]
        return self.files.read(name, rows, widened=widened)

    def copy_rows(self, name: str, rows: slice, storage: QuantFormat, target: Tensor) -> None:
        self.files.copy_rows(name, rows, storage, target)

    def fill(self, model: Decoder, skip: Collection[str] = ()) -> None:
        """Copies tensors from the files to their places in slices. One that is edited is read whole first."""
        in_files = [name for name, weight in model.named_parameters() if weight.is_meta]  # as they stream from there
        self.files.load(model, skip={*self.meta_model.edited, *self.meta_model.spare.moved, *in_files, *skip})
        _fill_edited(model, self.meta_model, partial(self.files.read, widened=torch.float32))
        for name, patch in patches(model).items():
            if name not in self.meta_model.edited:
                self._fill_patch(name, patch)

    def _fill_patch(self, name: str, patch: TrainableRows) -> None:
        """Reads only those of a patch's tokens or experts of which this rank holds a part."""
        local, rows = local_rows(patch.values)
        height = len(patch.values) // len(patch.ids)
        for slot in range(rows.start // height, -(-rows.stop // height)):
            row = slice(patch.ids[slot], patch.ids[slot] + 1)
            stored = self.files.read(name, row, widened=torch.float32).flatten(0, -2)
            start, stop = max(rows.start, slot * height), min(rows.stop, (slot + 1) * height)
            local[start - rows.start : stop - rows.start].copy_(stored[start - slot * height : stop - slot * height])


def fetch_weights(meta_model: MetaModel) -> BaseWeights:
    """Downloads the base's weights, and checks their names and shapes.

    It refuses weights that an adapter was not trained on, unless the user has named both.
    """
    base, adapter = meta_model.source.base, meta_model.source.adapter
    size = meta_model.stored_bytes
    files = WeightFiles(base, meta_model.base_model, meta_model.config.LAYOUTS, size, meta_model.config.is_carried)
    if adapter and not fits_base(adapter, files.weights_digest()):
        message = (
            f"The weights of {base.name} are not those that the adapter {adapter.name} was trained on: "
            "its base has changed. If the adapter has been merged into them, it would be applied twice."
        )
        if meta_model.source.named_is_adapter:
            raise ModelError(
                f"{message} Name the original, or this one to go on, with --set model.name=BASE or "
                f"from_pretrained(BASE, adapter=...). To train on regardless, delete the adapter's {BASE_DIGEST_FILE}."
            )
        warn(message)
    metadata = replace(meta_model.metadata(files.dtypes), name=base.name, revision=base.commit)
    metadata = replace(metadata, may_lack_template=base.may_hide_template)
    metadata = replace(metadata, digest=files.weights_digest(), packed=files.packed, carried=files.carried)
    if any(stored.scheme for stored in files.stored.tensors.values()):
        record = {"name": base.name, "revision": base.commit, "weights_digest": metadata.digest}
        metadata = metadata.with_files({PACKED_BASE_FILE: json_bytes(record)})
    return BaseWeights(meta_model, files, metadata)


@dataclass(frozen=True)
class RandomWeights:
    meta_model: MetaModel
    metadata: ModelMetadata
    seed: int

    @torch.no_grad()
    def fill(self, model: Decoder) -> None:
        generator = torch.Generator().manual_seed(self.seed)

        def draw(shape: tuple[int, ...]) -> Tensor:
            return torch.empty(shape).normal_(std=model.spec.init_std, generator=generator)

        for slot in (slot for slot in model.slots().values() if not slot.role.is_added):
            local, rows = local_rows(slot.tensor)
            if not slot.role.decays:
                local.copy_(slot.initial)
            elif slot.role is Role.EXPERT:
                for expert in range(slot.shape[0]):
                    matrix = draw(slot.shape[1:])  # every rank draws them all, to stay at one place in the stream
                    if rows.start <= expert < rows.stop:
                        slot.storage.quantize_into(local[expert - rows.start], matrix)
            else:
                slot.storage.quantize_into(local, draw(slot.shape)[rows])
        _fill_edited(model, self.meta_model, lambda name: gather(model, name).cpu())


def _fill_edited(model: Decoder, meta_model: MetaModel, read_base: Callable[[str], Tensor]) -> None:
    tensors, patched = model.state_dict(keep_vars=True), patches(model)
    for name in meta_model.edited:
        tensor = meta_model.edit(name, base := read_base(name))
        if patch := patched.get(name):
            local, rows = local_rows(patch.values)
            local.copy_(tensor[patch.ids[rows]])
            known = [row for row in patch.ids if row < len(base) and row not in meta_model.vocabulary.new]
            tensor[known] = base[known].to(tensor.dtype)  # for `disable_adapter`
        local, rows = local_rows(tensors[name])
        local.copy_(tensor[rows])
