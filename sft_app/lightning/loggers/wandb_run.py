"""`logger=wandb`."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb
from lightning.pytorch.loggers import WandbLogger

from sft_app.config import Config
from sft_app.config.logged import logged_config
from sft_app.config.reporting import LoggerConfig
from sft_app.console import say, warn
from sft_app.errors import RunError, Stopped
from sft_app.lightning import internals
from sft_app.lightning.loggers.background import BackgroundCalls
from sft_app.lightning.loggers.base import RunLogger, run_name
from sft_app.storage.mirror import keep_on_disk
from sft_app.storage.urls import Url, location

OFFLINE_MODES = ("offline", "dryrun", "disabled")
_SECONDS_FOR_LOCAL_WORK = 30.0
_EXIT_CODES = {"finished": 0, "failed": RunError.exit_code, "stopped": Stopped.exit_code}


def project_name(options: LoggerConfig) -> str:
    return options.project or os.environ.get("WANDB_PROJECT") or "sft-app"


def has_key() -> bool:
    """Asks neither the user nor the server."""
    return bool(wandb.login(prompt=False, verify=False))


class WandbRun(RunLogger, WandbLogger):
    """Lightning's logger, with the optimizer step as W&B's own axis. Training never waits for W&B."""

    _wandb: Any  # its run, once connected

    def __init__(self, config: Config) -> None:
        self._folder, self._run_dir = config.run_folder.resolve(), location(config.run_dir)
        self._run_name = os.environ.get("WANDB_NAME") or run_name(config)
        super().__init__(name=self._run_name, save_dir=self._folder, project=project_name(config.logger))
        self._calls = BackgroundCalls("W&B")
        self._init_timeout = _seconds("WANDB_INIT_TIMEOUT", default=15.0)
        self._finish_timeout = _seconds("WANDB_FINISH_TIMEOUT", default=30.0)

    @property
    def version(self) -> str | None:
        return self.folder_id

    def log_start(self, settings: dict[str, Any], runtime: dict[str, Any], check: dict[str, Any]) -> None:
        self._add_hyperparams({"runtime": runtime})
        self._calls.put(lambda: self._wandb.summary.update({"startup_check": check}))

    def add_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        def add() -> None:
            self._wandb.summary[name] = wandb.Table(columns=list(header), data=[list(row) for row in rows])

        self._calls.put(add)

    def add_histogram(self, name: str, values: Sequence[float], step: int) -> None:
        self.log_metrics({name: wandb.Histogram(values, num_bins=16)})

    def _open(self) -> None:
        self._calls.start(self._connect)

    def _opened_experiment(self) -> Any:
        return self._wandb if self._calls.is_connected() else internals.NoExperiment()

    def _add_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self._calls.put(lambda: WandbLogger.log_hyperparams(self, params))

    def _write_row(self, row: dict[str, Any], step: int) -> None:
        # W&B ignores steps that it has seen, as after a resume from a crash.
        self._calls.put(lambda: wandb.Run.log(self._wandb, row, step=step, commit=True))

    def _close(self, late: dict[str, Any]) -> None:
        self._calls.put(lambda: self._wandb.summary.update(late | {"outcome": self._run.outcome}))
        self._calls.put(self._finish)
        if not self._calls.finish(self._init_timeout + self._finish_timeout + _SECONDS_FOR_LOCAL_WORK):
            warn(f"W&B is still busy, and is left behind. {self._how_to_sync()}")

    def _connect(self) -> None:
        if isinstance(self._run_dir, Url):  # its working folder ends with the command, and `wandb sync` comes later
            self._folder = _lasting_folder(str(self.version))
            keep_on_disk(self._run_dir, "wandb", self._folder)
        mode = wandb.setup().settings.mode
        if mode in OFFLINE_MODES:
            run = self._init(mode)
        else:
            try:
                run = self._init(mode if has_key() else "offline")
            except wandb.Error as error:
                warn(f"W&B cannot be used, so this run is logged offline: {error}")
                wandb.teardown()  # its service would hold on to the run's id
                run = self._init("offline")
        # A callback's own `experiment.log` would move W&B's step on, and W&B would then drop that step's metrics.
        run.log = lambda data, step=None, commit=None: self.log_metrics(data)
        self._wandb = run
        internals.use_wandb_run(self, run)
        if run.offline:
            say(f"{'W&B':<12}offline. {self._how_to_sync()}")
        elif not run.disabled:
            say(f"{'W&B':<12}{run.url}")

    def _init(self, mode: Any) -> Any:
        config = self._run.spec.config
        settings = wandb.Settings(
            init_timeout=self._init_timeout,
            finish_timeout=self._finish_timeout,
            finish_timeout_raises=True,
            console="off",
            save_code=False,
            # Whatever `send_text` says: the command line, a git remote and SageMaker's arguments may hold keys.
            x_disable_meta=True,
            disable_git=True,
            git_remote_url="",
            sagemaker_disable=True,
            # These describe the machine and the user's script, and not the run.
            host="",
            x_save_requirements=False,
            label_disable=True,
        )
        return wandb.init(
            project=project_name(config.logger),
            entity=config.logger.entity,
            id=self.version,
            name=self._run_name,
            resume="allow",
            reinit="create_new",
            dir=self._folder,
            mode=mode,
            config=logged_config(config),
            allow_val_change=True,
            settings=settings,
        )

    def _finish(self) -> None:
        if self._run.outcome == "stopped":
            self._wandb.mark_preempting()  # W&B shows the run as preempted if an exit code other than 0 follows
        try:
            self._wandb.finish(exit_code=_EXIT_CODES[self._run.outcome])
        except TimeoutError:
            warn(f"W&B did not take all of the run in time. {self._how_to_sync()}")

    def _how_to_sync(self) -> str:
        folder = shlex.quote(str(self._folder / "wandb"))
        copy = f"{self._run_dir / 'wandb'} gets a copy. " if isinstance(self._run_dir, Url) else ""
        return f"{copy}To upload it: wandb login && wandb sync --include-online {folder}/*run-*"


def _lasting_folder(run_id: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache.absolute() / "sft_app" / "wandb" / re.sub(r"\W", "_", run_id)  # the id comes from run.json
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _seconds(variable: str, *, default: float) -> float:
    """W&B's own defaults are to wait for 90 seconds at the start, and for ever at the end."""
    try:
        return float(os.environ[variable])
    except (KeyError, ValueError):
        return default
