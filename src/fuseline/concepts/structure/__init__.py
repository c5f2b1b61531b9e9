"""Learning a graph from labels, and comparing graphs."""
