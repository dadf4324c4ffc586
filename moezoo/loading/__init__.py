"""Turns a model's name into a decoder with its weights."""
