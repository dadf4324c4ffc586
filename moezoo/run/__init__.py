"""A run's folder: its checkpoints, metrics, result and report."""
