"""Run on each rank: several recipes in one start. The argument is a JSON list of [recipe, overrides].

With the override "from", a run goes on from a copy of that run, taken back to step 2.
With "gathers", the model must be whole while it samples, or has no room to be.
With "scripted", the model writes the turns of tests/agents.py.
With "loss", that function of torch is the caller's loss.
"""

import json
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import moezoo
from moezoo.distributed.sync import on_rank_zero
from moezoo.distributed.world import joined
from moezoo.inference.cache import Lockstep
from moezoo.plan.search import Plan
from tests.agents import scripted
from tests.runs import rewind


@contextmanager
def sampling(gathers):
    room = nullcontext() if gathers else patch.object(Plan, "gathers_once", False)
    with room, patch.object(Lockstep, "finish", autospec=True, side_effect=Lockstep.finish) as finish:
        yield
    assert {call.args[0].is_sharded for call in finish.call_args_list} == {not gathers}


for recipe, overrides in json.loads(sys.argv[1]):
    if earlier := overrides.pop("from", None):
        with joined("cpu"):
            on_rank_zero(partial(rewind, Path(earlier), 2, Path(overrides["output.dir"])))
    loss = getattr(torch, overrides.pop("loss", ""), None)
    turns = scripted(overrides["model.name"]) if overrides.pop("scripted", False) else nullcontext()
    with turns, nullcontext() if (gathers := overrides.pop("gathers", None)) is None else sampling(gathers):
        moezoo.finetune(moezoo.Recipe.load(recipe, overrides=overrides), resume=True, loss=loss)
