"""What the shipped loggers add to Lightning's: one row for each step, and no writes before the run's folder is held."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.fabric.loggers.logger import rank_zero_experiment
from lightning.pytorch.loggers import Logger

from sft_app.config import Config
from sft_app.console import warn
from sft_app.errors import CommandError, InputError
from sft_app.run.run import Run
from sft_app.storage.mirror import push
from sft_app.storage.urls import location

FILL_HISTOGRAM = "packing/fill_rate_histogram"
_COUNTS = ("tokens/", "train/skipped")


class StepLogger(Logger):
    """Collects all that is logged during a step, whatever step it names, until `Recorder` calls `end_step`."""

    _pending: Mapping[str, Any] = {}

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._pending = {**self._pending, **metrics}

    def end_step(self, step: int) -> None:
        if row := self._take_row():
            self._write_row(row, step)

    def _write_row(self, row: dict[str, Any], step: int) -> None:
        raise NotImplementedError

    def _take_row(self) -> dict[str, Any]:
        """Without the numbers that are not finite. What is no number, such as an image, stays as it is."""
        pending, self._pending, row = self._pending, {}, {}
        for name, value in pending.items():
            if name in ("epoch", "step"):
                continue
            if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
                row[name] = value
            elif math.isfinite(number := float(value)):
                row[name] = int(number) if name.startswith(_COUNTS) and number.is_integer() else number
        return row


class RunLogger(StepLogger):
    """Goes before one of Lightning's loggers among a class's bases. The `Reporting` callback drives it, on rank 0."""

    _run: Run
    _is_open = _is_closed = False

    def attach(self, run: Run, hyperparameters: Mapping[str, Any]) -> None:
        """From here on the logger may open: the folder is held, and the run has steps left."""
        self._run, self._module_hyperparameters = run, hyperparameters

    @property
    def folder_id(self) -> str | None:
        """The run's id, which is the same after a resume."""
        return self._run.folder.resumption.record.run_id if hasattr(self, "_run") and self._run.folder else None

    def open(self) -> None:
        if not self._is_open:
            self._is_open = True
            self._open()

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        # Lightning asks before any hook has run, by way of `hasattr`.
        if not hasattr(self, "_run"):
            raise AttributeError(f"{type(self).__name__} has an experiment only from `setup` of trainer.fit on.")
        self.open()
        return self._opened_experiment()

    def log_hyperparams(self, params: Any = None, *args: Any, **kwargs: Any) -> None:
        # Lightning passes the module's config, which `log_start` has given with the Hub's commits pinned.
        if params and hasattr(self, "_run") and not self._is_closed and params != self._module_hyperparameters:
            self.open()
            self._add_hyperparams(params, *args, **kwargs)

    def log_start(self, settings: dict[str, Any], runtime: dict[str, Any], check: dict[str, Any]) -> None:
        """The resolved config, the hardware, and the result of the start-up check."""

    def add_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Loggers that have no tables or histograms leave them out."""

    def add_histogram(self, name: str, values: Sequence[float], step: int) -> None: ...

    def save(self) -> None:
        """Lightning calls this after every `log_metrics`."""

    def finalize(self, status: str = "success") -> None:
        if self._is_open and not self._is_closed:
            late, self._is_closed = self._take_row(), True
            self._close(late if self._run.outcome == "finished" else {})
            if self._run.outcome != "failed":  # where the bucket may be the cause
                self._push_last_files()

    def _push_last_files(self) -> None:
        """Lightning closes its loggers after all callbacks, and so after their last copy to a bucket."""
        try:
            push(self._run.spec.config.run_dir)
        except CommandError as error:
            warn(f"The last files of {type(self).__name__} are not in the bucket: {error}")

    def _open(self) -> None: ...

    def _opened_experiment(self) -> Any:
        return super().experiment  # type: ignore[misc]

    def _add_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        super().log_hyperparams(params, *args, **kwargs)  # type: ignore[safe-super]

    def _close(self, late: dict[str, Any]) -> None:
        """`late` is what was logged after the last step had ended."""


def run_name(config: Config) -> str:
    return f"{config.name}/{location(config.run_dir).resolve().name}"


def numbers(row: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, int | float)}


def require_package(name: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise InputError(f"logger={name} needs one more package: pip install {name}")
