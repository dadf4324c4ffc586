"""The parts of bench.py and gpu_check.py."""
