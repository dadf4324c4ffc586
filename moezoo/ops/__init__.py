"""Functions on plain tensors. `reference` holds the slow, obvious form of each."""
