"""Run on ranks: some recipes, in the last two of which the last rank alone finds its file changed at step 2."""

import json
import os
import sys
from unittest.mock import patch

import moezoo

*whole, supervised, sampled = json.loads(sys.argv[1])
for name, overrides in whole:
    moezoo.finetune(moezoo.Recipe.load(name, overrides=overrides))


def spoil(line):
    if os.environ["RANK"] == "1":
        patch("moezoo.hf.files.StreamedFile._version_now", lambda _: None).start()


for name, overrides in (supervised, sampled):
    try:
        moezoo.finetune(moezoo.Recipe.load(name, overrides=overrides), on_step=spoil)
    except moezoo.MoezooError as error:
        print(error, flush=True)
    patch.stopall()
