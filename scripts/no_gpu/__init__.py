"""Stands in for a GPU: without values for scripts/dry_run.py, and with them for scripts/simulate.py."""
