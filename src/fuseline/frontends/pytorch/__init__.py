"""The way in from PyTorch: capture, ATen to IR, and fallbacks."""
