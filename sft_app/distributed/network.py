"""Measures the network between a job's nodes."""

import time

import torch
import torch.distributed as dist

from sft_app.distributed.ranks import Ranks

_BYTES = {"cuda": 2**28, "cpu": 2**22}
_REPEATS = 3


def measure_network(ranks: Ranks) -> float:
    """The bytes per second that pass each link of an all-reduce's ring. All ranks call this, and get the same rate."""
    values, times = torch.zeros(_BYTES[ranks.device.type] // 4, device=ranks.device), []
    for _ in range(1 + _REPEATS):  # the first one also opens the connections
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()  # waits for the device
        times.append(time.perf_counter() - started)
    return 2 * values.nbytes * (1 - 1 / ranks.world_size) / max(ranks.gather(min(times[1:])))
