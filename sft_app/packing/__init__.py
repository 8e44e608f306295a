"""Lengths to a plan to a layout. NumPy in and out; no torch, no I/O."""
