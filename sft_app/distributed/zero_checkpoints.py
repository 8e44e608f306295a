"""Turns DeepSpeed's flat partitions into FSDP's shards and back, so that both have one checkpoint format."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim import AdamW, Optimizer

from sft_app.distributed.zero import MOMENTS, Zero


class ShardedCopy(nn.Module):
    """This rank's shard of each trained weight, on the host, under the model's names. One weight is whole at a time."""

    def __init__(self, model: nn.Module, engine: Zero) -> None:
        super().__init__()
        self._engine = engine
        self._originals = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._shards = {name: nn.Parameter(self._shard(weight)) for name, weight in self._originals.items()}

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(self._shards.items())

    def optimizer(self) -> Optimizer:
        optimizer = AdamW(self._shards.values(), fused=True)
        for name, shard in self._shards.items():
            moments = {moment: self._shard(self._originals[name], moment) for moment in MOMENTS}
            optimizer.state[shard] = {"step": torch.zeros(()), **moments}
        return optimizer

    def write_back(self, optimizer: Optimizer) -> None:
        for name, shard in self._shards.items():
            for moment, value in ((None, shard), *((moment, optimizer.state[shard][moment]) for moment in MOMENTS)):
                part = value.detach().to(self._engine.mesh.device_type)
                assert isinstance(part, DTensor)
                self._engine.write(self._originals[name], part.full_tensor(), moment)
        self._engine.set_updates(int(optimizer.state[shard]["step"]))

    def _shard(self, weight: Tensor, moment: str | None = None) -> Tensor:
        whole = self._engine.read(weight, moment).detach()
        return distribute_tensor(whole, self._engine.mesh, [Shard(0)], src_data_rank=None).to("cpu", copy=True)
