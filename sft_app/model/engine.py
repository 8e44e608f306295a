"""What a model and its checks need of an engine, such as DeepSpeed's, that takes each gradient as it is made."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


class Engine(Protocol):
    """Every rank has to make the same calls."""

    mesh: DeviceMesh
    partitions_weights: bool

    def drain_gradients(self, take: Callable[[Tensor], None] = ...) -> bool:
        """Drops the gradient, and returns whether there was one. If it is finite, `take` sees this rank's parts."""

    def last_norm(self) -> float:
        """That of the last gradient, before clipping. A gradient whose norm is infinite was not applied."""

    def recover(self) -> bool:
        """Runs after a crash on every rank, and returns whether the engine can go on."""
