"""AdamW that keeps weights, gradients and both moments in bfloat16: 8 bytes a parameter where float32 takes 16."""

from typing import Any

import torch

from moezoo.ops import rounding
from moezoo.ops.compiled import compile_by_row
from moezoo.weights.shards import local_rows


class NarrowAdamW(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], *, betas: tuple[float, float], eps: float, compiled: bool) -> None:
        super().__init__(groups, {"lr": 0.0, "betas": betas, "eps": eps})
        self._update = compile_by_row(rounding.adamw) if compiled else rounding.adamw
        self.grad_scale = 1.0  # clipping, applied on the way instead of in a pass of its own

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        device = self.param_groups[0]["params"][0].device
        chunk = 2**22 if device.type == "cpu" else 2**24
        # Drawing noise for every value would cost more than the update, so each chunk reads one pool at a new place.
        noise = rounding.uniform_noise(2 * chunk, device)
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                state["step"] += 1
                together = torch.tensor(self._scalars(group, state["step"])).to(device, non_blocking=True)
                scalars = [scalar.clone() for scalar in together]
                tensors = (parameter, parameter.grad.contiguous(), state["exp_avg"], state["exp_avg_sq"])
                for parts in zip(*(local_rows(tensor)[0].view(-1).split(chunk) for tensor in tensors), strict=True):
                    start = int(torch.randint(chunk, ())) // 16 * 16
                    self._update(*(x.detach() for x in (*parts, noise[start : start + len(parts[0])])), *scalars)

    def _scalars(self, group: dict[str, Any], step: int) -> list[float]:
        (beta1, beta2), lr = group["betas"], group["lr"]
        corrections = lr / (1 - beta1**step), 1 / (1 - beta2**step)
        return [self.grad_scale, beta1, beta2, 1 - lr * group["weight_decay"], *corrections, group["eps"]]
