"""From a kernel description to code."""
