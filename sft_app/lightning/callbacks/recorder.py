"""Writes which samples each step held, and closes the step in the loggers that collect one."""

from lightning.pytorch import LightningModule, Trainer

from sft_app.lightning.callbacks.base import StepCallback
from sft_app.run.results import StepResult
from sft_app.run.run import Run
from sft_app.run.sample_log import log_samples


class Recorder(StepCallback):
    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _end_step(trainer)

    def after_step(self, trainer: Trainer, run: Run, result: StepResult) -> None:
        if trainer.is_global_zero:
            log_samples(run.spec, result)
            _end_step(trainer)


def _end_step(trainer: Trainer) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if hasattr(logger, "end_step"):
            logger.end_step(trainer.global_step)
