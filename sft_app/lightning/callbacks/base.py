"""What the callbacks share."""

from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from sft_app.run.results import StepResult
from sft_app.run.run import Run


def run_of(module: LightningModule) -> Run:
    return cast(Run, module.run)


def last_step(module: LightningModule) -> StepResult:
    return cast(StepResult, run_of(module).last_step)


class StepCallback(Callback):
    """Lightning has no hook that follows both a step's validation and its logging, so this adds one."""

    _is_step_open = False

    def after_step(self, trainer: Trainer, run: Run, result: StepResult) -> None:
        """Runs as the next step is about to begin, or as training ends."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._is_step_open = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._close_step(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_step(trainer, pl_module)

    def _close_step(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_step_open:
            self._is_step_open = False
            self.after_step(trainer, run_of(pl_module), last_step(pl_module))
