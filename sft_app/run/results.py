"""What a step computed, brought to the host and joined over the ranks."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from sft_app.data.corpus import Corpus
from sft_app.distributed.ranks import Ranks
from sft_app.packing.layout import StepLayout
from sft_app.packing.plan import Step
from sft_app.run.batches import StepBatch


@dataclass
class StepResult:
    """The same on every rank. Its arrays follow the order of the step's own."""

    step: Step
    layout: StepLayout
    losses: NDArray[np.float64]  # (samples,): summed over each sample's targets
    targets: NDArray[np.int64]  # (samples,)
    scalars: dict[str, list[float]]  # by name, one value per rank
    expert_load: NDArray[np.float64] | None = None  # (layers, experts): tokens
    metrics: dict[str, float] = field(default_factory=dict)  # all that was logged for it, its validation too
    val_set: str | None = None

    @property
    def loss(self) -> float:
        return float(self.losses.sum() / self.targets.sum()) if self.targets.any() else math.nan

    @property
    def is_finite(self) -> bool:
        """If not, the step is skipped."""
        return bool(np.isfinite(self.losses).all() and np.isfinite(list(self.scalars.values())).all())

    @property
    def is_applied(self) -> bool:
        """`data.exclude` can leave a step empty."""
        return self.is_finite and bool(self.targets.any())

    def by_domain(self, corpus: Corpus, values: NDArray[np.float64] | NDArray[np.int64]) -> NDArray[np.float64]:
        sums = np.bincount(corpus.domain_ids[self.step.samples], weights=values, minlength=len(corpus.domains))
        return sums.astype(np.float64)

    def training_metrics(self, corpus: Corpus) -> dict[str, float]:
        metrics = {"train/loss": self.loss, "train/grad_norm": self.scalars["grad_norm"][0]}
        metrics |= _domain_losses("train", [self], corpus)
        for name in ("aux_loss", "objective"):
            if name in self.scalars and self.targets.any():
                metrics[f"train/{name}"] = sum(self.scalars[name]) / int(self.targets.sum())
        if self.expert_load is not None and self.expert_load.any():
            load = self.expert_load / self.expert_load.mean(1, keepdims=True)
            metrics["experts/max_load"] = float(load.max())
            metrics["experts/mean_max_load"] = float(load.max(1).mean())
            metrics["experts/unused_fraction"] = float((load == 0).mean())
        return metrics if self.is_finite else metrics | {"train/skipped": 1}


def validation_metrics(results: Sequence[StepResult], corpus: Corpus) -> dict[str, float]:
    """Each sample once, weighted by its supervised tokens."""
    metrics = {}
    for name in dict.fromkeys(result.val_set for result in results):
        part, prefix = [result for result in results if result.val_set == name], f"val/{name}" if name else "val"
        targets = sum(int(result.targets.sum()) for result in part)
        metrics[f"{prefix}/loss"] = sum(float(result.losses.sum()) for result in part) / targets
        metrics[f"{prefix}/token_accuracy"] = sum(sum(result.scalars["correct"]) for result in part) / targets
        metrics |= {} if name else _domain_losses("val", part, corpus)
    return metrics


def _domain_losses(stage: str, results: Sequence[StepResult], corpus: Corpus) -> dict[str, float]:
    losses = np.sum([result.by_domain(corpus, result.losses) for result in results], axis=0)
    targets = np.sum([result.by_domain(corpus, result.targets) for result in results], axis=0)
    rows = zip(corpus.domains, losses, targets, strict=True)
    return {f"{stage}/loss/{domain}": float(loss / count) for domain, loss, count in rows if count}


class StepClock:
    """A step lasts from the end of the previous one to its own end, less validation and saving."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self._now = now
        self._since = self._paused_at = now()

    def lap(self) -> float:
        previous, self._since = self._since, self._now()
        return self._since - previous

    def pause(self) -> None:
        self._paused_at = self._now()

    def resume(self) -> None:
        self._since += self._now() - self._paused_at


def collect(
    ranks: Ranks,
    batch: StepBatch,
    sample_losses: Sequence[torch.Tensor],
    expert_load: torch.Tensor | None = None,
    **device_scalars: torch.Tensor | None,
) -> StepResult:
    """The step's one wait for the device: all that is recorded crosses to the host in a single copy."""
    present = {name: value.reshape(1) for name, value in device_scalars.items() if value is not None}
    parts = [*present.values(), *sample_losses, *([] if expert_load is None else [expert_load.flatten()])]
    on_host = torch.cat([part.float() for part in parts]).cpu().numpy()
    scalars = dict(zip(present, on_host.tolist(), strict=False))
    scalars["wait_seconds"] = batch.wait_seconds
    local_losses, local_load = np.split(on_host[len(present) :], [len(batch.targets)])
    shares = ranks.gather((local_losses, batch.targets, scalars, local_load))
    shares = shares[:: ranks.world_size // len(batch.layout.ranks)]  # ranks that share micro-batches report the same

    order = [piece for rank in batch.layout.ranks for micro_batch in rank for piece in micro_batch.pieces]
    losses, targets = np.zeros(len(order)), np.zeros(len(order), dtype=np.int64)
    losses[order] = np.concatenate([share[0] for share in shares])
    targets[order] = np.concatenate([share[1] for share in shares])
    names = sorted({name for share in shares for name in share[2]})
    by_name = {name: [share[2].get(name, 0.0) for share in shares] for name in names}
    load = np.array([share[3] for share in shares], dtype=np.float64).sum(0)
    by_layer = None if expert_load is None else load.reshape(expert_load.shape)
    return StepResult(batch.step, batch.layout, losses, targets, by_name, by_layer, val_set=batch.val_set)


def total(parts: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.stack(present).sum(0) if present else None
