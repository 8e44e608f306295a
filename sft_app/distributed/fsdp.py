"""Sharding the model with FSDP2."""

from collections.abc import Callable
from itertools import chain, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from sft_app.config import Config
from sft_app.distributed.experts import divide_experts
from sft_app.distributed.ranks import Ranks
from sft_app.model.packed_lm import PackedLM
from sft_app.model.parts import decoder_layers, plain_name
from sft_app.model.weights.streaming import MatrixSink


def shard(model: PackedLM, mesh: DeviceMesh, config: Config) -> None:
    """Makes one FSDP group per decoder layer. The root's group holds the embeddings and the head, which may be tied."""
    policy = MixedPrecisionPolicy(param_dtype=model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # Other optimizers, such as torchao's, lay out their state for shards of the first dimension.
    divides = config.optimizer._target_.startswith("torch.optim.") and not config.trainer.cpu_offload
    by_rows = divide_experts(model.model, mesh.shape[-1]) if divides else set()
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy}
    options["shard_placement_fn"] = lambda weight: Shard(1) if weight in by_rows else None
    if config.trainer.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda")
    layers = [fully_shard(layer, **options) for layer in decoder_layers(model.model)]
    root = fully_shard(model, **options)
    # FSDP does this by itself in the backward pass. In the forward pass it relies on the host being ahead.
    for earlier, later in pairwise([root, *layers]):
        earlier.set_modules_to_forward_prefetch([later])


def allocate(model: nn.Module, device: torch.device, *, offload: bool) -> None:
    """Gives an empty, sharded model its memory. Buffers are on the device either way."""
    model.to_empty(device="cpu" if offload else device)
    for module in model.modules() if offload else ():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


@torch.no_grad()
def fill_from_rank_zero(model: nn.Module, load: Callable[[MatrixSink], nn.Module], ranks: Ranks) -> None:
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

    ranks.share_errors(send_all if ranks.rank == 0 else receive_all)
    assert not unfilled, list(unfilled)
