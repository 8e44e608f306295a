"""Lightning's strategy, cluster environment and precision plug-in for a job."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import (
    DDPStrategy,
    ModelParallelStrategy,
    ParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)
from torch import nn
from torch.distributed.fsdp import FSDPModule

from sft_app.config.training import TrainerConfig
from sft_app.distributed.parallel import SHARDED
from sft_app.distributed.placement import Placement
from sft_app.distributed.ranks import Ranks, backend_for, joined_ranks, open_group_of_one

# An expert may get no token. Looking for unused parameters also stops DDP from regrouping its buckets after the first
# step, which would make a resumed run add up its gradients in another order.
DDP_OPTIONS: dict[str, Any] = {
    "find_unused_parameters": True,
    "broadcast_buffers": False,
    "gradient_as_bucket_view": True,
}
_RANKS: WeakKeyDictionary[Trainer, Ranks] = WeakKeyDictionary()


class ModelPrecision(Precision):
    """Only names the precision. The model applies autocast itself, and the module scales an fp16 loss."""

    def __init__(self, precision: str) -> None:
        self.precision = precision  # type: ignore[assignment]


class ShardedStrategy(ModelParallelStrategy):
    """FSDP2 or HSDP, which `SftModule.configure_model` applies on a mesh of its own."""

    def __init__(self, sharding: str, timeout: timedelta, *, offloads: bool = False) -> None:
        super().__init__(timeout=timeout)
        self.sharding, self._offloads = sharding, offloads

    def setup_environment(self) -> None:
        """Leaves out Lightning's mesh, whose communicators would take GPU memory and serve nothing."""
        ParallelStrategy.setup_environment(self)
        self._process_group_backend = backend_for(self.root_device, offloads=self._offloads)
        open_group_of_one(self.world_size, self.root_device)
        self._setup_distributed()

    def model_to_device(self) -> None:
        """The shards are in their places, which may be on the host."""


class AutoStrategy(DDPStrategy):
    """`trainer=auto` on several ranks: DDP, until the memory estimate asks for sharding."""


def switch_to_sharding(trainer: Trainer, sharding: str) -> None:
    """Lightning wants a strategy before the data and the model are known. Until `configure_model`, both act alike."""
    auto = trainer.strategy
    assert isinstance(auto, AutoStrategy)
    assert auto._timeout
    sharded = ShardedStrategy(sharding, auto._timeout)
    sharded.num_nodes, sharded._launcher = auto.num_nodes, auto.launcher
    for name in ("accelerator", "parallel_devices", "cluster_environment", "precision_plugin"):
        setattr(sharded, name, getattr(auto, name))
    sharded.connect(trainer.lightning_module)
    trainer._accelerator_connector.strategy = sharded


class PlacedEnvironment(ClusterEnvironment):
    """For a rank that has been started already, so that Lightning starts no process and requeues no job."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return self._placement.address

    @property
    def main_port(self) -> int:
        return self._placement.port

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._placement.world_size

    def global_rank(self) -> int:
        return self._placement.rank

    def local_rank(self) -> int:
        return self._placement.local_rank

    def node_rank(self) -> int:
        return self._placement.rank // self._placement.ranks_per_node

    def set_world_size(self, size: int) -> None: ...

    def set_global_rank(self, rank: int) -> None: ...


def lightning_strategy(name: str, options: TrainerConfig, devices: list[torch.device]) -> Strategy:
    """`devices` has one entry for each rank of this node."""
    if name == "single":
        return SingleDeviceStrategy(devices[0])
    timeout = timedelta(minutes=options.timeout_minutes)
    ddp = AutoStrategy if options.strategy == "auto" else DDPStrategy
    strategy = (
        ShardedStrategy(name, timeout, offloads=options.cpu_offload)
        if name in SHARDED
        else ddp(timeout=timeout, **DDP_OPTIONS)
    )
    strategy.parallel_devices = devices
    return strategy


def ranks_of(trainer: Trainer) -> Ranks:
    """Once Lightning has set up its process group. Every rank has to make the first call."""
    if trainer not in _RANKS:
        per_node = trainer.world_size // trainer.num_nodes
        placement = Placement("lightning", trainer.global_rank, trainer.local_rank, per_node, trainer.num_nodes)
        timeout = getattr(trainer.strategy, "_timeout", None)
        _RANKS[trainer] = joined_ranks() or Ranks(placement, trainer.strategy.root_device).with_host_groups(timeout)
    return _RANKS[trainer]


@contextmanager
def gradient_sync(strategy: Strategy, model: nn.Module, *, enabled: bool, keep_gathered: bool) -> Iterator[None]:
    """Leave the all-reduce to a step's last micro-batch, and with `keep_gathered` the freeing of gathered weights.

    FSDP still reduce-scatters every micro-batch: skipping that would hold unsharded gradients.
    """
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(enabled)
        model.set_reshard_after_backward(enabled or not keep_gathered)
    if isinstance(strategy, DDPStrategy) and not enabled:
        with strategy.block_backward_sync():
            yield
    else:
        yield
