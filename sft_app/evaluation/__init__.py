"""Judging a run: `verify`, `trace` and `evaluate`. Each returns data, which `report` shows."""
