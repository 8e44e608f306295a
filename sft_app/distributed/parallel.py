"""Sharding the model with FSDP2."""

from datetime import timedelta
from itertools import chain, pairwise

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from sft_app.config.training import TrainerConfig
from sft_app.distributed.ranks import Ranks
from sft_app.model.loading import decoder_layers
from sft_app.model.packed_lm import PackedLM
from sft_app.model.precision import compute_dtype

SHARDED = ("fsdp", "hsdp")


def strategy_name(trainer: TrainerConfig, world_size: int) -> str:
    if world_size == 1:
        return "single"
    return "ddp" if trainer.strategy == "auto" else trainer.strategy


def shard(model: PackedLM, strategy: str, trainer: TrainerConfig, ranks: Ranks, precision: str) -> None:
    """One FSDP group per decoder layer. The root's group holds the embeddings and the head, which may be tied."""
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
    layers = [fully_shard(layer, mesh=mesh, mp_policy=policy) for layer in decoder_layers(model.model)]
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
def fill_from_rank_zero(model: nn.Module, weights: dict[str, torch.Tensor], device: torch.device) -> None:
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
