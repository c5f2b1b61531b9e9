"""From a model to our IR, and from its framework's tensors to plain buffers."""
