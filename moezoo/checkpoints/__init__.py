"""The resumable state of a run. docs/checkpoints.md gives the format."""
