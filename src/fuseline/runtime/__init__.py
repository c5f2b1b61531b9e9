"""Runs a program on plain buffers."""
