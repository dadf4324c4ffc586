"""The model that a caller loads: the decoder, with the commonest members of a model of `transformers`."""

from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moezoo.errors import UsageError
from moezoo.hf.config import ModelConfig, config_values
from moezoo.hf.source import Name, Source, edited_config
from moezoo.inference.api import generate_as_configured
from moezoo.kernels.gemm import linear
from moezoo.load.api import load
from moezoo.nn.decoder import Decoder
from moezoo.quant import DENSE
from moezoo.spec import Recompute


class CausalLM(Decoder):
    @property
    def config(self) -> ModelConfig:
        def set_token_id(key: str, value: Any) -> None:
            self.metadata = replace(self.metadata, config=edited_config(self.metadata.config, **{key: value}))

        return ModelConfig(config_values(self.metadata.config, self.spec), set_token_id)

    @property
    def dtype(self) -> torch.dtype:
        return self.compute_dtype or self.weights_dtype

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embed_tokens

    def get_output_embeddings(self) -> "Head":
        return Head(self)

    def generate(self, input_ids: Tensor | None = None, **settings: Any) -> Tensor:
        """Returns the prompts and new tokens, with the arguments and the defaults of `transformers`."""
        prompts = settings.pop("inputs", None) if input_ids is None else input_ids
        return generate_as_configured(self, prompts, **settings)


class Head(nn.Module):
    """The output projection, tied or not, with any trained rows. The model uses its weight and never calls it."""

    bias = None

    def __init__(self, model: Decoder) -> None:
        super().__init__()
        self.table, self._patched = model.lm_head or model.embed_tokens, model.patched_head
        self.out_features, self.in_features = self.weight.shape

    @property
    def weight(self) -> Tensor:
        return self.table.weight

    def forward(self, hidden_states: Tensor) -> Tensor:
        logits_TV = linear(hidden_states.reshape(-1, self.in_features), self._patched())
        return logits_TV.view(*hidden_states.shape[:-1], self.out_features)

    def _refuse_hook(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UsageError(
            "A hook on the head would never run, as the head is part of the loss and of decoding. Use out.logits, or "
            "for its input, out.hidden_states[-1] with output_hidden_states=True."
        )

    register_forward_hook = register_forward_pre_hook = _refuse_hook
    register_full_backward_hook = register_full_backward_pre_hook = _refuse_hook


def from_pretrained(
    source: Name,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    revision: str | None = None,
    token: str | bool | None = None,
    adapter: Name | None = None,
    quantize: str | None = None,
    recompute: Recompute | str = "none",
    mesh: DeviceMesh | None = None,
) -> CausalLM:
    """Loads a model from a hub id or a folder, and returns it in eval mode.

    `dtype` is the checkpoint's by default. On the "meta" device only the config is needed. `adapter` is a PEFT folder
    or hub id; `source` may also be an adapter or a run's folder, which names its own base. `quantize` takes the values
    of `model.quantize`, and freezes what it packs. With a `mesh` of one dimension, or of replicas by shards, every rank
    calls this and gets the model sharded by FSDP2.
    """
    opened = partial(Source, source, adapter=adapter, revision=revision, token=token)
    return load(CausalLM, opened, dtype, device, quantize or DENSE, recompute, mesh, seed=None)


def from_config(
    source: Name,
    *,
    seed: int = 0,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    revision: str | None = None,
    token: str | bool | None = None,
    adapter: Name | None = None,
    quantize: str | None = None,
    recompute: Recompute | str = "none",
    mesh: DeviceMesh | None = None,
) -> CausalLM:
    """Builds a model as `from_pretrained` does, with random weights that the seed fixes on any device or mesh."""
    opened = partial(Source, source, adapter=adapter, revision=revision, token=token)
    return load(CausalLM, opened, dtype, device, quantize or DENSE, recompute, mesh, seed=seed)
