"""The work of `verify`, `trace`, `evaluate`, `compare` and `chat`. Each returns data, which `report` shows."""
