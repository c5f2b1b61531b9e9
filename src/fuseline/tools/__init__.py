"""Whatever runs a model in order to measure it."""
