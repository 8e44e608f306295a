"""Writes each step to the run's logs, and tells the observers. Rank 0 only."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sft_app.checkpoint.run_folder import METRICS_FILE, SAMPLES_FILE
from sft_app.data.corpus import Corpus
from sft_app.packing.layout import StepLayout
from sft_app.packing.plan import Step
from sft_app.storage import append_line, finite
from sft_app.training.callbacks.base import StepCallback
from sft_app.training.events import Observer, StepEnd
from sft_app.training.module import SftModule
from sft_app.training.results import StepResult


class Recorder(StepCallback):
    def __init__(self, run_dir: Path, observers: Sequence[Observer]) -> None:
        self._run_dir, self._observers = run_dir, observers

    def after_step(self, module: SftModule, result: StepResult) -> None:
        means = [loss / count if count else math.nan for loss, count in zip(result.losses, result.targets, strict=True)]
        record = sample_columns(result.step, result.layout, module.runtime.data.train) | {
            "supervised_tokens": result.targets.tolist(),
            "loss": [finite(float(f"{mean:.7g}")) for mean in means],
        }
        append_line(self._run_dir / SAMPLES_FILE, {"step": result.step.number, "samples": record})
        self.log_step(result.step.number, result.metrics, [float(rate) for rate in result.layout.fill_rates])

    def log_step(self, step: int, metrics: dict[str, float], fill_rates: list[float]) -> None:
        metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        append_line(self._run_dir / METRICS_FILE, {"step": step} | metrics)
        for observer in self._observers:
            observer.on_step(StepEnd(step, metrics, fill_rates))


def sample_columns(step: Step, layout: StepLayout, corpus: Corpus) -> dict[str, list[Any]]:
    """Which samples a step holds and where each runs, one list per column."""
    places = {
        int(piece): (rank, index)
        for rank, micro_batches in enumerate(layout.ranks)
        for index, micro_batch in enumerate(micro_batches)
        for piece in micro_batch.pieces
    }
    return {
        "id": [corpus.sample_id(int(sample)) for sample in step.samples],
        "start": step.starts.tolist(),
        "tokens": step.lengths.tolist(),
        "pack": step.packs.tolist(),
        "rank": [places[piece][0] for piece in range(len(places))],
        "micro_batch": [places[piece][1] for piece in range(len(places))],
    }
