"""Tokenizers and chat templates, read from a model's files."""
