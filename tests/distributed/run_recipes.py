"""Run under torchrun: several recipes in one start. The argument is a JSON list of [recipe, overrides]."""

import json
import sys

import moezoo

for recipe, overrides in json.loads(sys.argv[1]):
    moezoo.finetune(moezoo.Recipe.load(recipe, overrides=overrides))
