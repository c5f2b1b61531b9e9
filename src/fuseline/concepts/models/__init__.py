"""Concept models. Each one only builds a network; `ConceptModel` predicts and gives the loss."""
