"""Half-precision copies of the weights, made once for all the micro-batches of a step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional


class WeightCasts:
    """Autocast has a cache too, but it serves neither a hand-written backward pass nor a layer that is run again."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._copies: dict[tuple[int, bool], Tensor] | None = None

    @contextmanager
    def reused(self) -> Iterator[None]:
        """The weights must not change within this."""
        self._copies = {}
        try:
            yield
        finally:
            self._copies = None

    def of(self, weight: Tensor) -> Tensor:
        if self._copies is None or weight.dtype == self.dtype:
            return weight.to(self.dtype)
        key = (id(weight), torch.is_grad_enabled())  # no gradient would get through a copy made without them
        if key not in self._copies:
            self._copies[key] = weight.to(self.dtype)
        return self._copies[key]

    def linear(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(inputs.device.type):  # a model may ask for fp32, as routers do
            return functional.linear(inputs, layer.weight, layer.bias)
        return functional.linear(inputs, self.of(layer.weight), layer.bias)
