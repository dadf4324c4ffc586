"""Modules, built from a spec. They see one flat row of tokens, and know nothing of families or of ranks."""
