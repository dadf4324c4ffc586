"""The training loop, and what sets it up."""
