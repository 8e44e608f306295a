"""Connects a `Run` to Lightning's loop. No other folder imports Lightning."""
