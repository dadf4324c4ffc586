"""What an architecture is, apart from its name. A family translates a config into these; `nn` builds from them."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, Self, TypeVar

IGNORE = -100  # the label of a token that is not learned
STEEPEST_DECAY = -6.0  # the log decay of a key's channel at one token, beyond which the scan would overflow float32

Body = TypeVar("Body")
Recompute = Literal["none", "selective", "full"]
HeadShapes = tuple[tuple[int, int], ...]  # the number and the size of the query, key and value heads


@dataclass(frozen=True)
class Ramp:
    """Slows a rotary frequency by a share that falls from 1 to 0 as its turns over `context` go from `slow` to `fast`.

    Llama 3 ramps over the number of turns, YaRN over the frequency's index.
    """

    kind: Literal["llama3", "yarn"]
    context: int
    slow: float
    fast: float
    whole_indices: bool = True


@dataclass(frozen=True)
class RotarySpec:
    size: int  # of the start of a head, which is all that turns
    theta: float
    factor: float = 1.0  # how much frequencies are slowed: all of them, or as the ramp says
    ramp: Ramp | None = None
    amplitude: float = 1.0  # multiplies cosine and sine
    turning: int | None = None  # how many of the frequencies are used, from the fastest on; the rest are 0


@dataclass(frozen=True)
class GroupedQuerySpec:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    qkv_bias: bool = False
    out_bias: bool = False
    window: int | None = None  # a token sees this many, itself included
    qk_norm: Literal["head", "all"] | None = None  # over each head of the queries and keys, or over all of them
    clip: float | None = None  # of queries, keys and values
    rotary: RotarySpec | None = None  # in place of the model's
    output_gate: bool = False  # each head of q_proj has a query and then a gate, whose sigmoid scales the head's output
    sinks: bool = False  # each head has one more logit in its softmax, with no value
    value_norm: bool = False  # over each head of the values, with no weight
    keys_are_values: bool = False  # there is no v_proj: the values are k_proj's output, before its norm and rotary

    @property
    def shapes(self) -> HeadShapes:
        return (self.heads, self.head_size), (self.kv_heads, self.head_size), (self.kv_heads, self.head_size)


@dataclass(frozen=True)
class LatentSpec:
    heads: int
    query_rank: int | None
    kv_rank: int
    plain_size: int  # the part of a query or key head that is not rotated
    rotary_size: int
    value_size: int
    scale: float
    bias: bool = False
    window: int | None = None
    norm_eps: float = 1e-6  # of the latents. DeepSeek's code fixes it, whatever the config says

    @property
    def shapes(self) -> HeadShapes:
        query = (self.heads, self.plain_size + self.rotary_size)
        return query, query, (self.heads, self.value_size)


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    head_size: int
    top: int  # how many blocks a query picks
    ratio: int = 1  # the tokens in a block
    adjacent: bool = False  # rotary turns adjacent pairs, and not halves
    pools: bool = False  # a block's key is a weighted sum of its tokens'
    tail: bool = True  # a query also sees the block that it has yet to finish

    @classmethod
    def of_tokens(cls, heads: int, head_size: int, budget: int, ratio: int, **features: bool) -> Self:
        if budget % ratio:
            raise ValueError(f"the indexer's budget of {budget} tokens must be a multiple of its blocks of {ratio}")
        return cls(heads, head_size, budget // ratio, ratio, **features)

    def blocks_seen(self, length: int) -> int:
        return max(1, min(self.top, length // self.ratio))

    def sees_all(self, length: int) -> bool:
        """Tells whether attention is dense in a document of this length."""
        return self.tail and length // self.ratio <= self.top


@dataclass(frozen=True)
class SparseSpec:
    dense: GroupedQuerySpec | LatentSpec
    indexer: IndexerSpec
    chooser: int  # the number of the layer whose indexer picks the keys
    shares: bool = False  # that is an earlier one


@dataclass(frozen=True)
class CompressedSpec:
    heads: int
    head_size: int
    query_rank: int
    output_groups: int
    output_rank: int  # of each group
    window: int
    rotary: RotarySpec  # of the end of a head
    ratio: int  # the tokens that an entry stands for, or 0 if there are no entries
    indexer: IndexerSpec | None  # without one, a query sees all the entries
    number: int  # of the layer

    def __post_init__(self) -> None:
        if self.heads * self.head_size % self.output_groups:
            raise ValueError("o_groups must divide num_attention_heads * head_dim")
        if self.rotary.size % 2 or not 0 < self.rotary.size <= (self.indexer or self).head_size:
            raise ValueError("the rotated part of a head must have an even size, and fit in index_head_dim")


def chunk_size(is_gpu: bool) -> int:
    """Returns the tokens that a recurrent mixer takes together.

    Longer chunks take more FLOPs, which bound a CPU, and write fewer states, which bound a GPU.
    """
    return 128 if is_gpu else 64


@dataclass(frozen=True)
class DeltaRuleSpec:
    key_heads: int
    value_heads: int  # consecutive ones share a key head
    key_size: int
    value_size: int
    kernel_size: int  # of the convolution
    joined: bool = False  # two input projections, with rows grouped by key head, in place of four
    sigmoid_gate: bool = False  # of the output, in place of SiLU

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")


@dataclass(frozen=True)
class ChannelDeltaSpec:
    heads: int
    head_size: int
    kernel_size: int  # of the convolution
    lower_bound: float  # of a token's log decay, and no less than STEEPEST_DECAY


@dataclass(frozen=True)
class MambaSpec:
    heads: int
    head_size: int
    state_size: int
    groups: int  # consecutive heads share a group's B and C
    kernel_size: int  # of the convolution
    norm_groups: int = 1  # the output is normed within each
    bias: bool = False  # of the input and output projections
    convolution_bias: bool = True
    step_limits: tuple[float, float] = (0.0, math.inf)

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise ValueError(f"{self.heads} Mamba heads cannot form {self.groups} groups")


@dataclass(frozen=True)
class MlpSpec:
    width: int
    bias: bool = False
    activation: str = "swiglu"  # a name in `kernels.activations.ACTIVATIONS`
    joined: bool = False  # gate and up are the two halves of one projection
    constants: tuple[float, ...] = ()  # the activation's further arguments


@dataclass(frozen=True)
class NGramSpec:
    longest: int  # the n-grams have from 2 tokens to this many, and each length has as many heads
    head_rows: tuple[int, ...]  # how many rows each head has in the table
    rows: int  # of the table, which is padded
    size: int  # of a token's rows together
    shards: int  # in which the table is stored
    kernel_size: int  # of the convolution
    stop_token: int


@dataclass(frozen=True)
class RouterSpec:
    experts: int
    top_k: int
    normalize: bool = False
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    sigmoid: bool = False  # not a softmax. The choice then adds a fixed bias, and scores a group by its best two
    logit_bias: bool = False  # a trained one, before the softmax
    softplus: bool = False  # the square root of a softplus takes the sigmoid's place
    by_token: bool = False  # a table gives the experts of each token id, and there is no bias

    def __post_init__(self) -> None:
        if self.experts % self.groups or self.top_groups > self.groups:
            raise ValueError(f"{self.experts} experts cannot form {self.groups} groups with {self.top_groups} chosen")
        if self.sigmoid and self.top_groups < self.groups == self.experts:
            raise ValueError("a group must have at least two experts")
        if (offered := self.experts // self.groups * self.top_groups) < self.top_k or not self.top_k:
            raise ValueError(f"num_experts_per_tok is {self.top_k}, but a token has {offered} experts to choose from")


@dataclass(frozen=True)
class MoeSpec:
    router: RouterSpec
    width: int
    shared: MlpSpec | None = None
    shared_gate: bool = False
    activation: str = "swiglu"
    bias: bool = False  # of the experts' projections
    constants: tuple[float, ...] = ()  # the activation's further arguments
    latent_size: int | None = None  # the routed experts work in a space of this size, between two projections


@dataclass(frozen=True)
class NormedMoeSpec(MoeSpec):
    """An MoE whose router, experts and shared MLP each have their own norms, and whose experts have trained scales."""


@dataclass(frozen=True)
class GatedStreamsSpec:
    count: int
    rank: int  # of the gates


@dataclass(frozen=True)
class MixedStreamsSpec:
    count: int
    iterations: int  # of Sinkhorn's normalisation
    eps: float
    mean_at_end: bool = False  # and not a weighted sum


@dataclass(frozen=True)
class SublayerSpec:
    """One residual branch of a layer. The names are those of its modules, and so of their parameters."""

    name: str
    body: Hashable  # a spec whose type is in `nn.decoder.SUBLAYERS`
    norm: str | None
    norm_after: str | None = None
    streams: str | None = None  # the mixer through which it reads and writes several residual streams


@dataclass(frozen=True)
class LayerSpec:
    sublayers: tuple[SublayerSpec, ...]
    scaled: bool = False  # the layer's whole output is multiplied by a stored scalar


def usual_layer(
    mixer: Hashable, feed_forward: Hashable, mixer_name: str = "self_attn", streams: Sequence[str | None] = (None, None)
) -> LayerSpec:
    """Returns a layer as Llama has it: a mixer and a feed-forward, each after a norm."""
    first = SublayerSpec(mixer_name, mixer, "input_layernorm", streams=streams[0])
    return LayerSpec((first, SublayerSpec("mlp", feed_forward, "post_attention_layernorm", streams=streams[1])))


@dataclass(frozen=True)
class BalanceSpec:
    """The load is taken over all layers together, over each layer, or over each layer and document."""

    scope: Literal["model", "layer", "document"] = "model"
    weight: float = 0.0


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    rotary: RotarySpec | None
    norm_eps: float
    tied_head: bool
    init_std: float
    pad_token: int | None = None  # looking up its embedding gives that row no gradient
    balance: BalanceSpec = BalanceSpec()
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become `cap * tanh(logits / cap)`
    rounds_embedding_scale: bool = False  # to the compute dtype, before it multiplies
    norm_offset: float = 0.0  # the norms of the residual stream and of attention multiply by this plus their weight
    unadapted: tuple[str, ...] = ()  # projections that take LoRA only if they are named
    streams: GatedStreamsSpec | MixedStreamsSpec | None = None  # if the residual has several
    final_norm: bool = True

    @property
    def residual_size(self) -> int:
        return self.hidden_size * (self.streams.count if self.streams else 1)

    @property
    def moes(self) -> list[MoeSpec]:
        return self.bodies(MoeSpec)

    def branch_padding(self, is_gpu: bool) -> int:
        """Returns the most padding that each branch of a shared prefix adds, as it starts a recurrent mixer's chunk."""
        return chunk_size(is_gpu) if any(map(self.bodies, (DeltaRuleSpec, ChannelDeltaSpec, MambaSpec))) else 0

    def bodies(self, kind: type[Body]) -> list[Body]:
        """Lists the sublayers of one kind, in order."""
        return [each.body for layer in self.layers for each in layer.sublayers if isinstance(each.body, kind)]
