"""The CPU back end: LLVM generators, the code cache, memory and launches."""
