"""Compares two gradients without holding both: with a small optimizer, training has no room for a second one.

Each tensor is cut into rows, which are added up with random signs. That is linear, and keeps a norm within a few
percent, so two such sketches differ by about as much as the gradients do.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from sft_app.model.engine import Engine
from sft_app.model.gradient_norm import total_norm

_WIDTH = 1021  # a prime, so that the rows do not line up with a matrix's


@dataclass(frozen=True)
class GradientSketch:
    norm: float  # of the gradient itself
    parts: dict[str, Tensor]  # by weight

    def distance(self, other: "GradientSketch") -> float:
        """Estimates the norm of the two gradients' difference. If they are sharded, every rank has to call this."""
        differences = dict(self.parts)
        for name, part in other.parts.items():
            differences[name] = differences[name] - part if name in differences else part
        return _norm(list(differences.values()))


@torch.no_grad()
def take_gradient(model: nn.Module) -> GradientSketch:
    """Sketches the model's gradient, and then clears it."""
    if engine := getattr(model, "engine", None):
        return _drained(engine)
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad(set_to_none=True)
    return GradientSketch(_norm(list(gradients.values())), {name: _sketch(part) for name, part in gradients.items()})


def _drained(engine: Engine) -> GradientSketch:
    sketches: list[Tensor] = []
    norm = engine.last_norm() if engine.drain_gradients(lambda part: sketches.append(_sketch(part))) else 0.0
    parts = {str(index): DTensor.from_local(part, engine.mesh, [Shard(0)]) for index, part in enumerate(sketches)}
    return GradientSketch(norm if math.isfinite(norm) else math.nan, dict(parts))


def _sketch(gradient: Tensor) -> Tensor:
    if isinstance(gradient, DTensor):
        placements = [placement if placement.is_replicate() else Shard(0) for placement in gradient.placements]
        return DTensor.from_local(_sketch(gradient.to_local()), gradient.device_mesh, placements)
    numbers = gradient.flatten().float()
    rows, rest = divmod(len(numbers), _WIDTH)
    signs = 2.0 * torch.randint(2, (rows,), generator=torch.Generator().manual_seed(0)) - 1
    sketch = signs.to(numbers) @ numbers[rest:].view(rows, _WIDTH)
    sketch[:rest] += numbers[:rest]
    return sketch


def _norm(tensors: list[Tensor]) -> float:
    return float(total_norm(tensors))
