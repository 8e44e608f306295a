"""Sharding the model with FSDP2."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from sft_app.config import Config
from sft_app.distributed.experts import divide_experts
from sft_app.distributed.loading import from_rank_zero
from sft_app.model.packed_lm import PackedLM
from sft_app.model.parts import decoder_layers


def policies(model: PackedLM, device_type: str, config: Config) -> dict[str, Any]:
    """The arguments of `fully_shard` that all groups share."""
    precision = MixedPrecisionPolicy(param_dtype=model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = {"offload_policy": CPUOffloadPolicy(pin_memory=device_type == "cuda")}
    return {"mp_policy": precision, **(offload if config.trainer.cpu_offload else {})}


def shard(model: PackedLM, mesh: DeviceMesh, config: Config) -> None:
    """Makes one FSDP group per decoder layer. The root's group holds the embeddings and the head, which may be tied."""
    # Other optimizers, such as torchao's, lay out their state for shards of the first dimension.
    divides = config.optimizer._target_.startswith("torch.optim.") and not config.trainer.cpu_offload
    by_rows = divide_experts(model.model, mesh.shape[-1]) if divides else set()
    options = policies(model, mesh.device_type, config)
    options |= {"mesh": mesh, "shard_placement_fn": lambda weight: Shard(1) if weight in by_rows else None}
    options["ignored_params"] = {
        weight for weight in model.parameters() if isinstance(weight, DTensor)
    }  # spread experts
    *layers, root = groups = [*decoder_layers(model.model), model]
    for group in groups:
        fully_shard(group, **options)
    # FSDP does this by itself in the backward pass. In the forward pass it relies on the host being ahead.
    for earlier, later in pairwise([root, *layers]):
        assert isinstance(earlier, FSDPModule)
        earlier.set_modules_to_forward_prefetch([part for part in later.modules() if isinstance(part, FSDPModule)])


def allocate(model: nn.Module, device: torch.device, *, offload: bool) -> None:
    """Gives an empty, sharded model its memory. Buffers are on the device either way."""
    model.to_empty(device="cpu" if offload else device)
    for module in model.modules() if offload else ():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))


def receive_shard(device: torch.device, target: Tensor, whole: Tensor | None) -> None:
    received = from_rank_zero(whole, target.shape, target.dtype, device)
    if isinstance(target, DTensor):
        received = distribute_tensor(received, target.device_mesh, target.placements, src_data_rank=None).to_local()
    (target.to_local() if isinstance(target, DTensor) else target).copy_(received)
