"""The one decoder that every family is built on.  B rows, L their length, T tokens, D hidden size, V vocab."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from moezoo.errors import UsageError
from moezoo.nn.attention import OverLatents
from moezoo.nn.batch import Batch, unpad
from moezoo.nn.block import Block, Routing
from moezoo.nn.feed_forward import Moe
from moezoo.nn.linear import Linear, RMSNorm
from moezoo.ops import attention, balance, paths, rotary
from moezoo.ops.attention import Attend
from moezoo.ops.balance import Balance
from moezoo.ops.gemm import linear
from moezoo.ops.loss import Softmax, cross_entropies, cross_entropy_sum
from moezoo.spec import ModelSpec


@dataclass
class Output:
    logits: Tensor | None  # [B, L, V], zero at padding; None when labels are given
    loss: Tensor | None  # mean cross-entropy; None without labels
    label_tokens: Tensor | None
    aux_loss: Tensor  # the balance loss, unweighted
    token_losses: Tensor | None = None  # [B, L]; this and the rest only if asked for, and zero at padding
    hidden_states: tuple[Tensor, ...] | None = None  # [B, L, D]: each layer's input, then the normed output
    router_logits: tuple[Tensor, ...] | None = None  # [B * L, E] for each MoE layer


torch.export.register_dataclass(Output)  # so that FSDP finds the tensors to hang its backward hooks on


class Trace(NamedTuple):
    """What a pass leaves along the way."""

    states: list[Tensor] | None
    routings: list[Routing]


class Paths(NamedTuple):
    experts: str  # the strategy; empty for a dense model
    flex: bool


class Decoder(nn.Module):
    origin: Any  # where the weights came from, and the files that go with them; `weights.origin` owns it

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.embed_tokens = nn.Embedding(spec.vocab_size, spec.hidden_size, spec.pad_token)
        self.layers = nn.ModuleList(Block(spec, layer) for layer in spec.layers)
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.lm_head = None if spec.tied_head else Linear(spec.hidden_size, spec.vocab_size)
        self.patches = nn.ModuleDict()  # of the embedding and the head
        self.replaced: list[str] = []  # the base's tensors that belong to the adapter, whole
        self.compute_dtype: torch.dtype | None = None  # by default, autocast's or the weights'
        self.compute_device: torch.device | None = None  # by default, the embedding's
        self.strategy = ""  # for the experts, if a timing has already chosen
        self.shard_added: Callable[[nn.Module], None] | None = None  # set while a sharded model can still take LoRA
        self.may_compile = True  # FlexAttention is only worth having compiled
        self.fused_softmax: Softmax | None = None  # for the loss, if a trainer has compiled one

    @property
    def blocks(self) -> list[Block]:
        return cast(list[Block], list(self.layers))

    @property
    def moes(self) -> dict[int, Moe]:
        """By layer."""
        return {index: block.mlp for index, block in enumerate(self.blocks) if isinstance(block.mlp, Moe)}

    @property
    def trains_all(self) -> bool:
        return all(parameter.requires_grad for parameter in self.parameters())

    @property
    def device(self) -> torch.device:
        return self.compute_device or self.embed_tokens.weight.device

    @property
    def weights_dtype(self) -> torch.dtype:
        """The embedding's, unless an adapter has widened that."""
        if "embed_tokens.weight" not in self.replaced:
            return self.embed_tokens.weight.dtype
        projection = self.blocks[0].self_attn.o_proj.weight
        return (projection if projection.is_floating_point() else self.norm.weight).dtype

    @property
    def head_VD(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def patched_head(self) -> Tensor:
        patch: Any = getattr(self.patches, "lm_head" if self.lm_head else "embed_tokens", None)
        return self.head_VD if patch is None else patch.over(self.head_VD.to(self._dtype()))

    def resize(self, vocab_size: int) -> None:
        """For a model that has no weights yet."""
        self.spec = replace(self.spec, vocab_size=vocab_size)
        for table in filter(None, (self.embed_tokens, self.lm_head)):
            weight = table.get_parameter("weight")
            weight.data = weight.new_empty(vocab_size, self.spec.hidden_size)

    def forward(
        self,
        input_ids: Tensor,
        *,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        document_ids: Tensor | None = None,
        output_token_losses: bool = False,
        output_hidden_states: bool = False,
        output_router_logits: bool = False,
    ) -> Output:
        """Logits, or with `labels` the loss. All arguments are [batch, tokens].

        Labels align with `input_ids`, and -100 is ignored. A run of equal `document_ids` is one document: attention,
        positions and the label shift stop at its ends. Padding is dropped before the first layer.
        """
        if output_token_losses and labels is None:
            raise UsageError("output_token_losses needs labels.")
        batch, real_BL = unpad(self.spec.vocab_size, input_ids, attention_mask, labels, document_ids)
        batch, trace = batch.to(self.device), Trace([] if output_hidden_states else None, [])

        def padded(x_T: Tensor) -> Tensor:
            x_T = x_T[: batch.tokens]
            if not real_BL.all():
                places_T = real_BL.flatten().nonzero().flatten().to(self.device)
                x_T = x_T.new_zeros(real_BL.numel(), *x_T.shape[1:]).index_copy(0, places_T, x_T)
            return x_T.unflatten(0, real_BL.shape)

        hidden_TD, sums = self.hidden_states(batch, trace=trace)
        out = Output(None, None, None, self._aux(sums, batch))
        if labels is None:
            out.logits = linear(padded(hidden_TD).flatten(0, 1), self.patched_head()).unflatten(0, real_BL.shape)
        else:
            count = len(batch.targets_N)
            losses = self._cross_entropy(
                cross_entropies if output_token_losses else cross_entropy_sum, hidden_TD, batch
            )
            out.loss, out.label_tokens = losses.sum() / max(count, 1), torch.tensor(count, device=self.device)
            if output_token_losses:
                out.token_losses = padded(
                    losses.new_zeros(len(hidden_TD)).index_copy(0, batch.predictors_N + 1, losses)
                )
        if trace.states is not None:
            out.hidden_states = tuple(map(padded, trace.states))
        if output_router_logits:
            out.router_logits = tuple(padded(routing.logits_TE).flatten(0, 1) for routing in trace.routings)
        return out

    def loss_sums(self, batch: Batch) -> tuple[Tensor, Balance | None]:
        """The summed cross-entropy and the sums behind the balance loss, for a trainer to divide by a step's counts."""
        hidden_TD, sums = self.hidden_states(batch)
        return self._cross_entropy(partial(cross_entropy_sum, softmax=self.fused_softmax), hidden_TD, batch), sums

    def routings(self, batch: Batch) -> list[Routing]:
        """Each MoE layer's, filler included."""
        self.hidden_states(batch, trace=(trace := Trace(None, [])))
        return trace.routings

    def hidden_states(
        self, batch: Batch, attends: Sequence[Attend | OverLatents] | None = None, trace: Trace | None = None
    ) -> tuple[Tensor, Balance | None]:
        """What the head multiplies. `attends` replaces each layer's attention, as a key-value cache does."""
        x_TD = self._embed(batch.input_ids_T) * self.spec.embedding_scale
        if self.training and torch.is_grad_enabled():
            x_TD.requires_grad_()  # or, under a frozen embedding, the first layer would compile apart from the rest
        states, routings = trace or Trace(None, [])
        with _no_autocast(self.device):
            cos, sin = rotary.tables(self.spec.rotary, batch.positions_T)
            # One block of tokens gains nothing from a block mask, and would need kernels of its own.
            strategy, flex = self.paths(
                x_TD.dtype, len(x_TD), may_flex=not attends and len(x_TD) > attention.FLEX_BLOCK
            )
            for block, attend in zip(self.layers, attends or self._attends(batch, flex), strict=True):
                if states is not None:
                    states.append(x_TD)
                x_TD, routing = block(x_TD, cos, sin, attend, strategy)
                routings += [routing] if routing else []
            x_TD = self.norm(x_TD)
            if states is not None:
                states.append(x_TD)
            return x_TD * self.spec.logit_scale, None if attends else self._measure(routings, batch)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def paths(self, dtype: torch.dtype, tokens: int, *, may_flex: bool = True) -> Paths:
        """How this device runs the experts and attention. A path is checked the first time that it is picked."""
        spec, device, heads = self.spec, self.device, self.spec.layers[0].attention
        with _no_autocast(device):
            experts = ""
            if stack := next((moe.experts for moe in self.moes.values()), None):
                experts = paths.pick_experts(
                    device, dtype, spec.hidden_size, spec.moes[0], tokens, stack.lora_rank, self.strategy
                )
            flex = may_flex and self.may_compile and paths.pick_flex(device, dtype, heads.shapes, heads.scale)
        return Paths(experts, flex)

    def _embed(self, input_ids_T: Tensor) -> Tensor:
        x_TD, patch = self.embed_tokens(input_ids_T).to(self._dtype()), getattr(self.patches, "embed_tokens", None)
        return x_TD if patch is None else patch.over_lookup(x_TD, input_ids_T)

    def _cross_entropy(self, function: Callable[..., Tensor], hidden_TD: Tensor, batch: Batch) -> Tensor:
        head_VD = self.patched_head()
        with _no_autocast(self.device):
            return function(hidden_TD.index_select(0, batch.predictors_N), head_VD, batch.targets_N)

    def _dtype(self) -> torch.dtype:
        if self.device.type != "meta" and torch.is_autocast_enabled(self.device.type):
            return torch.get_autocast_dtype(self.device.type)
        return self.compute_dtype or self.weights_dtype

    def _attends(self, batch: Batch, flex: bool) -> list[Attend]:
        windows = [layer.attention.window for layer in self.spec.layers]
        by_window = {window: attention.per_document(batch.spans, window) for window in set(windows)}
        if flex:
            by_window = {window: attention.flex(batch.positions_T, window, sdpa) for window, sdpa in by_window.items()}
        return [by_window[window] for window in windows]

    def _measure(self, routings: list[Routing], batch: Batch) -> Balance | None:
        if not routings:
            return None
        real = slice(batch.tokens)
        scores, experts = (torch.stack(layers)[:, real] for layers in list(zip(*routings, strict=True))[1:])
        if self.spec.moes[0].router.sigmoid:
            scores = scores / scores.sum(dim=-1, keepdim=True).clamp(min=1e-20)
        return balance.measure(self.spec.balance, scores, experts, batch.positions_T[real], len(batch.lengths))

    def _aux(self, sums: Balance | None, batch: Batch) -> Tensor:
        if sums is None:
            return torch.zeros((), device=self.device)
        return sums.loss(self.spec.balance, sums.counts_LE / max(batch.tokens, 1), batch.tokens, len(batch.lengths))


def _no_autocast(device: torch.device) -> torch.autocast:
    """The modules choose their own dtypes: autocast would put the router in 16 bits."""
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


def unwrap(model: nn.Module) -> Decoder:
    """The decoder inside whatever `torch.compile` or DDP put around it."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, Decoder):
            return module
    raise UsageError(f"Expected a model from moezoo.from_pretrained or moezoo.from_config, not {type(model).__name__}.")
