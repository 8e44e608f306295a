"""The training loop, parallelism and checkpoints."""
