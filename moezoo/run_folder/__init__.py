"""Writes what a run leaves in its folder: its recipe, metrics, report and result."""
