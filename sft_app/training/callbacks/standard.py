"""The callbacks that every run has, also under a plain Trainer."""

from lightning.pytorch import Callback, Trainer

from sft_app.training.callbacks.health import DivergenceStop, SpikeWatch
from sft_app.training.callbacks.metrics import ThroughputMetrics, TokenMetrics

STANDARD_CALLBACKS: tuple[type[Callback], ...] = (ThroughputMetrics, TokenMetrics, SpikeWatch, DivergenceStop)


def missing_callbacks(trainer: Trainer) -> list[Callback]:
    present = trainer.callbacks  # type: ignore[attr-defined]
    return [kind() for kind in STANDARD_CALLBACKS if not any(isinstance(own, kind) for own in present)]
