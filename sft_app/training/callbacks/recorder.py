"""Writes which samples each step held, and closes the step in the loggers that collect one."""

import math
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer

from sft_app.checkpoint.run_folder import SAMPLES_FILE
from sft_app.data.corpus import Corpus
from sft_app.packing.layout import StepLayout
from sft_app.packing.plan import Step
from sft_app.storage import append_line, finite
from sft_app.training.callbacks.base import StepCallback
from sft_app.training.results import StepResult

if TYPE_CHECKING:
    from sft_app.training.module import SftModule


class Recorder(StepCallback):
    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _end_step(trainer)

    def after_step(self, module: "SftModule", result: StepResult) -> None:
        if module.ranks.rank > 0:
            return
        means = [loss / count if count else math.nan for loss, count in zip(result.losses, result.targets, strict=True)]
        record = sample_columns(result.step, result.layout, module.spec.data.train) | {
            "supervised_tokens": result.targets.tolist(),
            "loss": [finite(float(f"{mean:.7g}")) for mean in means],
        }
        append_line(module.spec.config.run_folder / SAMPLES_FILE, {"step": result.step.number, "samples": record})
        _end_step(module.trainer)


def _end_step(trainer: Trainer) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if hasattr(logger, "end_step"):
            logger.end_step(trainer.global_step)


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
