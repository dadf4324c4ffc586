"""Finds the settings that fit a machine."""
