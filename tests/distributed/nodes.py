"""Forked ranks that take themselves to be on several nodes."""

import os


def as_node(patch, nodes):
    """For the `fault` of `Run.train_on_ranks`. Returns this rank's node."""
    rank, per_node = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"]) // nodes
    patch.setenv("SLURM_STEP_NUM_NODES", str(nodes))
    patch.setenv("SLURM_STEP_NODELIST", "127.0.0.1")
    patch.setenv("MASTER_ADDR", "127.0.0.1")
    patch.setenv("SLURM_LOCALID", str(rank % per_node))
    return rank // per_node
