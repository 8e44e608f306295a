"""What the callbacks share."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT

from sft_app.training.module import SftModule
from sft_app.training.results import StepResult


class Notify(Protocol):
    def __call__(self, text: str, *, warning: bool = False) -> None: ...


class StepCallback(Callback):
    """Callbacks run in order after each step, and each may add to `result.metrics`."""

    def after_step(self, module: SftModule, result: StepResult) -> None:
        raise NotImplementedError

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Any, batch_idx: int
    ) -> None:
        self.after_step(cast(SftModule, pl_module), cast(dict[str, StepResult], outputs)["result"])


class StepClock:
    """A step lasts from the end of the previous one to its own end, less validation and saving."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self._now = now
        self._since = now()

    def lap(self) -> float:
        previous, self._since = self._since, self._now()
        return self._since - previous

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = self._now()
        yield
        self._since += self._now() - start
