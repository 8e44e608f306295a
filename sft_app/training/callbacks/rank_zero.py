"""The base of the callbacks that only watch a run."""

from typing import TYPE_CHECKING

from lightning.pytorch import Callback, LightningModule, Trainer

from sft_app.training.callbacks.base import sft_module
from sft_app.training.callbacks.checkpointing import Checkpointing

if TYPE_CHECKING:
    from sft_app.training.module import SftModule


class RankZeroCallback(Callback):
    """Acts on rank 0, in a `fit` that has steps to take.

    Args:
        checkpointing: Tells how the run ended, so it has to come earlier in the Trainer's list.
    """

    def __init__(self, checkpointing: Checkpointing) -> None:
        self.checkpointing, self.is_active = checkpointing, False

    def on_run_start(self, module: "SftModule") -> None:
        """The model is checked, and any checkpoint is loaded."""

    def on_run_end(self, module: "SftModule") -> None:
        """Once, whether the run finished, stopped or failed."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.is_active = True
            self.on_run_start(sft_module(pl_module))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_active:
            self.is_active = False
            self.on_run_end(sft_module(pl_module))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)
