"""What `train` shows in the terminal: the plan, the progress, and where the results are."""

import math
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from sft_app.console import console, say, warn
from sft_app.report.data_summary import show_data_summary
from sft_app.report.mix import show_mix
from sft_app.training.events import Observer, RunEnd, RunStart, StepEnd

# Without a TTY, a line goes out after so many seconds or a twentieth of the run, whichever comes first.
_SECONDS_PER_LINE = 30.0
_LINES_PER_RUN = 20
_STEPS_IN_ESTIMATE = 100
_RESULTS = {"Model": "export", "Report": "report.html", "Metrics": "metrics.jsonl", "Checkpoints": "checkpoints"}


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class TerminalView(Observer):
    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._total_steps = 0
        self._step_ends: deque[float] = deque(maxlen=_STEPS_IN_ESTIMATE)
        self._last_line = -math.inf

    def on_start(self, start: RunStart) -> None:
        show_data_summary(start.data)
        show_mix(start.plan)
        _show_plan(start)
        self._total_steps = start.plan.total_steps
        if (out := console()).is_terminal:
            status = TextColumn("{task.description}", markup=False)
            self._bar = Progress(BarColumn(bar_width=24), MofNCompleteColumn(), status, console=out, auto_refresh=False)
            self._bar.add_task("", total=self._total_steps, completed=start.completed_steps)
            self._bar.start()

    def on_step(self, step: StepEnd) -> None:
        now = time.monotonic()
        self._step_ends.append(now)
        if step.step > 0:
            self._show_progress(step, now)
        if "val/loss" in step.metrics:
            accuracy = step.metrics.get("val/token_accuracy", math.nan)
            when = f"step {step.step}" if step.step else "before training"
            say(f"{when}: validation loss {step.metrics['val/loss']:.4f}, token accuracy {accuracy:.1%}")

    def on_notice(self, text: str, *, warning: bool = False) -> None:
        if warning:
            warn(text)
        else:
            say(text)

    def on_end(self, end: RunEnd) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
        say(f"{end.outcome.capitalize()} after step {end.completed_steps:,}.", style="bold")

    def _show_progress(self, step: StepEnd, now: float) -> None:
        status = self._status(step.step, step.metrics)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=step.step, description=status, refresh=True)
            return
        on_interval = step.step % math.ceil(self._total_steps / _LINES_PER_RUN) == 0
        if on_interval or step.step == self._total_steps or now - self._last_line >= _SECONDS_PER_LINE:
            self._last_line = now
            say(f"step {step.step}/{self._total_steps}  {status}")

    def _status(self, step: int, metrics: Mapping[str, float]) -> str:
        loss, speed = metrics.get("train/loss"), metrics.get("throughput/effective_tokens_per_s")
        if len(self._step_ends) > 1:  # wall time, so that the estimate includes validation and saving
            per_step = (self._step_ends[-1] - self._step_ends[0]) / (len(self._step_ends) - 1)
        else:
            per_step = metrics["tokens/per_step"] / speed if speed else 0.0
        parts = [
            "no loss" if loss is None else f"loss {loss:.4f}",
            f"{speed or 0:,.0f} tokens/s",
            f"{duration(per_step * (self._total_steps - step))} left",
        ]
        return "  ".join(parts)


class ResultsView(Observer):
    """The last lines of a run. A separate observer, since it has to follow those that write the results."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir

    def on_end(self, end: RunEnd) -> None:
        for label, name in _RESULTS.items():
            if (path := self._run_dir / name).exists() and (name != "export" or end.export_dir is not None):
                say(f"{label:<12}{path}")


def _show_plan(start: RunStart) -> None:
    config, plan = start.config, start.plan
    ranks = f"{start.world_size} ranks on {start.device} ({start.strategy})" if start.world_size > 1 else start.device
    resumed = f", resuming after step {start.completed_steps:,}" if start.completed_steps else ""
    lines = {
        "Model": config.model.name + (f", LoRA of rank {config.lora.rank}" if config.lora.enabled else ""),
        "Plan": f"{plan.total_tokens:,} tokens in {plan.total_steps:,} steps"
        f" of up to {config.batch.tokens_per_step:,}{resumed}",
        "Running": f"{ranks}, {start.precision}, {start.attention} attention, packing={config.packing.strategy}",
        "Folder": config.run_dir,
    }
    for label, text in lines.items():
        say(f"{label:<12}{text}")
