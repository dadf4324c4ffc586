"""The parts of scripts/gpu_check.py, and what runs them. docs/gpu-check.md is the manual."""
