"""Compiles FlexAttention for a card, which refuses a kernel that needs more shared memory than it has.

Arguments: a card, a compute capability to give it, and heads as DTYPE,KEY_SIZE,VALUE_SIZE. Prints each kernel's KiB.
"""

import json
import sys
from pathlib import Path

from no_gpu.cards import CARDS
from no_gpu.driver import Driver, build

build(CARDS[sys.argv[1]]._replace(capability=int(sys.argv[2])), Path.cwd(), holds_values=False)
Driver(Path.cwd(), Path.cwd() / "cache")

import torch  # noqa: E402  # it must find the stand-in loaded

from moezoo.kernels import attention  # noqa: E402

seen = set()
for head in sys.argv[3:]:
    dtype, *sizes = head.split(",")
    shapes = [(384, 4, int(sizes[0])), *((384, 2, int(size)) for size in sizes)]
    inputs = [torch.zeros(shape, device="cuda", dtype=getattr(torch, dtype), requires_grad=True) for shape in shapes]
    attention.Flex(torch.arange(384, device="cuda"), None)(*inputs, 0.1).sum().backward()
    kernels = set(Path("cache/triton").glob("*/triton_tem*.json")) - seen
    print(head, json.dumps(sorted(json.loads(each.read_text())["shared"] // 2**10 for each in kernels)), flush=True)
    seen |= kernels
