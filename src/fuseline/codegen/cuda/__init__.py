"""The back end for NVIDIA GPUs: Triton generators for the kernels that have no convolution."""
