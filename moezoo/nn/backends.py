"""Picks the expert GEMMs and the attention for a device, and proves them on a small input before their first use.

T tokens, E experts, K experts per token.
"""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from moezoo.console import warn
from moezoo.errors import ResourceError
from moezoo.experts import by_token, reference, routed_experts
from moezoo.experts.rows import Projection, Stack, with_room
from moezoo.kernels import attention, sparse
from moezoo.kernels.activations import ACTIVATIONS
from moezoo.kernels.compile import Compiler, cause_of, missing_compiler
from moezoo.kernels.gemm import card_of
from moezoo.kernels.tree import Tree
from moezoo.nn.batch import Context
from moezoo.spec import HeadShapes, MoeSpec

_TOLERANCE = 0.05  # relative; rounding to 16 bits gives a fifth of this, and a faulty kernel far more
_winners: dict[tuple[torch.device, torch.dtype, int, MoeSpec, int], str] = {}


def backends(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """Lists the expert backends that suit a device, best first."""
    if device.type == "cpu":
        return "fused", "bmm"
    native = device.type == "meta" or ((card := card_of(device)) and card.has_grouped_gemm)
    return ("grouped", "bmm", "fused") if native and dtype == torch.bfloat16 else ("bmm", "fused")


def pick_experts(
    device: torch.device,
    dtype: torch.dtype,
    hidden: int,
    spec: MoeSpec,
    tokens: int,
    rank: int,
    kept: str = "",
    compiles_rounding: bool = False,
) -> str:
    """Returns the best backend that works. If that is bmm, the first training pass times it against `fused`.

    `rank` is that of the experts' LoRA, or 0: it triples the GEMMs that the loop launches. `kept` is the winner
    of an earlier timing, which stands in for a new one. Rounding to 8 bits pays on a CPU only if it is compiled,
    which it cannot be inside `fused`.
    """
    candidates = backends(device, dtype)
    if device.type == "meta":
        return candidates[0]
    if compiles_rounding and device.type == "cpu" and experts_work("bmm", device, dtype):
        return "bmm"
    best = next((name for name in candidates if experts_work(name, device, dtype)), None)
    if best is None:
        raise ResourceError(f"No way to run experts works on {device} in {dtype}. Update torch and the driver.")
    if best == "bmm" and kept in ("bmm", "fused") and experts_work(kept, device, dtype):
        return kept
    key = (device, dtype, hidden, spec, rank)
    if best == "bmm" and key not in _winners and torch.is_grad_enabled() and experts_work("fused", device, dtype):
        _winners[key] = min(("bmm", "fused"), key=partial(_seconds, device, dtype, hidden, spec, tokens, rank))
    return _winners.get(key, best) if best == "bmm" else best


@cache
def experts_work(backend: str, device: torch.device, dtype: torch.dtype, *, folded: bool = False) -> bool:
    """If `folded`, the stacks have room for LoRA's factors, at a rank that goes by token and at one that does not."""
    sizes = [(75, 8), (300, 104)] if folded else [(75, 4)]  # a rank of 4 needs padding
    return all(_experts_work(backend, device, dtype, tokens, rank, folded) for tokens, rank in sizes)


def _experts_work(backend: str, device: torch.device, dtype: torch.dtype, tokens: int, rank: int, folded: bool) -> bool:
    draw, spare = torch.Generator().manual_seed(0), by_token.room_beside(5, rank, rank, 2, dtype.itemsize)
    shapes = [(5, 48, 64), (5, rank, 64), (5, 48, rank), (5, 64, 24), (5, rank, 24), (5, 64, rank)]
    experts_TK = 1 + torch.rand(tokens, 4, generator=draw, device="cpu").topk(2).indices  # the first stays idle

    def run(function: Callable[..., Tensor], x: Tensor, weights: Tensor, *stack: Tensor) -> Tensor:
        first, down = (with_room(stack[0], *spare[0]), with_room(stack[3], *spare[1])) if folded else stack[::3]
        up_b, down_b = (each * min(1, 8 / rank) for each in stack[2::3])  # or float16 would overflow
        projections = Projection(first, stack[1], up_b), Projection(down, stack[4], down_b)
        return function(x, weights, experts_TK.to(x.device), Stack(*projections))

    fast, slow = partial(run, partial(routed_experts, backend=backend)), partial(run, reference.routed_experts)
    name = f"The {backend} backend for experts" + " with LoRA folded into its GEMMs" * folded
    return _agrees(name, fast, slow, [(tokens, 64), (tokens, 2), *shapes], device, dtype)


def pick_flex(device: torch.device, dtype: torch.dtype, heads: HeadShapes, scale: float, sinks: bool = False) -> bool:
    suits = device.type == "cuda" and attention.suits_flex(heads)
    return suits and not missing_compiler(device.type) and flex_works(device, dtype, heads, scale, sinks)


@cache
def flex_works(device: torch.device, dtype: torch.dtype, heads: HeadShapes, scale: float, sinks: bool = False) -> bool:
    positions_T = torch.cat([torch.arange(length, device="cpu") for length in (290, 3, 41)])  # so one block is whole
    return _agrees(
        "FlexAttention",
        lambda q, k, v, *rest: attention.Flex(positions_T.to(device), 270)(q, k, v, scale, *rest),
        lambda q, k, v, *rest: reference.attention(q, k, v, scale, positions_T, 270, *rest),
        [(len(positions_T), *head) for head in heads] + sinks * [heads[0][:1]],
        device,
        dtype,
    )


def pick_sparse(context: Context, compiled: sparse.Compiled) -> sparse.Compiled:
    """Returns how sparse attention runs. Compiling it pays only on a GPU, where it fuses the gathers."""
    may_fuse = context.device.type == "cuda" and not context.decoding and compiled is not sparse.uncompiled
    return compiled if may_fuse and fused_gathers_work(context.device, context.dtype) else sparse.uncompiled


@cache
def fused_gathers_work(device: torch.device, dtype: torch.dtype) -> bool:
    places_TK = torch.randint(-20, 90, (40, 100), generator=torch.Generator().manual_seed(0), device="cpu")

    def run(compiled: sparse.Compiled, q: Tensor, *rest: Tensor) -> Tensor:
        return sparse.attend(sparse.Seen(places_TK.to(q.device).__getitem__, 0.5, 48, compiled), q, *rest)

    fast, slow = partial(run, Compiler().once), partial(run, sparse.uncompiled)
    return _agrees("Fused sparse attention", fast, slow, [(40, 24, 64), (90, 2, 96), (12,)], device, dtype)


def sdpa_works(device: torch.device, dtype: torch.dtype, heads: HeadShapes, scale: float) -> bool:
    positions_T = torch.cat([torch.arange(length, device="cpu") for length in (90, 3, 41)])
    return _agrees(
        "SDPA",
        lambda q, k, v: attention.without_flex(Tree.flat((90, 3, 41)), 70)(q, k, v, scale),
        lambda q, k, v: reference.attention(q, k, v, scale, positions_T, 70),
        [(len(positions_T), *head) for head in heads],
        device,
        dtype,
    )


def _agrees(
    name: str,
    fast: Callable[..., Tensor],
    slow: Callable[..., Tensor],
    shapes: Sequence[tuple[int, ...]],
    device: torch.device,
    dtype: torch.dtype,
) -> bool:
    """Checks the output and gradients on the device against the reference's, in float32 on the CPU."""

    def results(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
        out = function(*(x.requires_grad_() for x in inputs))
        return [x.detach().float().cpu() for x in (out, *torch.autograd.grad(out.float().square().sum(), inputs))]

    with torch.inference_mode(False), torch.enable_grad():
        draw = torch.Generator().manual_seed(0)
        inputs = [(0.3 * torch.randn(shape, generator=draw, device="cpu")).to(dtype) for shape in shapes]
        expected = results(slow, [x.to(torch.float32, copy=True) for x in inputs])
        try:
            actual = results(fast, [x.to(device) for x in inputs])
            if all((a - e).norm() <= _TOLERANCE * e.norm() for a, e in zip(actual, expected, strict=True)):
                return True
            fault = "gives wrong results"
        except Exception as error:  # whatever a kernel or its compiler raises
            fault = f"fails ({cause_of(error)})"
    warn(f"{name} {fault} on {device}, so the next best path is used.", any_rank=True)
    return False


def _seconds(
    device: torch.device, dtype: torch.dtype, hidden: int, spec: MoeSpec, tokens: int, rank: int, backend: str
) -> float:
    """Times one forward and backward pass of a few experts at their true size, with a trained model's uneven load."""
    top_k = spec.router.top_k
    experts = min(spec.router.experts, 16)
    rows = max(1, tokens * top_k * experts // spec.router.experts)
    experts_TK = (torch.linspace(0, 0.999, rows, device=device) ** 1.6 * experts).long()[:, None]
    full = partial(torch.full, fill_value=0.01, device=device, dtype=dtype)

    def projection(outputs: int, inputs: int) -> Projection:
        factors = (full((experts, *shape), requires_grad=True) for shape in ((rank, inputs), (outputs, rank)))
        return Projection(full((experts, outputs, inputs), requires_grad=not rank), *(factors if rank else ()))

    gate_up = projection(ACTIVATIONS[spec.activation].inputs * spec.width, hidden)
    stack = Stack(gate_up, projection(hidden, spec.width), spec.activation)
    x = full((rows, hidden)).requires_grad_()
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        out = routed_experts(x, full((rows, 1)), experts_TK, stack, backend=backend)
        torch.autograd.grad(out, x, out)[0][0, 0].item()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
