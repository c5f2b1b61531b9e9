"""Concept whitening."""
