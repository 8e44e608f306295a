"""Half-precision copies of the weights, made once for all the micro-batches of a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional


class WeightCasts:
    """Caches casts. Autocast's cache serves neither a hand-written backward pass nor a recomputed layer."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._copies: dict[int, Tensor] | None = None

    @contextmanager
    def reused(self) -> Iterator[None]:
        """Keeps each cast until the context ends. The weights must not change inside."""
        self._copies = {}
        try:
            yield
        finally:
            self._copies = None

    def of(self, weight: Tensor) -> Tensor:
        if self._copies is None or weight.dtype == self.dtype:
            return weight.to(self.dtype)
        if id(weight) not in self._copies:
            self._copies[id(weight)] = weight.detach().to(self.dtype)
        return cast(Tensor, _AsCopy.apply(weight, self._copies[id(weight)]))  # type: ignore[no-untyped-call]

    def linear(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(inputs.device.type):  # a model may ask for fp32, as routers do
            return functional.linear(inputs, layer.weight, layer.bias)
        return functional.linear(inputs, self.of(layer.weight), layer.bias)


class _AsCopy(torch.autograd.Function):
    """Links a cached cast to its weight anew for each use. With one node, gradients would pile up until it ran."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.view_as(copy)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
