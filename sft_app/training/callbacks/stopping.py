"""Stop signals. Lightning's own handler starts a collective on the rank that got one, which hangs the others."""

from contextlib import ExitStack
from functools import partial

from lightning.pytorch import Callback, LightningModule, Trainer

from sft_app.console import say
from sft_app.signals import StopSignal, stop_signals

_ACKNOWLEDGED = "Stopping: this step will be finished and saved. Ctrl-C again gives it up."


class StopSignals(Callback):
    """During training, a signal only sets `received`. `Checkpointing` asks all ranks for it after each step."""

    def __init__(self) -> None:
        self._installed, self._signal = ExitStack(), StopSignal()

    @property
    def received(self) -> bool:
        return self._signal.received

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        # Lightning would also ask the GPU for its own flag before every step.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._signal = self._installed.enter_context(stop_signals())
        self._signal.defer(partial(say, _ACKNOWLEDGED, stderr=True) if trainer.is_global_zero else None)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._installed.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._installed.close()
