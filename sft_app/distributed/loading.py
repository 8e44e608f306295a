"""Fills a sharded model from the weights that rank 0 reads."""

from collections.abc import Callable
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sft_app.distributed.ranks import Ranks
from sft_app.model.parts import plain_name
from sft_app.model.weights.streaming import MatrixSink

LoadWeights = Callable[[MatrixSink], nn.Module]
# Takes a weight or a buffer of the model and, on rank 0, its value. All ranks call it together.
Receive = Callable[[Tensor, Tensor | None], None]


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def from_rank_zero(value: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    received = torch.zeros(shape, dtype=dtype, device=device)
    if value is not None:
        received[tuple(map(slice, value.shape))] = value  # experts may be padded
    dist.broadcast(received, src=0)
    return received


@torch.no_grad()
def fill_from_rank_zero(model: nn.Module, load: LoadWeights, ranks: Ranks, receive: Receive) -> None:
    """Rank 0 calls `load`, and sends each matrix to the shards as it is read. So no process holds the whole model."""
    unfilled = named_tensors(model)
    # A matrix is read before peft wraps its layer, which changes its name.
    wrapped = {plain_name(name): name for name in unfilled}

    def send(name: str, whole: Tensor) -> None:
        target = unfilled.pop(name)
        ranks.gather(name, long_timeout=True)
        receive(target, whole)

    def send_all() -> None:
        try:
            for name, whole in named_tensors(load(lambda name, whole: send(wrapped[name], whole))).items():
                if name in unfilled:
                    send(name, whole)
        finally:
            ranks.gather("", long_timeout=True)

    def receive_all() -> None:
        while name := ranks.gather("", long_timeout=True)[0]:
            receive(unfilled.pop(name), None)

    ranks.share_errors(send_all if ranks.rank == 0 else receive_all)
    assert not unfilled, list(unfilled)
