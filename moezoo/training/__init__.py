"""The trainer. `setup` turns a recipe into a job, and `loop` runs it."""
