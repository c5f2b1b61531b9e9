"""Passes from a graph to programs of kernels: layout, fusion, algorithm and buffers."""
