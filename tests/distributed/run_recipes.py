"""Run on each rank: several recipes in one start. The argument is a JSON list of [recipe, overrides].

With the override "from", a run goes on from a copy of that run, taken back to step 2.
"""

import json
import sys
from functools import partial
from pathlib import Path

import moezoo
from moezoo.parallel.world import joined
from moezoo.ranks import on_first_rank
from tests.runs import rewind

for recipe, overrides in json.loads(sys.argv[1]):
    if earlier := overrides.pop("from", None):
        with joined("cpu"):
            on_first_rank(partial(rewind, Path(earlier), 2, Path(overrides["output.dir"])))
    moezoo.finetune(moezoo.Recipe.load(recipe, overrides=overrides), resume=True)
