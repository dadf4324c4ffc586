"""The projections around attention. Each module yields queries, keys and values, and has an `o_proj`.

T tokens, D hidden size, H query heads, G key-value heads, S head size, V value size, C a latent's size.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from moezoo.nn.linear import Linear, RMSNorm
from moezoo.ops.attention import Attend
from moezoo.ops.gemm import matmul
from moezoo.ops.rotary import rotate
from moezoo.spec import GroupedQuerySpec, LatentSpec

LATENT_NORM_EPS = 1e-6  # fixed by DeepSeek's code, whatever the config says


class GroupedQueryAttention(nn.Module):
    def __init__(self, hidden: int, spec: GroupedQuerySpec, norm_eps: float) -> None:
        super().__init__()
        self.spec = spec
        self.q_proj = Linear(hidden, spec.heads * spec.head_size, spec.qkv_bias)
        self.k_proj = Linear(hidden, spec.kv_heads * spec.head_size, spec.qkv_bias)
        self.v_proj = Linear(hidden, spec.kv_heads * spec.head_size, spec.qkv_bias)
        self.o_proj = Linear(spec.heads * spec.head_size, hidden, spec.out_bias)
        if spec.qk_norm:
            heads = (1, 1) if spec.qk_norm == "head" else (spec.heads, spec.kv_heads)
            self.q_norm, self.k_norm = (RMSNorm(count * spec.head_size, norm_eps) for count in heads)

    def forward(self, x_TD: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        spec, q, k, v = self.spec, self.q_proj(x_TD), self.k_proj(x_TD), self.v_proj(x_TD)
        if spec.qk_norm == "all":
            q, k = self.q_norm(q), self.k_norm(k)
        if spec.clip is not None:
            q, k, v = (x.clamp(-spec.clip, spec.clip) for x in (q, k, v))
        q_THS, k_TGS, v_TGS = (x.unflatten(-1, (-1, spec.head_size)) for x in (q, k, v))
        if spec.qk_norm == "head":
            q_THS, k_TGS = self.q_norm(q_THS), self.k_norm(k_TGS)
        return rotate(q_THS, cos, sin), rotate(k_TGS, cos, sin), v_TGS


class OverLatents(NamedTuple):
    """Attention that takes the latents for both keys and values, so that a cache need hold nothing else."""

    attend: Attend
    key_HSC: Tensor  # the matrices that would have expanded them
    value_HCV: Tensor


class LatentAttention(nn.Module):
    """Keys and values expand from one small latent. Position enters by a rotated key that all heads share."""

    def __init__(self, hidden: int, spec: LatentSpec) -> None:
        super().__init__()
        self.spec = spec
        query_size = spec.heads * (spec.plain_size + spec.rotary_size)
        if spec.query_rank is None:
            self.q_proj = Linear(hidden, query_size)
        else:
            self.q_a_proj = Linear(hidden, spec.query_rank, spec.bias)
            self.q_a_layernorm = RMSNorm(spec.query_rank, LATENT_NORM_EPS)
            self.q_b_proj = Linear(spec.query_rank, query_size)
        self.kv_a_proj_with_mqa = Linear(hidden, spec.kv_rank + spec.rotary_size, spec.bias)
        self.kv_a_layernorm = RMSNorm(spec.kv_rank, LATENT_NORM_EPS)
        self.kv_b_proj = Linear(spec.kv_rank, spec.heads * (spec.plain_size + spec.value_size))
        self.o_proj = Linear(spec.heads * spec.value_size, hidden, spec.bias)

    def forward(self, x_TD: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        spec = self.spec
        q_plain, q_rotary, latent_TC, k_rotary = self._parts(x_TD, cos, sin)
        expanded = self.kv_b_proj(latent_TC).unflatten(-1, (spec.heads, -1))
        k_plain, v_THV = expanded.split([spec.plain_size, spec.value_size], dim=-1)
        k_THS = torch.cat([k_plain, k_rotary.expand(-1, spec.heads, -1)], dim=-1)
        return torch.cat([q_plain, q_rotary], dim=-1), k_THS, v_THV.contiguous()

    def expansion(self) -> tuple[Tensor, Tensor]:
        """The matrices of `OverLatents`, with any LoRA in them."""
        spec = self.spec
        expanded = self.kv_b_proj(torch.eye(spec.kv_rank, device=self.kv_b_proj.weight.device))
        key, value = expanded.unflatten(-1, (spec.heads, -1)).split([spec.plain_size, spec.value_size], dim=-1)
        return key.permute(1, 2, 0).contiguous(), value.transpose(0, 1).contiguous()

    def heads_from_latents(self, x_TD: Tensor, cos: Tensor, sin: Tensor, over: OverLatents) -> Tensor:
        """The same heads, with the keys' expansion moved to the queries and the values' to the output."""
        q_plain, q_rotary, latent_TC, k_rotary = self._parts(x_TD, cos, sin)
        q_THC = matmul(q_plain.transpose(0, 1), over.key_HSC).transpose(0, 1)
        shared = torch.cat([latent_TC[:, None], k_rotary], dim=-1)
        mixed = over.attend(torch.cat([q_THC, q_rotary], dim=-1), shared, shared, self.spec.scale)
        return matmul(mixed[..., : self.spec.kv_rank].transpose(0, 1), over.value_HCV).transpose(0, 1)

    def _parts(self, x_TD: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        spec = self.spec
        q = self.q_proj(x_TD) if spec.query_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x_TD)))
        q_plain, q_rotary = q.unflatten(-1, (spec.heads, -1)).split([spec.plain_size, spec.rotary_size], dim=-1)
        latent_TC, k_rotary = self.kv_a_proj_with_mqa(x_TD).split([spec.kv_rank, spec.rotary_size], dim=-1)
        q_rotary, k_rotary = (rotate(x, cos, sin, adjacent=True) for x in (q_rotary, k_rotary[:, None]))
        return q_plain, q_rotary, self.kv_a_layernorm(latent_TC), k_rotary
