"""Several residual streams, side by side in each token's row. A mixer stands around each sublayer, and one at the end.

Called, a mixer returns what its sublayer reads, and then whatever its `write` needs beside the sublayer's output.

T tokens, N streams, D hidden size, X = N * D.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.kernels.compile import not_kept
from moezoo.kernels.gemm import wide_linear
from moezoo.nn.linear import Linear, RMSNorm
from moezoo.nn.roles import Role
from moezoo.spec import GatedStreamsSpec, MixedStreamsSpec, ModelSpec


def stream_mixer(model: ModelSpec, *, is_last: bool = False) -> nn.Module | None:
    if isinstance(spec := model.streams, MixedStreamsSpec):
        return _Mean(spec.count) if is_last and spec.mean_at_end else MixedStreams(model, spec, is_last)
    return None if spec is None else GatedStreams(model, spec, is_last)


class StreamNorm(RMSNorm):
    """Norms each stream apart."""

    def __init__(self, model: ModelSpec) -> None:
        super().__init__(model.residual_size, model.norm_eps, model.norm_offset)
        self.size = model.hidden_size

    def forward(self, x_TX: Tensor) -> Tensor:
        return not_kept(_stream_norm, x_TX, self.weight, self.size, self.eps, self.offset)


def _stream_norm(x_TX: Tensor, weight_X: Tensor, size: int, eps: float, offset: float) -> Tensor:
    normed_TND = F.rms_norm(x_TX.float().unflatten(1, (-1, size)), (size,), eps=eps)
    return (normed_TND.flatten(1) * (weight_X.float() + offset)).to(x_TX.dtype)


class GatedStreams(nn.Module):
    """Qwen4's sublayers read the mean of the normed and gated streams, and add to each with a weight of its own."""

    def __init__(self, model: ModelSpec, spec: GatedStreamsSpec, is_last: bool) -> None:
        super().__init__()
        self.count, self.hc_norm, size = spec.count, StreamNorm(model), model.residual_size
        self.input_mix_weight_down = Linear(size, spec.rank, role=Role.AUXILIARY)
        self.input_mix_weight_up = Linear(spec.rank, size, role=Role.AUXILIARY)
        self.block_inject_weight = None if is_last else Linear(size, spec.count, role=Role.AUXILIARY)

    def forward(self, x_TX: Tensor) -> tuple[Tensor, ...]:
        normed_TX = self.hc_norm(x_TX)
        gates_TX = self.input_mix_weight_up(F.silu(self.input_mix_weight_down(normed_TX) / self.count)).sigmoid()
        read_TD = (normed_TX * gates_TX).unflatten(1, (self.count, -1)).mean(dim=1)
        if self.block_inject_weight is None:
            return (read_TD,)
        return read_TD, 2 * (self.block_inject_weight(normed_TX) / self.count).sigmoid()

    def write(self, x_TX: Tensor, y_TD: Tensor, weights_TN: Tensor) -> Tensor:
        return x_TX + (weights_TN[..., None] * y_TD[:, None]).flatten(1)


class MixedStreams(nn.Module):
    """DeepSeek-V4's sublayers read a weighted sum, and mix the streams by a matrix whose rows and columns sum to 1."""

    def __init__(self, model: ModelSpec, spec: MixedStreamsSpec, is_last: bool) -> None:
        super().__init__()
        self.spec, self.count, self.norm_eps = spec, spec.count, model.norm_eps
        self.sizes = [spec.count] if is_last else [spec.count, spec.count, spec.count**2]
        self.fn = nn.Parameter(torch.empty(sum(self.sizes), model.residual_size))
        self.base, self.scale = nn.Parameter(torch.empty(sum(self.sizes))), nn.Parameter(torch.empty(len(self.sizes)))
        self.roles, self.initial = {"fn": Role.AUXILIARY, "base": Role.SCALAR, "scale": Role.SCALAR}, {"scale": 1.0}

    def forward(self, x_TX: Tensor) -> tuple[Tensor, ...]:
        count, eps = self.spec.count, self.spec.eps
        norms_T1 = torch.linalg.vector_norm(x_TX, dim=1, keepdim=True, dtype=torch.float32)
        logits = wide_linear(x_TX, self.fn) * (norms_T1.square() / x_TX.shape[1] + self.norm_eps).rsqrt()
        parts = zip(logits.split(self.sizes, dim=1), self.scale.float(), self.base.split(self.sizes), strict=True)
        pre_TN, *others = (part * scale + base for part, scale, base in parts)
        read_TD = ((pre_TN.sigmoid() + eps)[..., None] * x_TX.unflatten(1, (count, -1))).sum(dim=1).to(x_TX.dtype)
        if not others:
            return (read_TD,)
        mix_TNN = others[1].unflatten(1, (count, count)).softmax(dim=2) + eps
        for dim in (1, *(2, 1) * (self.spec.iterations - 1)):  # Sinkhorn's: columns, and then rows and columns
            mix_TNN = mix_TNN / (mix_TNN.sum(dim=dim, keepdim=True) + eps)
        return read_TD, 2 * others[0].sigmoid(), mix_TNN

    def write(self, x_TX: Tensor, y_TD: Tensor, post_TN: Tensor, mix_TNN: Tensor) -> Tensor:
        new_TND = post_TN[..., None] * y_TD[:, None]
        for shares_TN, stream_TD in zip(mix_TNN.unbind(1), x_TX.chunk(self.spec.count, dim=1), strict=True):
            new_TND = new_TND + shares_TN[..., None] * stream_TD[:, None]
        return new_TND.flatten(1).to(x_TX.dtype)


class _Mean(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x_TX: Tensor) -> tuple[Tensor]:
        return (x_TX.unflatten(1, (self.count, -1)).mean(dim=1),)
