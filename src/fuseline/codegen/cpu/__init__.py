"""LLVM generators, and the way from their text to machine code."""
