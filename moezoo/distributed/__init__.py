"""Ranks, and how a model is laid out over them."""
