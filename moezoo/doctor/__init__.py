"""Finds what is slow: `moezoo doctor` and `train --profile`."""
