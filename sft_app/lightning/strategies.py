"""Lightning's strategy, cluster environment and precision plug-in for a job."""

import logging
from contextlib import nullcontext
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    ModelParallelStrategy,
    ParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)

from sft_app.config.training import TrainerConfig
from sft_app.distributed.parallelism import DDP, Auto, DeepSpeed, Parallelism
from sft_app.distributed.placement import Placement
from sft_app.distributed.ranks import Ranks, backend_for, joined_ranks, open_group_of_one
from sft_app.distributed.zero import import_deepspeed
from sft_app.lightning import internals

# An expert may get no token. Looking for unused parameters also stops DDP from regrouping its buckets after the first
# step, which would make a resumed run add up its gradients in another order.
DDP_OPTIONS: dict[str, Any] = {
    "find_unused_parameters": True,
    "broadcast_buffers": False,
    "gradient_as_bucket_view": True,
}
_RANKS: WeakKeyDictionary[Trainer, Ranks] = WeakKeyDictionary()


class ModelPrecision(Precision):
    """Only names the precision. The model applies autocast itself, and the step scales an fp16 loss."""

    def __init__(self, precision: str) -> None:
        self.precision = precision  # type: ignore[assignment]


class ShardedStrategy(ModelParallelStrategy):
    """For a `Parallelism` that shards the model itself, on a mesh of its own."""

    def __init__(self, kind: type[Parallelism], timeout: timedelta | None, *, offloads: bool = False) -> None:
        super().__init__(timeout=timeout)
        self.kind, self._offloads = kind, offloads

    def setup_environment(self) -> None:
        """Leaves out Lightning's mesh, whose communicators would take GPU memory and serve nothing."""
        ParallelStrategy.setup_environment(self)
        open_group_of_one(self.world_size, self.root_device)
        internals.set_up_process_group(self, backend_for(self.root_device, offloads=self._offloads))

    def model_to_device(self) -> None:
        """The shards are in their places, which may be on the host."""


class ZeroStrategy(DeepSpeedStrategy):
    """The run has built DeepSpeed's engine by the time that Lightning would, since its checks have to run under it."""

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        import_deepspeed(device)
        super().__init__(timeout=timeout, logging_level=logging.ERROR)

    def setup_environment(self) -> None:
        """Lightning's would refuse a CPU, and open a second process group."""
        ParallelStrategy.setup_environment(self)
        open_group_of_one(self.world_size, self.root_device)
        DDPStrategy.setup_distributed(self)

    def model_sharded_context(self) -> Any:
        return nullcontext()

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator
        self.accelerator.setup(trainer)
        if trainer.state.fn == "fit":
            DDPStrategy.setup_optimizers(self, trainer)

    def teardown(self) -> None:
        """Lightning's would move the weights to the host, and so out of the engine's buffers."""
        assert self.cluster_environment
        self.cluster_environment.teardown()


class AutoStrategy(DDPStrategy):
    """`trainer=auto` on several ranks: DDP, until the memory estimate asks for sharding."""


def switch_to_sharding(trainer: Trainer, kind: type[Parallelism]) -> None:
    """Lightning wants a strategy before the data and the model are known. Until `configure_model`, both act alike."""
    auto = trainer.strategy
    assert isinstance(auto, AutoStrategy)
    sharded = ShardedStrategy(kind, internals.timeout_of(auto))
    sharded.num_nodes = auto.num_nodes
    for name in ("accelerator", "parallel_devices", "cluster_environment", "precision_plugin"):
        setattr(sharded, name, getattr(auto, name))
    sharded.connect(trainer.lightning_module)
    internals.replace_strategy(trainer, sharded)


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


def lightning_strategy(kind: type[Parallelism], options: TrainerConfig, devices: list[torch.device]) -> Strategy:
    """`devices` has one entry for each rank of this node."""
    timeout = timedelta(minutes=options.timeout_minutes)
    strategy: ParallelStrategy
    if kind is DeepSpeed:
        strategy = ZeroStrategy(devices[0], timeout)
    elif kind.is_sharded:
        strategy = ShardedStrategy(kind, timeout, offloads=options.cpu_offload)
    elif kind.is_replicated:
        strategy = (AutoStrategy if kind.is_auto else DDPStrategy)(timeout=timeout, **DDP_OPTIONS)
    else:
        return SingleDeviceStrategy(devices[0])
    strategy.parallel_devices = devices
    return strategy


def parallelism_of(trainer: Trainer) -> type[Parallelism]:
    strategy = trainer.strategy
    if isinstance(strategy, ShardedStrategy):
        return strategy.kind
    if isinstance(strategy, ZeroStrategy):
        return DeepSpeed
    return Auto if isinstance(strategy, AutoStrategy) else DDP if isinstance(strategy, DDPStrategy) else Parallelism


def ranks_of(trainer: Trainer) -> Ranks:
    """Once Lightning has set up its process group. Every rank has to make the first call."""
    if trainer not in _RANKS:
        per_node = trainer.world_size // trainer.num_nodes
        placement = Placement("lightning", trainer.global_rank, trainer.local_rank, per_node, trainer.num_nodes)
        timeout = internals.timeout_of(trainer.strategy)
        _RANKS[trainer] = joined_ranks() or Ranks(placement, trainer.strategy.root_device).with_host_groups(timeout)
    return _RANKS[trainer]
