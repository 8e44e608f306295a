"""Spreads each layer's experts over ranks. FSDP shards a rank's experts over the ranks that hold the same ones."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from sft_app.config import Config
from sft_app.distributed import fsdp
from sft_app.distributed.loading import from_rank_zero
from sft_app.distributed.mesh import EXPERT
from sft_app.model.packed_lm import PackedLM
from sft_app.model.spread.experts import compute_over
from sft_app.model.weights.experts import expert_blocks
from sft_app.model.weights.trainable import reads_base_weights


def spreading_obstacle(config: Config, model: Any, ways: int, shards: int) -> str | None:
    """Why `model`'s experts cannot be spread over `ways` of the `shards` ranks that hold one copy of the model."""
    if not (blocks := list(expert_blocks(model))):
        return "this model has no experts that transformers computes as a grouped product"
    if any("nf4_shapes" in vars(experts) for _, experts in blocks):
        return "4-bit experts cannot be spread"
    if shards % ways:
        return f"{ways} does not divide the {shards} rank(s) that hold a copy of the model"
    if count := next((experts.num_experts for _, experts in blocks if experts.num_experts % ways), None):
        return f"{ways} does not divide the {count} experts of a layer"
    if any(
        _sharded_dim(weight, ways, shards // ways) is None for _, experts in blocks for weight in experts.parameters()
    ):
        return f"a rank's experts do not divide evenly among the {shards // ways} ranks that would share them"
    if any(list(part.parameters()) for _, experts in blocks for part in experts.children()):
        return "its experts have weights in common"
    target, is_sharded_twice = config.optimizer._target_, shards > ways or config.trainer.cpu_offload
    if not (target.startswith("torch.optim.") or (target.startswith("torchao.optim.") and not is_sharded_twice)):
        return f"{target} cannot hold the state of experts that are divided in this way"
    if reads_base_weights(model, config):
        return "these adapters start from the base model's weights, so one rank would have to load all the experts"
    return None


def spread(model: PackedLM, mesh: DeviceMesh, config: Config) -> None:
    """`mesh` ends with the dimension of the experts. They get FSDP groups only if there is something to send."""
    assert mesh.mesh_dim_names
    ways, holders = mesh[EXPERT], mesh[mesh.mesh_dim_names[:-1]]

    def placement(weight: Tensor) -> Shard:
        return Shard(_sharded_dim(weight, ways.size(), holders.shape[-1]) or 0)

    for block, experts in expert_blocks(model.model):
        for name, weight in list(experts.named_parameters()):
            part = distribute_tensor(weight.detach(), ways, [Shard(0)], src_data_rank=None)
            setattr(experts, name, nn.Parameter(part, weight.requires_grad))
        compute_over(ways.get_group(), model.dtype, block, experts)
        if holders.size() > 1 or config.trainer.cpu_offload:
            fully_shard(
                experts, mesh=holders, shard_placement_fn=placement, **fsdp.policies(model, mesh.device_type, config)
            )


def is_spread(weight: Tensor) -> bool:
    return isinstance(weight, DTensor) and EXPERT in (weight.device_mesh.mesh_dim_names or ())


def receive_experts(device: torch.device, target: Any, whole: Tensor | None) -> None:
    """One rank's experts travel at a time, so that no card holds all those of a layer."""
    mesh = target.device_mesh
    count = len(target) // mesh.size(-1)
    for owner in range(mesh.size(-1)):
        part = None if whole is None else whole[owner * count : (owner + 1) * count]
        received = from_rank_zero(part, (count, *target.shape[1:]), target.dtype, device)
        if mesh.ndim > 1:
            received = received.chunk(mesh.size(-2), target.placements[-2].dim)[mesh.get_local_rank(mesh.ndim - 2)]
        if owner == mesh.get_local_rank(EXPERT):
            target.to_local().copy_(received)


def _sharded_dim(weight: Tensor, ways: int, holders: int) -> int | None:
    """Whole experts where there are enough, since gathering those needs no further copy."""
    return next((dim for dim, size in enumerate((len(weight) // ways, weight.shape[1])) if not size % holders), None)
