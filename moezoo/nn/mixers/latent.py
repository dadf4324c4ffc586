"""DeepSeek's latent attention.  T tokens, D hidden size, H heads, S head size, V value size, C a latent's size."""

from functools import partial

import torch
from torch import Tensor

from moezoo.nn.linear import Linear, RMSNorm, project_all
from moezoo.nn.mixers.attention import Attention
from moezoo.nn.sublayer import Cache, Call, Conditions, Context, Memory, Room
from moezoo.ops.attention import Attend
from moezoo.ops.gemm import gemm_dtype, matmul
from moezoo.ops.rotary import rotate
from moezoo.spec import LatentSpec, ModelSpec

LATENT_NORM_EPS = 1e-6  # fixed by DeepSeek's code, whatever the config says


class LatentAttention(Attention):
    """Keys and values expand from one small latent. Position enters by a rotated key that all heads share."""

    spec: LatentSpec

    def __init__(self, model: ModelSpec, spec: LatentSpec) -> None:
        super().__init__(model.rotary)
        self.spec, hidden = spec, model.hidden_size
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

    def prepare(self, context: Context) -> Call:
        if not context.decoding:
            return super().prepare(context)
        over_latents = partial(self._over_latents, self.attend(context), *context.decoding.caches[self].fixed)
        return Call((*self.tables(context), False), over_latents)

    def begin(self, x_TD: Tensor, cos: Tensor, sin: Tensor, expand: bool = True) -> tuple[Tensor, ...]:
        spec = self.spec
        q, kv = project_all(x_TD, self.q_proj if spec.query_rank is None else self.q_a_proj, self.kv_a_proj_with_mqa)
        q = q if spec.query_rank is None else self.q_b_proj(self.q_a_layernorm(q))
        q_plain, q_rotary = q.unflatten(-1, (spec.heads, -1)).split([spec.plain_size, spec.rotary_size], dim=-1)
        latent_TC, k_rotary = kv.split([spec.kv_rank, spec.rotary_size], dim=-1)
        q_rotary, k_rotary = (rotate(x, cos, sin, adjacent=True) for x in (q_rotary, k_rotary[:, None]))
        latent_TC = self.kv_a_layernorm(latent_TC)
        if not expand:
            return q_plain, q_rotary, torch.cat([latent_TC[:, None], k_rotary], dim=-1)
        k_plain, v_THV = self._expand(latent_TC)
        k_THS = torch.cat([k_plain, k_rotary.expand(-1, spec.heads, -1)], dim=-1)
        return torch.cat([q_plain, q_rotary], dim=-1), k_THS, v_THV.contiguous()

    def new_cache(self, room: Room) -> Cache:
        """Holds only the latents. Their expansion moves to the queries for keys, and to the output for values.

        Expanding the identity gives those two matrices, with any LoRA in them.
        """
        key, value = self._expand(torch.eye(self.spec.kv_rank, device=room.device))
        dtype = gemm_dtype(room.dtype, room.device.type)
        key_HSC, value_HCV = (x.to(dtype).contiguous() for x in (key.permute(1, 2, 0), value.transpose(0, 1)))
        return Cache((self._slots(room, (1, self.spec.kv_rank + self.spec.rotary_size)),), (key_HSC, value_HCV))

    def memory(self, conditions: Conditions) -> Memory:
        around_norm = 2 * conditions.itemsize + self.kv_a_layernorm.saved_bytes(conditions)
        return Memory(
            super().memory(conditions).saved + around_norm * (self.spec.kv_rank + (self.spec.query_rank or 0))
        )

    def _expand(self, latent_TC: Tensor) -> list[Tensor]:
        expanded = self.kv_b_proj(latent_TC).unflatten(-1, (self.spec.heads, -1))
        return expanded.split([self.spec.plain_size, self.spec.value_size], dim=-1)

    def _over_latents(
        self, attend: Attend, key_HSC: Tensor, value_HCV: Tensor, q_plain: Tensor, q_rotary: Tensor, latents: Tensor
    ) -> tuple[tuple[Tensor], None]:
        q_THC = matmul(q_plain.transpose(0, 1), key_HSC).transpose(0, 1)
        mixed = attend(torch.cat([q_THC, q_rotary], dim=-1), latents, latents, self.spec.scale)
        return (matmul(mixed[..., : self.spec.kv_rank].transpose(0, 1), value_HCV).transpose(0, 1),), None
