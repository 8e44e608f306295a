"""An exponential moving average of the trained weights. Under FSDP, each rank averages its shards."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from sft_app.run.optim import trained_parameters


class WeightAverage:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self._weights, self._decay = trained_parameters(model), decay
        self.tensors = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self.is_in_model = False

    @torch.no_grad()
    def update(self, updates: int) -> None:
        """The decay starts low, or the base model would outweigh a short run."""
        decay = min(self._decay, (1 + updates) / (10 + updates))
        for name, weight in self._weights.items():
            self.tensors[name].lerp_(weight, 1 - decay)

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Inside, the model holds the average, and `tensors` its live weights. It may be nested."""
        was_in_model = self.is_in_model
        self._swap(into_model=True)
        try:
            yield
        finally:
            self._swap(into_model=was_in_model)

    @torch.no_grad()
    def _swap(self, *, into_model: bool) -> None:
        is_due, self.is_in_model = into_model != self.is_in_model, into_model
        for name, weight in self._weights.items() if is_due else ():
            before = weight.clone()
            weight.copy_(self.tensors[name])
            self.tensors[name].copy_(before)
