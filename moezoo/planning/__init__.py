"""Whether a recipe fits a machine, and the fastest settings that do. It needs a config, and no weights or devices."""

GPU_TOKENS, CPU_TOKENS = 4096, 2048  # in the usual micro-batch
