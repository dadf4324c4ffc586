"""Reads and writes Hugging Face's files."""
