"""A run in Weights & Biases. Every call to W&B is made on a thread of its own, so training never waits for one."""

import os
import queue
import shlex
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb

from sft_app.config.logged import logged_config
from sft_app.config.reporting import LoggerConfig
from sft_app.console import say, warn
from sft_app.errors import RunError, Stopped
from sft_app.report.run_facts import Table, generation_table, start_tables
from sft_app.report.samples import SampleGenerations
from sft_app.training.events import Observer, RunEnd, RunStart, StepEnd

FILL_HISTOGRAM = "packing/fill_rate_histogram"
_SECONDS_FOR_LOCAL_WORK = 30.0
_EXIT_CODES = {"finished": 0, "failed": RunError.exit_code, "stopped": Stopped.exit_code}


def project_name(options: LoggerConfig) -> str:
    return options.project or os.environ.get("WANDB_PROJECT") or "sft-app"


def has_key() -> bool:
    """Asks neither the user nor the server."""
    return bool(wandb.login(prompt=False, verify=False))


class WandbRun(Observer):
    def __init__(self, samples: SampleGenerations) -> None:
        self._samples = samples
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="wandb", daemon=True)
        self._init_timeout = _seconds("WANDB_INIT_TIMEOUT", default=15.0)
        self._finish_timeout = _seconds("WANDB_FINISH_TIMEOUT", default=30.0)
        self._start: RunStart | None = None
        self._run: Any = None

    def on_start(self, start: RunStart) -> None:
        self._start = start
        self._thread.start()
        self._jobs.put(lambda: self._open(start))

    def on_step(self, step: StepEnd) -> None:
        self._jobs.put(lambda: self._log(step))

    def on_end(self, end: RunEnd) -> None:
        if (start := self._start) is None:
            return
        if self._samples.rows and start.config.logger.send_text:
            self._jobs.put(lambda: self._add_table("generations", generation_table(self._samples.rows)))
        self._jobs.put(lambda: self._close(start, end))
        self._jobs.put(None)
        self._thread.join(self._init_timeout + self._finish_timeout + _SECONDS_FOR_LOCAL_WORK)
        if self._thread.is_alive():
            warn(f"W&B is still busy, and is left behind. {_how_to_sync(start)}")

    def _work(self) -> None:
        warned = False
        while job := self._jobs.get():
            try:
                job()
            except Exception as error:  # no fault of W&B's may end the run
                if not warned:
                    warn(f"W&B failed ({error}). metrics.jsonl is not affected.")
                warned = True

    def _open(self, start: RunStart) -> None:
        mode = wandb.setup().settings.mode
        if mode in ("offline", "dryrun", "disabled"):
            self._run = self._init(start, mode)
        else:
            try:
                self._run = self._init(start, mode if has_key() else "offline")
            except wandb.Error as error:
                warn(f"W&B cannot be used, so this run is logged offline: {error}")
                wandb.teardown()  # its service would hold on to the run's id
                self._run = self._init(start, "offline")
        if self._run.offline:
            say(f"{'W&B':<12}offline. {_how_to_sync(start)}")
        elif not self._run.disabled:
            say(f"{'W&B':<12}{self._run.url}")
        self._run.summary["startup_check"] = start.check
        for name, table in start_tables(start).items():
            self._add_table(name, table)

    def _init(self, start: RunStart, mode: Any) -> Any:
        config, folder = start.config, Path(start.config.run_dir).resolve()
        hardware = {name: getattr(start, name) for name in ("device", "world_size", "strategy", "precision")}
        settings = wandb.Settings(
            init_timeout=self._init_timeout,
            finish_timeout=self._finish_timeout,
            finish_timeout_raises=True,
            console="off",
            save_code=False,
            x_disable_meta=not config.logger.send_text,  # it holds the command line
        )
        return wandb.init(
            project=project_name(config.logger),
            entity=config.logger.entity,
            id=start.run_id,
            name=os.environ.get("WANDB_NAME") or f"{config.name}/{folder.name}",
            resume="allow",
            reinit="create_new",
            dir=folder,
            mode=mode,
            config=logged_config(config) | {"runtime": hardware | {"attention": start.attention}},
            allow_val_change=True,
            settings=settings,
        )

    def _log(self, step: StepEnd) -> None:
        if self._run is None:
            return
        row: dict[str, Any] = dict(step.metrics)
        if step.fill_rates:
            row[FILL_HISTOGRAM] = wandb.Histogram(step.fill_rates, num_bins=16)
        # W&B's own axis is the optimizer step. It ignores steps that it has seen, as after a resume from a crash.
        self._run.log(row, step=step.step, commit=True)

    def _add_table(self, name: str, table: Table) -> None:
        self._run.summary[name] = wandb.Table(columns=list(table.header), data=[list(row) for row in table.rows])

    def _close(self, start: RunStart, end: RunEnd) -> None:
        if self._run is None:
            return
        self._run.summary["outcome"] = end.outcome
        if end.outcome == "stopped":
            self._run.mark_preempting()  # W&B shows the run as preempted if an exit code other than 0 follows
        try:
            self._run.finish(exit_code=_EXIT_CODES[end.outcome])
        except TimeoutError:
            warn(f"W&B did not take all of the run in time. {_how_to_sync(start)}")


def _seconds(variable: str, *, default: float) -> float:
    """W&B's own defaults are to wait for 90 seconds at the start, and for ever at the end."""
    try:
        return float(os.environ[variable])
    except (KeyError, ValueError):
        return default


def _how_to_sync(start: RunStart) -> str:
    folder = shlex.quote(str(Path(start.config.run_dir).resolve() / "wandb"))
    return f"To upload it: wandb login && wandb sync --include-online {folder}/*run-*"
