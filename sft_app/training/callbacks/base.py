"""What the callbacks share."""

from typing import TYPE_CHECKING, Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from sft_app.training.results import StepResult

if TYPE_CHECKING:
    from sft_app.training.module import SftModule


def sft_module(module: LightningModule) -> "SftModule":
    return cast("SftModule", module)


class StepCallback(Callback):
    """Lightning has no hook that follows both a step's validation and its logging, so this adds one."""

    _open: StepResult | None = None

    def after_update(self, module: "SftModule", result: StepResult) -> None:
        """In `on_train_batch_end`, where metrics can be logged."""

    def after_step(self, module: "SftModule", result: StepResult) -> None:
        """Once the step is validated and logged: as the next one is about to begin, or as training ends."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self._open = outputs["result"]
        self.after_update(sft_module(pl_module), outputs["result"])

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._close(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(pl_module)

    def _close(self, module: LightningModule) -> None:
        result, self._open = self._open, None
        if result is not None:
            self.after_step(sft_module(module), result)
