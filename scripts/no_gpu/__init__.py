"""The parts of scripts/dry_run.py, which runs the CUDA training step on a machine with no GPU."""
