"""Inference engines. Forward and sampling engines share `sweep`; exact and loopy ones share `factors`."""
