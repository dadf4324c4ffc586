"""Functions of plain tensors, which know of no module."""
