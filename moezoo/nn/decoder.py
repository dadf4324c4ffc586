"""The one decoder that every family is built on.

B rows, L their length, T tokens, N those that predict a label, D hidden size, K experts per token, V vocab.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.arguments import refuse_others
from moezoo.errors import UsageError
from moezoo.kernels.compile import marked
from moezoo.kernels.gemm import linear
from moezoo.kernels.loss import Balance, Softmax, Summed, capped, cross_entropies, cross_entropy_sum, measure_balance
from moezoo.nn.attention import GroupedQueryAttention
from moezoo.nn.batch import Batch, Cache, CacheShape, Context, Decoding, Sublayer
from moezoo.nn.channel_delta import ChannelDeltaRule
from moezoo.nn.compressed import CompressedAttention
from moezoo.nn.delta_rule import DeltaRule
from moezoo.nn.latent import LatentAttention
from moezoo.nn.linear import Embedding, Linear, Mlp, RMSNorm
from moezoo.nn.mamba import Mamba
from moezoo.nn.moe import Moe, MoeInputs, Routing, normed
from moezoo.nn.ngrams import NGrams
from moezoo.nn.padded import NEUTRAL, Output, Padding, stand_in_ids, unpad, without_packing_hints
from moezoo.nn.roles import ParamRef, Role, slots
from moezoo.nn.sparse import sparse_attention
from moezoo.nn.streams import stream_mixer
from moezoo.nn.tiles import Part, Tile
from moezoo.spec import (
    ChannelDeltaSpec,
    CompressedSpec,
    DeltaRuleSpec,
    GroupedQuerySpec,
    LatentSpec,
    LayerSpec,
    MambaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    NGramSpec,
    NormedMoeSpec,
    SparseSpec,
)

_Loss = TypeVar("_Loss")

SUBLAYERS: dict[type, Callable[[ModelSpec, Any], Sublayer]] = {
    GroupedQuerySpec: GroupedQueryAttention,
    LatentSpec: LatentAttention,
    SparseSpec: sparse_attention,
    CompressedSpec: CompressedAttention,
    DeltaRuleSpec: DeltaRule,
    ChannelDeltaSpec: ChannelDeltaRule,
    NGramSpec: NGrams,
    MambaSpec: Mamba,
    MlpSpec: Mlp,
    MoeSpec: Moe,
    NormedMoeSpec: Moe,
}


class Block(nn.Module):
    def __init__(self, model: ModelSpec, spec: LayerSpec) -> None:
        super().__init__()
        for each in spec.sublayers:
            if each.streams:
                self.add_module(each.streams, stream_mixer(model))
            if each.norm:
                self.add_module(each.norm, RMSNorm(model.hidden_size, model.norm_eps, model.norm_offset))
            self.add_module(each.name, SUBLAYERS[type(each.body)](model, each.body))
            if each.norm_after:
                self.add_module(each.norm_after, RMSNorm(model.hidden_size, model.norm_eps, model.norm_offset))
        self.layer_scalar = nn.Buffer(torch.empty(1)) if spec.scaled else None
        self.roles, self.initial = {"layer_scalar": Role.STATE}, {"layer_scalar": 1.0}
        self.names = tuple((each.norm, each.name, each.norm_after) for each in spec.sublayers)
        self.stream_names = tuple(each.streams for each in spec.sublayers)
        self.residual_scale = model.residual_scale

    def forward(
        self, x_TD: Tensor, inputs: Sequence[Any] | None = None, read_N: Tensor | None = None
    ) -> tuple[Tensor, list[Routing]]:
        """Returns the residual stream, and the routing of each MoE. With `read_N`, only those rows need be right."""
        routings = []
        for index, own in enumerate(inputs or self.prepare(Context.of_one_document(x_TD))):
            if read_N is not None and index == len(self.names) - 1 and self.ends_token_wise:
                x_TD, routing = self._residual_of_rows(x_TD, own, index, read_N)
            else:
                x_TD, routing = self.residual(x_TD, own, index)
            routings += [] if routing is None else [routing]
        return self.scaled(x_TD), routings

    @property
    def ends_token_wise(self) -> bool:
        """Whether the last sublayer takes each token by itself, on this rank. Ranks must recompute in step."""
        last = self.branch_modules(-1)[1]
        return isinstance(last, Mlp) or (isinstance(last, Moe) and last.make_dispatcher is None)

    def _residual_of_rows(self, x_TD: Tensor, inputs: Any, index: int, rows_N: Tensor) -> tuple[Tensor, Routing | None]:
        """Takes some rows past an MLP or an MoE. All are still routed, for the balance loss and the experts' load."""
        (norm, layer, _), routing = self.branch_modules(index), None
        if isinstance(inputs, MoeInputs):
            read_TD = x_TD if (streams := self.mixer_at(index)) is None else streams(x_TD)[0]
            routing = layer.router(normed(norm, read_TD), inputs.replay_TK)[1]
            inputs = inputs._replace(replay_TK=routing.experts_TK.index_select(0, rows_N))
        y_ND = self.residual(x_TD.index_select(0, rows_N), inputs, index)[0]
        return x_TD.index_copy(0, rows_N, y_ND), routing

    def scaled(self, x_TD: Tensor) -> Tensor:
        return x_TD if self.layer_scalar is None else x_TD * self.layer_scalar.to(x_TD.dtype)

    def residual(self, x_TD: Tensor, inputs: Any, index: int) -> tuple[Tensor, Routing | None]:
        """Takes the residual past one sublayer. Several streams lie side by side in it, and have a mixer."""
        with marked(self.branch_modules(index)[1].PROFILE_LABEL):
            if (streams := self.mixer_at(index)) is None:
                return self.branch(x_TD, inputs, index)
            read_TD, *mix = streams(x_TD)
            y_TD, routing = self.branch(read_TD, inputs, index)
            return streams.write(x_TD, y_TD, *mix), routing

    def mixer_at(self, index: int) -> Any:
        return getattr(self, name) if (name := self.stream_names[index]) else None

    def branch(self, x_TD: Tensor, inputs: Any, index: int) -> tuple[Tensor, Routing | None]:
        """Runs a sublayer between its norms, and adds its input unless a mixer of streams will."""
        norm, layer, norm_after = self.branch_modules(index)
        output = layer(normed(norm, x_TD), inputs)
        y_TD, routing = output if isinstance(output, tuple) else (output, None)
        if routing is None and isinstance(inputs, MoeInputs):
            raise UsageError("A hook on an MoE must return its routing too: (new_output, output[1]).")
        y_TD = normed(norm_after, y_TD)
        if self.stream_names[index]:
            return y_TD, routing
        # Not add(alpha=...): when the compiler folds that into the GEMM before it, it drops the alpha.
        return x_TD + (y_TD if self.residual_scale == 1 else y_TD * self.residual_scale), routing

    def branch_modules(self, index: int) -> list[Any]:
        """Returns the norm before a sublayer, the sublayer, and the norm after it. Either norm may be None."""
        return [getattr(self, name) if name else None for name in self.names[index]]

    @property
    def sublayers(self) -> dict[str, Sublayer]:
        return {name: getattr(self, name) for _, name, _ in self.names}

    def prepare(self, context: Context) -> list[Any]:
        return [sublayer.prepare(context) for sublayer in self.sublayers.values()]


class Trace(NamedTuple):
    """Collects the hidden states and the routings of a forward pass."""

    states: list[Tensor] | None
    routings: list[Routing]


class Decoder(nn.Module):
    metadata: Any  # a `hf.metadata.ModelMetadata`, which the model gets with its memory
    # These have `transformers.Trainer` count a whole step's shifted labels, and pass that as `num_items_in_batch`.
    accepts_loss_kwargs, loss_type = True, "ForCausalLM"

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.embed_tokens = Embedding(spec, patches := nn.ModuleDict())
        self.layers = nn.ModuleList(Block(spec, layer) for layer in spec.layers)
        self.last_mixer = stream_mixer(spec, is_last=True)
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps, spec.norm_offset) if spec.final_norm else None
        self.lm_head = None if spec.tied_head else Linear(spec.hidden_size, spec.vocab_size, role=Role.EMBEDDING)
        self.patches = patches  # of the embedding and the head
        # No run trains these: the indexers, which are built frozen, and the tables of n-grams and of integers.
        self.fixed = {name for name, each in self.named_parameters() if not each.requires_grad}
        self.fixed |= {
            slot.name for slot in slots(self) if slot.role is Role.TABLE or not slot.tensor.is_floating_point()
        }
        self.trained_whole: list[str] = []  # the base's tensors that belong to the adapter, whole
        self.compute_dtype: torch.dtype | None = None  # by default, autocast's or the weights'
        self.compute_device: torch.device | None = None  # by default, the embedding's
        self.backend = ""  # for the experts, once `keep_paths` has fixed it
        self.shard_added: Callable[[nn.Module], None] | None = None  # set while a sharded model can still take LoRA
        self.tile_tokens: int | None = None  # the most that a layer may be given at once, if it goes a block at a time
        self.may_compile = True  # FlexAttention is only worth having compiled
        self.fused_softmax: Softmax | None = None  # for the loss, if a trainer has compiled one

    def hidden_states(
        self,
        batch: Batch,
        decoding: Decoding | None = None,
        trace: Trace | None = None,
        part: Part | Tile | None = None,
    ) -> tuple[Tensor, Balance | None]:
        """Returns the final hidden states, before the output projection, and the sums of the balance loss.

        With a `part` it computes only those rows, and no sums.
        """
        x_TD = self.embed(batch.input_ids_T if part is None else batch.input_ids_T[part.rows], batch.embeds_TD)
        lowest = self.frozen_blocks if self.training and torch.is_grad_enabled() else None
        read_N = None if part else batch.read_N
        states, routings = trace or Trace(None, [])
        with no_autocast(self.device):
            for number, inputs in enumerate(self._prepare(batch, x_TD.dtype, decoding, part)):
                if number == lowest:
                    x_TD.requires_grad_()  # or the lowest block that trains would compile apart from the rest
                if states is not None:
                    states.append(x_TD)
                block, narrows = self.layers[number], read_N is not None and number == len(self.layers) - 1
                x_TD, routed = block(x_TD, inputs, read_N) if narrows else block(x_TD, inputs)
                routings += routed
            x_TD = self.finish(x_TD)
            if states is not None:
                states.append(x_TD)
            return x_TD * self.spec.logit_scale, None if decoding or part else self.balance(routings, batch)

    def finish(self, x_TD: Tensor) -> Tensor:
        return normed(self.norm, x_TD if self.last_mixer is None else self.last_mixer(x_TD)[0])

    def embed(self, input_ids_T: Tensor, embeds_TD: Tensor | None = None) -> Tensor:
        """Returns the first block's input."""
        x_TD = self.embed_tokens(input_ids_T, dtype=self.dtype_in_use()) if embeds_TD is None else embeds_TD
        x_TD = x_TD.to(self.dtype_in_use()) * (1 if self.spec.rounds_embedding_scale else self.spec.embedding_scale)
        return x_TD.repeat(1, self.spec.streams.count) if self.spec.streams else x_TD

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _prepare(
        self, batch: Batch, dtype: torch.dtype, decoding: Decoding | None, part: Part | Tile | None
    ) -> list[list[Any]]:
        context = self.context(batch, dtype, decoding)
        context = context if part is None else context.of_tile(part, {})
        return [block.prepare(context) for block in self.blocks]

    def context(self, batch: Batch, dtype: torch.dtype, decoding: Decoding | None = None) -> Context:
        replayed = {} if batch.experts_LTK is None else dict(zip(self.moes.values(), batch.experts_LTK, strict=True))
        return Context(batch, self.device, dtype, self.may_compile, self.backend, decoding, replayed)

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        document_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_token_losses: bool = False,
        output_hidden_states: bool = False,
        output_router_logits: bool = False,
        num_items_in_batch: Tensor | int | None = None,
        **others: Any,
    ) -> Output:
        """Returns the logits, or with `labels` the loss. All arguments are [batch, tokens].

        Labels align with `input_ids`, and -100 is ignored. A document is a run of equal `document_ids`, or starts
        where `position_ids` are 0. Attention, positions and the label shift stop at its ends. Padding is dropped
        before the first layer. The loss is the labels' mean, or their sum over `num_items_in_batch`.
        """
        if output_token_losses and labels is None:
            raise UsageError("output_token_losses needs labels.")
        if inputs_embeds is not None:
            reads_ids = bool(self.spec.bodies(NGramSpec)) or any(moe.router.by_token for moe in self.spec.moes)
            input_ids = stand_in_ids(input_ids, inputs_embeds, self.spec.hidden_size, reads_ids=reads_ids)
        batch, real_BL = unpad(self.spec.vocab_size, input_ids, attention_mask, labels, document_ids, position_ids)
        refuse_others("The model", without_packing_hints(others, position_ids), NEUTRAL)
        if inputs_embeds is None:  # with the padding, so that a hook sees what it sees in `transformers`
            ids_BL = cast(Tensor, input_ids).to(self.device, torch.long).clamp(0, self.spec.vocab_size - 1)
            inputs_embeds = self.embed_tokens(ids_BL, dtype=self.dtype_in_use())
        padding, trace = Padding(real_BL, self.device), Trace([] if output_hidden_states else None, [])
        batch, padded = batch.to(self.device), padding.restore
        embeds_TD = padding.drop(inputs_embeds.to(self.device))  # a batch with no real token still has one row
        batch = replace(batch, embeds_TD=embeds_TD if batch.tokens else F.pad(embeds_TD, (0, 0, 0, 1)))
        hidden_TD, sums = self.hidden_states(batch, trace=trace)
        out = Output(None, None, None, self._aux(sums, batch))
        if labels is None:
            logits_TV = linear(padded(hidden_TD).flatten(0, 1), self.patched_head())
            out.logits = capped(logits_TV, self.spec.logit_cap).unflatten(0, real_BL.shape)
        else:
            count = len(batch.targets_N)
            losses = self._cross_entropy(
                cross_entropies if output_token_losses else cross_entropy_sum, hidden_TD, batch
            )
            out.label_tokens = torch.tensor(count, device=self.device)
            divisor = out.label_tokens if num_items_in_batch is None else torch.as_tensor(num_items_in_batch)
            out.loss = losses.sum() / divisor.clamp(min=1)
            if output_token_losses:
                out.token_losses = padded(
                    losses.new_zeros(len(hidden_TD)).index_copy(0, batch.predictors_N + 1, losses)
                )
        if trace.states is not None:
            out.hidden_states = tuple(map(padded, trace.states))
        if output_router_logits:
            out.router_logits = tuple(padded(routing.logits_TE).flatten(0, 1) for routing in trace.routings)
        return out

    def apply_loss(self, batch: Batch, loss: Callable[[Tensor], _Loss]) -> tuple[_Loss, Balance | None]:
        """Returns a function of the final hidden states, and the sums of the balance loss.

        FSDP gathers the head only for this call, so `summed_loss` and `label_losses` belong inside the function.
        """
        hidden_TD, sums = self.hidden_states(batch)
        return loss(hidden_TD), sums

    def loss_sums(self, batch: Batch) -> tuple[Tensor, Balance | None]:
        """Returns the summed cross-entropy and the sums of the balance loss, to be divided by a step's counts."""
        return self.apply_loss(batch, partial(self.summed_loss, batch))

    def summed_loss(self, batch: Batch, hidden_TD: Tensor) -> Tensor:
        weights_N = None if batch.sharing is None else batch.sharing.weights_N
        summed = partial(cross_entropy_sum, softmax=self.fused_softmax, weights_N=weights_N)
        return self._cross_entropy(summed, hidden_TD, batch)

    def label_losses(self, batch: Batch, hidden_TD: Tensor, temperature: float = 1.0) -> Tensor:
        """Returns the cross-entropy of each document's labels in turn."""
        each = partial(cross_entropies, softmax=self.fused_softmax)
        losses_N = self._cross_entropy(each, hidden_TD, batch, temperature)
        return losses_N if batch.sharing is None else losses_N.index_select(0, batch.sharing.labels_M)

    def routings(self, batch: Batch) -> list[Routing]:
        """Returns each MoE layer's routing of every token, padding included."""
        self.hidden_states(batch, trace=(trace := Trace(None, [])))
        return trace.routings

    def _cross_entropy(
        self, function: Callable[..., Tensor], hidden_TD: Tensor, batch: Batch, temperature: float = 1.0
    ) -> Tensor:
        hidden_ND, cap = hidden_TD.index_select(0, batch.predictors_N), self.spec.logit_cap
        if temperature != 1:  # which divides the logits after their cap
            hidden_ND, cap = hidden_ND / temperature, None if cap is None else cap / temperature
        head_VD = self.patched_head()
        with no_autocast(self.device):
            return function(hidden_ND, head_VD, batch.targets_N, cap=cap)

    def balance(
        self, routings: list[Routing], batch: Batch, start: int = 0, summed: Summed | None = None
    ) -> Balance | None:
        """Returns the sums of the balance loss. `start` and `summed` are as for `measure_balance`."""
        if not routings:
            return None
        real, sharing = slice(batch.computed_tokens), batch.sharing
        scores = torch.stack([each.scores_TE for each in routings])[:, : max(0, real.stop - start)]
        experts = torch.stack([each.experts_TK for each in routings])[:, : scores.shape[1] if summed else real.stop]
        if self.spec.moes[0].router.sigmoid:
            scores = scores / scores.sum(dim=-1, keepdim=True).clamp(min=1e-20)
        measure = partial(
            measure_balance, self.spec.balance, scores, experts, len(batch.lengths), start=start, summed=summed
        )
        if sharing is None:
            return measure((batch.positions_T[real] == 0).cumsum(dim=0) - 1)
        return measure(sharing.first_T[real], sharing.copies_T[real])

    def _aux(self, sums: Balance | None, batch: Batch) -> Tensor:
        if sums is None:
            return torch.zeros((), device=self.device)
        return sums.loss(self.spec.balance, sums.counts_LE / max(batch.tokens, 1), batch.tokens, len(batch.lengths))

    def new_caches(self, rows: int, length: int, within: nn.Module | None = None) -> dict[Sublayer, Cache]:
        """Makes the caches of all the sublayers, or of those `within` one block."""
        shape = CacheShape(rows, length, self.dtype_in_use(), self.device)
        with no_autocast(self.device):
            return {each: each.new_cache(shape) for each in (within or self).modules() if isinstance(each, Sublayer)}

    def paths(self, dtype: torch.dtype, tokens: int) -> dict[str, str]:
        """Names the kernels for "attention" and "experts" on this device, in micro-batches of this many tokens."""
        context = self.context_for(dtype, tokens)
        with no_autocast(self.device):
            return {part: path for each in self.sublayers.values() for part, path in each.paths(context).items()}

    def context_for(self, dtype: torch.dtype, tokens: int) -> Context:
        """Stands for a micro-batch of this many tokens, to choose kernels for."""
        return self.context(Batch.pack(torch.zeros(0), None, [], tokens), dtype)

    def keep_paths(self, dtype: torch.dtype, tokens: int, *, experts: str) -> dict[str, str]:
        """Fixes the experts' backend, as the one named if it works on this device. Returns `paths`."""
        self.backend = experts
        paths = self.paths(dtype, tokens)
        self.backend = paths.get("experts", "")
        return paths

    def dtype_in_use(self) -> torch.dtype:
        if self.device.type != "meta" and torch.is_autocast_enabled(self.device.type):
            return torch.get_autocast_dtype(self.device.type)
        return self.compute_dtype or self.weights_dtype

    @property
    def blocks(self) -> list[Block]:
        return cast(list[Block], list(self.layers))

    @property
    def sublayers(self) -> dict[str, Sublayer]:
        """The sublayers of all the blocks, by their names in the model."""
        return {
            f"layers.{n}.{name}": each for n, block in enumerate(self.blocks) for name, each in block.sublayers.items()
        }

    @property
    def moes(self) -> dict[int, Moe]:
        """The MoE sublayers, by the number of their layer."""
        numbered = ((n, each) for n, block in enumerate(self.blocks) for each in block.sublayers.values())
        return {n: each for n, each in numbered if isinstance(each, Moe)}

    def slots(self) -> dict[str, ParamRef]:
        return {slot.name: slot for slot in slots(self)}

    def quantizable(self) -> list[ParamRef]:
        return [slot for slot in slots(self) if slot.role.is_quantizable and slot.name not in self.trained_whole]

    @property
    def frozen_blocks(self) -> int:
        """Counts the blocks below the lowest trained weight, which need no backward pass. It is 0 if none trains."""
        if self.embed_tokens.weight.requires_grad or "embed_tokens" in self.patches:
            return 0
        trained = (n for n, block in enumerate(self.layers) if any(each.requires_grad for each in block.parameters()))
        return next(trained, 0)

    @property
    def frozen_sublayers(self) -> list[Sublayer]:
        return [each for block in self.blocks[: self.frozen_blocks] for each in block.sublayers.values()]

    @property
    def trains_all(self) -> bool:
        return all(each.requires_grad or name in self.fixed for name, each in self.named_parameters())

    def train_all(self) -> None:
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name not in self.fixed)

    @property
    def tables(self) -> list[ParamRef]:
        return [slot for slot in slots(self) if slot.role is Role.TABLE]

    @property
    def stays_on_device(self) -> bool:
        """Whether a decoding step runs with no transfer to or from the host and no hook, as a CUDA graph must."""
        is_hooked = any(each._forward_hooks or each._forward_pre_hooks for each in self.modules())
        waits = any(moe.waits_for_sizes for moe in self.moes.values())
        return not (is_hooked or self.patches or waits or self.tables or self.streams)

    @property
    def streams(self) -> bool:
        """Whether some weights wait off the device."""
        tables = {slot.tensor for slot in self.tables}
        return any(weight.device != self.device for weight in self.parameters() if weight not in tables)

    @property
    def device(self) -> torch.device:
        return self.compute_device or self.embed_tokens.weight.device

    @property
    def weights_dtype(self) -> torch.dtype:
        """The dtype of the base's weights. That is the embedding's, unless an adapter has widened it."""
        if "embed_tokens.weight" not in self.trained_whole:
            return self.embed_tokens.weight.dtype
        norms = [slot for slot in slots(self) if slot.role is Role.NORM]
        return next((slot for slot in self.quantizable() if not slot.is_packed), norms[-1]).tensor.dtype

    @property
    def head_VD(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def patched_head(self) -> Tensor:
        patch: Any = getattr(self.patches, "lm_head" if self.lm_head else "embed_tokens", None)
        return self.head_VD if patch is None else patch.over(self.head_VD.to(self.dtype_in_use()))

    def resize(self, vocab_size: int) -> None:
        """Changes the size of the vocabulary, in a model that has no weights yet."""
        if vocab_size != self.spec.vocab_size and any(moe.router.by_token for moe in self.spec.moes):
            raise UsageError(
                f"The vocabulary cannot grow from {self.spec.vocab_size:,} to {vocab_size:,}: this model's first "
                "layers take each token's experts from a fixed table. Use tokens that its tokenizer already has."
            )
        self.spec = replace(self.spec, vocab_size=vocab_size)
        for table in filter(None, (self.embed_tokens, self.lm_head)):
            weight = table.get_parameter("weight")
            weight.data = weight.new_empty(vocab_size, self.spec.hidden_size)


def no_autocast(device: torch.device) -> torch.autocast:
    """Turns autocast off, as the modules choose their own dtypes, and it would put the router in 16 bits."""
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


def unwrap(model: nn.Module) -> Decoder:
    """Returns the decoder inside whatever `torch.compile` or DDP put around it."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, Decoder):
            return module
    raise UsageError(f"Expected a model from moezoo.from_pretrained or moezoo.from_config, not {type(model).__name__}.")
