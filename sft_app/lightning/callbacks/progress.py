"""A run's progress: Lightning's bar on a terminal, and plain lines in a pipe or a log file."""

import math
import time
from collections import deque
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar
from rich.progress import BarColumn, MofNCompleteColumn, ProgressColumn, TextColumn
from rich.table import Column

from sft_app.console import console, printable, say
from sft_app.lightning import internals
from sft_app.lightning.callbacks.base import last_step, run_of
from sft_app.lightning.hooks import IN_PROGRESS_BAR
from sft_app.report.terminal import duration
from sft_app.run.results import StepResult

# Without a TTY, a line goes out after so many seconds or a twentieth of the run, whichever comes first.
_SECONDS_PER_LINE = 30.0
_LINES_PER_RUN = 20
_STEPS_IN_ESTIMATE = 100


def make_progress_bar() -> ProgressBar:
    return StepBar() if console().is_terminal else StepLines()


class _Status:
    """A step in a few words."""

    def __init__(self) -> None:
        self._step_ends: deque[float] = deque(maxlen=_STEPS_IN_ESTIMATE)

    def after(self, result: StepResult, total_steps: int, *, optimizer: bool) -> str:
        metrics, ends = result.metrics, self._step_ends
        ends.append(time.monotonic())
        speed = metrics["throughput/effective_tokens_per_s"]
        if len(ends) > 1:  # wall time, so that the estimate includes validation and saving
            per_step = (ends[-1] - ends[0]) / (len(ends) - 1)
        else:
            per_step = metrics["tokens/per_step"] / speed if speed else 0.0
        parts = [f"loss {result.loss:.4f}" if math.isfinite(result.loss) else "no loss"]
        if optimizer:
            parts += [f"lr {metrics['train/lr']:.1e}", f"grad {metrics['train/grad_norm']:.3g}"]
        parts += [f"{speed:,.0f} tokens/s", f"{duration(per_step * (total_steps - result.step.number))} left"]
        return (" " if optimizer else "  ").join(parts)


class StepBar(RichProgressBar):
    """Counts the plan's steps, where Lightning's counts the batches of an epoch."""

    def __init__(self) -> None:
        # Lines above the bar are left to the terminal to wrap, so that a command in one can be copied.
        super().__init__(refresh_rate=10, console_kwargs={"soft_wrap": True})
        self._status = _Status()

    @property
    def sanity_check_description(self) -> str:
        return self.validation_description

    def configure_columns(self, trainer: Trainer) -> list[ProgressColumn]:
        count = MofNCompleteColumn(table_column=Column(no_wrap=True))  # in a narrow terminal, the bar gives way
        return [BarColumn(bar_width=24), count, TextColumn("{task.description}", markup=False)]

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        """What a user's callback logs with `prog_bar=True`."""
        metrics = trainer.progress_bar_metrics
        return {printable(name): value for name, value in metrics.items() if name not in IN_PROGRESS_BAR}

    def refresh(self, hard: bool = True) -> None:
        """Never on Lightning's thread, which could draw in the middle of another line."""
        super().refresh(hard=True)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.progress is not None:
            total = run_of(pl_module).spec.plan.total_steps
            self.train_progress_bar_id = self.progress.add_task("", total=total, completed=trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.progress is not None and self.train_progress_bar_id is not None:
            status = self._status.after(last_step(pl_module), run_of(pl_module).spec.plan.total_steps, optimizer=True)
            internals.update_progress_metrics(self, trainer, pl_module)
            self.progress.update(self.train_progress_bar_id, completed=trainer.global_step, description=status)
            self.refresh()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        internals.stop_progress(self)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_sanity_check_start(trainer, pl_module)
        self._end_with_an_empty_line()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._end_with_an_empty_line()

    def _end_with_an_empty_line(self) -> None:
        if (bars := self.progress) is not None:
            # The cursor rests on an empty line. After a full one, the terminal's "^C" would wrap and strand the bar.
            bars.get_renderables = lambda: (bars.make_tasks_table(bars.tasks), "")  # type: ignore[method-assign]


class StepLines(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self._status, self._last_line, self._enabled = _Status(), -math.inf, True

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step, total, now = trainer.global_step, run_of(pl_module).spec.plan.total_steps, time.monotonic()
        status = self._status.after(last_step(pl_module), total, optimizer=False)
        on_interval = step % math.ceil(total / _LINES_PER_RUN) == 0
        if self._enabled and (on_interval or step == total or now - self._last_line >= _SECONDS_PER_LINE):
            self._last_line = now
            say(f"step {step}/{total}  {status}")
