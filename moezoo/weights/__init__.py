"""Converts between files in the Hugging Face formats and the parameters of a decoder."""
