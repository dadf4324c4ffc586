"""Finds what is slow or broken: `moezoo doctor` and `train --profile`."""
