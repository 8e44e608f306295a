"""Sharding the model with FSDP2, and the Lightning strategy for ranks that have already met."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.pytorch.strategies import (
    DDPStrategy,
    ModelParallelStrategy,
    ParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from sft_app.config.training import TrainerConfig
from sft_app.distributed.placement import Placement
from sft_app.distributed.ranks import Ranks
from sft_app.model.loading import decoder_layers
from sft_app.model.packed_lm import PackedLM
from sft_app.model.precision import compute_dtype

SHARDED = ("fsdp", "hsdp")


def strategy_name(trainer: TrainerConfig, world_size: int) -> str:
    if world_size == 1:
        return "single"
    return "ddp" if trainer.strategy == "auto" else trainer.strategy


def shard(model: PackedLM, trainer: TrainerConfig, ranks: Ranks, precision: str) -> None:
    """One FSDP group per decoder layer. The root's group holds the embeddings and the head, which may be tied."""
    size = (trainer.shard_size or ranks.placement.ranks_per_node) if trainer.strategy == "hsdp" else ranks.world_size
    if size == ranks.world_size:
        mesh = init_device_mesh(ranks.device.type, (size,))
    else:
        shape = (ranks.world_size // size, size)
        mesh = init_device_mesh(ranks.device.type, shape, mesh_dim_names=("replicate", "shard"))
        for group in mesh.get_all_groups():  # they do not inherit the default group's
            group.set_timeout(timedelta(minutes=trainer.timeout_minutes))
    policy = MixedPrecisionPolicy(
        param_dtype=compute_dtype(precision), reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    for layer in decoder_layers(model.model):
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


@torch.no_grad()
def fill_from_first_rank(model: nn.Module, weights: dict[str, torch.Tensor], device: torch.device) -> None:
    """Send rank 0's `weights` one tensor at a time, freeing each, so that no other rank ever holds the whole model."""
    for name, target in named_tensors(model).items():
        if dist.get_rank() == 0:
            whole = weights.pop(name).detach().to(device, target.dtype).contiguous()
        else:
            whole = torch.empty(target.shape, dtype=target.dtype, device=device)
        dist.broadcast(whole, src=0)
        if isinstance(target, DTensor):
            whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
        target.copy_(whole)


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward pass leaves the root's gathered copies in place of its parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def gradient_sync(strategy: Strategy, model: nn.Module, *, enabled: bool) -> Iterator[None]:
    """Leave the all-reduce to a step's last micro-batch.

    FSDP still reduce-scatters every micro-batch: skipping that would hold unsharded gradients.
    """
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(enabled)
    if isinstance(strategy, DDPStrategy) and not enabled:
        with strategy.block_backward_sync():
            yield
    else:
        yield


class JoinedEnvironment(ClusterEnvironment):
    """Tells Lightning where this rank stands, so that it starts no process and reads no launcher's variables."""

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


class _AlreadySharded(ModelParallelStrategy):
    def setup_environment(self) -> None:
        """Leaves out Lightning's own mesh, whose communicators would take GPU memory and serve nothing."""
        ParallelStrategy.setup_environment(self)
        self._setup_distributed()


def lightning_strategy(name: str, ranks: Ranks) -> Strategy:
    if name == "single":
        return SingleDeviceStrategy(ranks.device)
    strategy: DDPStrategy | ModelParallelStrategy
    if name in SHARDED:
        strategy = _AlreadySharded(data_parallel_size=ranks.world_size, tensor_parallel_size=1)
    else:
        # An expert may get no token. Looking for unused parameters also stops DDP from regrouping its buckets after
        # the first step, which would make a resumed run add up its gradients in another order.
        strategy = DDPStrategy(find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True)
    # Lightning indexes this by local rank, and under srun a rank may see only its own GPU.
    strategy.parallel_devices = [ranks.device] * ranks.placement.ranks_per_node
    return strategy
