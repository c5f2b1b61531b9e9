"""Runs somebody's program unchanged, with its networks compiled. Nothing here imports PyTorch."""
