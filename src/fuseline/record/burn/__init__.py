"""Reads and writes the records of the Rust framework Burn, from 0.11 to 0.22."""

from fuseline.record.burn.interchange import load, save

__all__ = ["load", "save"]
