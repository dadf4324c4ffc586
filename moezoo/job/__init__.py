"""Turns a recipe into a job: a model, its plan and its steps, with everything checked."""
