"""What a step computed, brought to the host and joined over the ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from sft_app.data.corpus import Corpus
from sft_app.distributed.ranks import Ranks
from sft_app.packing.layout import StepLayout
from sft_app.packing.plan import Step
from sft_app.training.datamodule import StepBatch


@dataclass
class StepResult:
    """The same on every rank. Its arrays follow the order of the step's own."""

    step: Step
    layout: StepLayout
    losses: NDArray[np.float64]  # summed over each sample's targets
    targets: NDArray[np.int64]
    scalars: dict[str, list[float]]  # by name, one value per rank
    lr: float = 0.0
    skipped: bool = False  # a loss or gradient was not finite
    metrics: dict[str, float] = field(default_factory=dict)  # the callbacks fill this in

    @property
    def loss(self) -> float:
        return float(self.losses.sum() / self.targets.sum()) if self.targets.any() else math.nan

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.losses).all() and np.isfinite(list(self.scalars.values())).all())

    def by_domain(self, corpus: Corpus, values: NDArray[np.float64] | NDArray[np.int64]) -> NDArray[np.float64]:
        sums = np.bincount(corpus.domain_ids[self.step.samples], weights=values, minlength=len(corpus.domains))
        return sums.astype(np.float64)


def collect(
    ranks: Ranks, batch: StepBatch, sample_losses: Sequence[torch.Tensor], **device_scalars: torch.Tensor | None
) -> StepResult:
    """The step's one wait for the device: all that is recorded crosses to the host in a single copy."""
    present = {name: value.reshape(1) for name, value in device_scalars.items() if value is not None}
    on_host = torch.cat([part.float() for part in (*present.values(), *sample_losses)]).cpu().numpy()
    scalars = dict(zip(present, on_host.tolist(), strict=False))
    scalars["wait_seconds"] = batch.wait_seconds
    shares = ranks.gather((on_host[len(present) :], batch.targets, scalars))

    order = [piece for rank in batch.layout.ranks for micro_batch in rank for piece in micro_batch.pieces]
    losses, targets = np.zeros(len(order)), np.zeros(len(order), dtype=np.int64)
    losses[order] = np.concatenate([share[0] for share in shares])
    targets[order] = np.concatenate([share[1] for share in shares])
    names = sorted({name for share in shares for name in share[2]})
    by_name = {name: [share[2].get(name, 0.0) for share in shares] for name in names}
    return StepResult(batch.step, batch.layout, losses, targets, by_name)


def total(parts: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.stack(present).sum() if present else None
