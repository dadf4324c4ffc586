"""Linear recurrences over the documents of one packed row.

T tokens, G key heads, H value heads, K key size, V value size, W channels, P taps.
"""

import torch
from torch import Tensor


def convolve(x_TW: Tensor, weight_WP: Tensor, before: Tensor) -> Tensor:
    padded = torch.cat([before, x_TW]).float()
    return (padded.unfold(0, weight_WP.shape[1], 1) * weight_WP.float()).sum(dim=-1)


def scan(
    q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, decay_TH: Tensor, beta_TH: Tensor | None, state_HKV: Tensor
) -> tuple[Tensor, Tensor]:
    q_THK, k_THK = (x.repeat_interleave(v_THV.shape[1] // x.shape[1], dim=1) for x in (q_TGK, k_TGK))
    outputs = []
    for t, u_HV in enumerate(v_THV):
        state_HKV = state_HKV * decay_TH[t].exp()[:, None, None]
        if beta_TH is not None:
            u_HV = beta_TH[t, :, None] * (u_HV - torch.einsum("hk,hkv->hv", k_THK[t], state_HKV))
        state_HKV = state_HKV + k_THK[t, :, :, None] * u_HV[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q_THK[t], state_HKV))
    return torch.stack(outputs), state_HKV
