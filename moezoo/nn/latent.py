"""DeepSeek's latent attention.

T tokens, U those with any earlier ones, D hidden size, H heads, S head size, V value size, C a latent's size.
"""

from typing import ClassVar

import torch
from torch import Tensor

from moezoo.kernels.attention import Attend
from moezoo.kernels.gemm import gemm_dtype, matmul
from moezoo.nn.attention import Attention, AttentionInputs, rotate
from moezoo.nn.batch import Cache, CacheShape, Context
from moezoo.nn.linear import Linear, RMSNorm, project_all
from moezoo.spec import LatentSpec, ModelSpec


class LatentAttention(Attention):
    """Keys and values expand from one small latent. Position enters by a rotated key that all heads share."""

    PARTS: ClassVar[tuple[str, ...]] = ("queries_and_latents", "keys_and_values", "output")
    spec: LatentSpec

    def __init__(self, model: ModelSpec, spec: LatentSpec) -> None:
        super().__init__(model.rotary)
        self.spec, hidden = spec, model.hidden_size
        query_size = spec.heads * (spec.plain_size + spec.rotary_size)
        if spec.query_rank is None:
            self.q_proj = Linear(hidden, query_size)
        else:
            self.q_a_proj = Linear(hidden, spec.query_rank, spec.bias)
            self.q_a_layernorm = RMSNorm(spec.query_rank, spec.norm_eps)
            self.q_b_proj = Linear(spec.query_rank, query_size)
        self.kv_a_proj_with_mqa = Linear(hidden, spec.kv_rank + spec.rotary_size, spec.bias)
        self.kv_a_layernorm = RMSNorm(spec.kv_rank, spec.norm_eps)
        self.kv_b_proj = Linear(spec.kv_rank, spec.heads * (spec.plain_size + spec.value_size))
        self.o_proj = Linear(spec.heads * spec.value_size, hidden, spec.bias)

    def forward(self, x_TD: Tensor, inputs: AttentionInputs | None = None) -> tuple[Tensor, None]:
        inputs = inputs or self.prepare(Context.of_one_document(x_TD))
        if inputs.cache is not None:
            return self.output(self._over_latents(x_TD, inputs.rope, inputs.attend, *inputs.cache.fixed)), None
        q_THS, latent_TC, k_rotary = self.queries_and_latents(x_TD, inputs.rope)
        k_UHS, v_UHV = self.keys_and_values(*inputs.with_earlier(latent_TC, k_rotary))
        return self.output(inputs.attend(q_THS, k_UHS, v_UHV, self.spec.scale)), None

    def queries_and_latents(self, x_TD: Tensor, rope: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        q_plain, q_rotary, latent_TC, k_rotary, _ = self._project(x_TD, rope)
        return torch.cat([q_plain, q_rotary], dim=-1), latent_TC, k_rotary

    def keys_and_values(self, latent_UC: Tensor, k_rotary: Tensor) -> tuple[Tensor, Tensor]:
        k_plain, v_UHV = self._expand(latent_UC)
        return torch.cat([k_plain, k_rotary.expand(-1, self.spec.heads, -1)], dim=-1), v_UHV.contiguous()

    def output(self, heads_THV: Tensor) -> Tensor:
        return self.o_proj(heads_THV.flatten(1))

    def new_cache(self, shape: CacheShape) -> Cache:
        """Holds only the latents. Their expansion moves to the queries for keys, and to the output for values.

        Expanding the identity gives those two matrices, with any LoRA in them.
        """
        key, value = self._expand(torch.eye(self.spec.kv_rank, device=shape.device))
        dtype = gemm_dtype(shape.dtype, shape.device.type)
        key_HSC, value_HCV = (x.to(dtype).contiguous() for x in (key.permute(1, 2, 0), value.transpose(0, 1)))
        return Cache((self._slots(shape, (1, self.spec.kv_rank + self.spec.rotary_size)),), (key_HSC, value_HCV))

    def _project(self, x_TD: Tensor, rope: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        spec = self.spec
        q, kv = project_all(x_TD, self.q_proj if spec.query_rank is None else self.q_a_proj, self.kv_a_proj_with_mqa)
        query_latent = q if spec.query_rank is None else self.q_a_layernorm(q)
        q = q if spec.query_rank is None else self.q_b_proj(query_latent)
        q_plain, q_rotary = q.unflatten(-1, (spec.heads, -1)).split([spec.plain_size, spec.rotary_size], dim=-1)
        latent_TC, k_rotary = kv.split([spec.kv_rank, spec.rotary_size], dim=-1)
        q_rotary, k_rotary = (
            rotate(x, *rope, adjacent=True) if len(rope) else x for x in (q_rotary, k_rotary[:, None])
        )
        return q_plain, q_rotary, self.kv_a_layernorm(latent_TC), k_rotary, query_latent

    def _expand(self, latent_TC: Tensor) -> list[Tensor]:
        expanded = self.kv_b_proj(latent_TC).unflatten(-1, (self.spec.heads, -1))
        return expanded.split([self.spec.plain_size, self.spec.value_size], dim=-1)

    def _over_latents(
        self, x_TD: Tensor, rope: tuple[Tensor, ...], attend: Attend, key_HSC: Tensor, value_HCV: Tensor
    ) -> Tensor:
        q_plain, q_rotary, latent_TC, k_rotary, _ = self._project(x_TD, rope)
        q_THC = matmul(q_plain.transpose(0, 1), key_HSC).transpose(0, 1)
        latents = torch.cat([latent_TC[:, None], k_rotary], dim=-1)
        mixed = attend(torch.cat([q_THC, q_rotary], dim=-1), latents, latents, self.spec.scale)
        return matmul(mixed[..., : self.spec.kv_rank].transpose(0, 1), value_HCV).transpose(0, 1)
