"""Whether a recipe fits a machine, and the fastest settings that do. It needs a config, and no weights or devices."""
