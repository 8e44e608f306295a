"""Takes the output layer out of a model's forward pass, so that logits are made only where there is a target."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sft_app.model.traits import NotPackable

# Fed to the model in place of its logits. What comes out shows the scale (first) and the soft cap (last).
_PROBE = (2.0**-10, -40.0, -3.0, 0.5, 7.0, 90.0, 2.0**30)


@dataclass(frozen=True)
class LogitTransform:
    """What a model does after its output layer: `cap * tanh(scale * logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    @classmethod
    def from_probe(cls, answer: Tensor) -> "LogitTransform":
        """Infers the transform from what the model made of `_PROBE`, so that no family's config keys are needed."""
        probe, answer = torch.tensor(_PROBE), answer.detach().flatten().float().cpu()
        if answer.shape == probe.shape:
            scale, top = float(answer[0] / probe[0]), float(answer[-1])
            transform = cls(scale, top if top < scale * _PROBE[-1] / 2 else None)
            if torch.allclose(transform(probe), answer, rtol=1e-5):
                return transform
        raise NotPackable("it changes its logits by more than a scale and a soft cap")


@contextmanager
def head_inputs(head: nn.Module, device: torch.device) -> Iterator[list[Tensor]]:
    """Inside, `head` records its input, and returns `_PROBE` in place of logits."""
    seen: list[Tensor] = []

    def record(hidden: Tensor, *_: Any) -> Tensor:
        seen.append(hidden)
        return torch.tensor([[_PROBE]]).to(device, non_blocking=True)

    head.forward = record
    try:
        yield seen
    finally:
        del head.forward
