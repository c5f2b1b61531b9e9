"""The data that the compiler's stages hand to each other. It knows neither FX nor LLVM."""
