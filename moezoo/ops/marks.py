"""Names the parts of a step for `train --profile`."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.profiler import record_function

EXPERTS, ATTENTION, LOSS, OPTIMIZER, COMMUNICATION, DATA, REST = PARTS = (
    "experts",
    "attention",
    "loss",
    "optimizer",
    "communication",
    "waiting for data",
    "the rest",
)
STEP = "step"
MARK = "moezoo: "  # begins the name of each range in a trace


def marked(part: str) -> AbstractContextManager[object]:
    return nullcontext() if torch.compiler.is_compiling() else record_function(MARK + part)
