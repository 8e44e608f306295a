"""A training run, with no Lightning in it. `run.py` tells its life from top to bottom."""
