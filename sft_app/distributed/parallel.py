"""Sharding the model with FSDP2."""

from collections.abc import Callable
from datetime import timedelta
from itertools import chain, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from sft_app.config import Config
from sft_app.config.training import TrainerConfig
from sft_app.distributed.experts import divide_experts
from sft_app.distributed.ranks import Ranks
from sft_app.model.packed_lm import PackedLM
from sft_app.model.parts import decoder_layers, plain_name
from sft_app.model.precision import compute_dtype
from sft_app.model.weights.streaming import Take

SHARDED = ("fsdp", "hsdp")


def strategy_name(trainer: TrainerConfig, world_size: int) -> str:
    if world_size == 1:
        return "single"
    return "ddp" if trainer.strategy == "auto" else trainer.strategy


def shard(model: PackedLM, strategy: str, config: Config, ranks: Ranks, precision: str) -> None:
    """One FSDP group per decoder layer. The root's group holds the embeddings and the head, which may be tied."""
    trainer = config.trainer
    size = (trainer.shard_size or ranks.placement.ranks_per_node) if strategy == "hsdp" else ranks.world_size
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
    # Other optimizers, such as torchao's, lay out their state for shards of the first dimension.
    by_rows = divide_experts(model.model, size) if config.optimizer._target_.startswith("torch.optim.") else set()
    options: dict[str, Any] = {"shard_placement_fn": lambda weight: Shard(1) if weight in by_rows else None}
    layers = [fully_shard(layer, mesh=mesh, mp_policy=policy, **options) for layer in decoder_layers(model.model)]
    root = fully_shard(model, mesh=mesh, mp_policy=policy)
    # FSDP does this by itself in the backward pass. In the forward pass it relies on the host being ahead.
    for earlier, later in pairwise([root, *layers]):
        earlier.set_modules_to_forward_prefetch([later])


def keep_gathered(model: nn.Module, keep: bool) -> None:
    """Whether each layer's weights stay whole from its forward pass to its backward pass."""
    for module in model.modules():
        if isinstance(module, FSDPModule) and module is not model:
            module.set_reshard_after_forward(not keep, recurse=False)


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


@torch.no_grad()
def fill_from_rank_zero(model: nn.Module, load: Callable[[Take], nn.Module], ranks: Ranks) -> None:
    """Rank 0 calls `load`, and sends each matrix to the shards as it is read. So no process holds the whole model."""
    unfilled = named_tensors(model)
    # A matrix is read before peft wraps its layer, which changes its name.
    wrapped = {plain_name(name): name for name in unfilled}

    def fill(name: str, whole: torch.Tensor | None = None) -> None:
        target = unfilled.pop(name)
        received = torch.zeros(target.shape, dtype=target.dtype, device=ranks.device)
        if whole is not None:
            received[tuple(map(slice, whole.shape))] = whole  # experts may be padded
            ranks.gather(name, long_timeout=True)
        dist.broadcast(received, src=0)
        if isinstance(target, DTensor):
            received = distribute_tensor(received, target.device_mesh, target.placements, src_data_rank=None).to_local()
        (target.to_local() if isinstance(target, DTensor) else target).copy_(received)

    def send_all() -> None:
        try:
            for name, whole in named_tensors(load(lambda name, whole: fill(wrapped[name], whole))).items():
                if name in unfilled:
                    fill(name, whole)
        finally:
            ranks.gather("", long_timeout=True)

    def receive_all() -> None:
        while name := ranks.gather("", long_timeout=True)[0]:
            fill(name)

    ranks.on_all_ranks(send_all if ranks.rank == 0 else receive_all)
    assert not unfilled, list(unfilled)


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward pass leaves the root's gathered copies in place of its parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
