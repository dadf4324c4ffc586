"""Run on ranks: some recipes, and then the first again, with the weights' file changed for the last rank at step 2."""

import json
import os
import sys
from unittest.mock import patch

import moezoo

recipes = json.loads(sys.argv[1])
for name, overrides in recipes:
    moezoo.finetune(moezoo.Recipe.load(name, overrides=overrides))


def spoil(line):
    if os.environ["RANK"] == "1":
        patch("moezoo.hf.files.StreamedFile._version_now", lambda _: None).start()


name, overrides = recipes[0]
try:
    moezoo.finetune(moezoo.Recipe.load(name, overrides=overrides | {"output.dir": "spoiled"}), on_step=spoil)
except moezoo.MoezooError as error:
    print(error, flush=True)
