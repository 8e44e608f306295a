"""`logger=tensorboard`."""

import html
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import yaml
from lightning.pytorch.loggers import TensorBoardLogger

from sft_app.config import Config
from sft_app.console import printable
from sft_app.lightning import internals
from sft_app.lightning.loggers.base import RunLogger, numbers, require_package


class TensorBoardRun(RunLogger, TensorBoardLogger):
    """Lightning's logger, with one folder for the whole run."""

    def __init__(self, config: Config) -> None:
        require_package("tensorboard")
        super().__init__(config.run_folder, name="tensorboard", version="", default_hp_metric=False, flush_secs=30)

    def log_start(self, settings: dict[str, Any], runtime: dict[str, Any], check: dict[str, Any]) -> None:
        self._add_text("config", _literal(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)))
        self._add_text("startup_check", _literal(json.dumps(check, indent=2)))

    def add_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        cells = ["".join(f"<td>{_literal(str(cell))}</td>" for cell in row) for row in (header, *rows)]
        self._add_text(name, "<table>" + "".join(f"<tr>{row}</tr>" for row in cells) + "</table>")

    def add_histogram(self, name: str, values: Sequence[float], step: int) -> None:
        self.experiment.add_histogram(name, np.array(values), step, bins=16)

    def _open(self) -> None:
        # Steps after the checkpoint are about to be run again, so TensorBoard has to forget them.
        step = self._run.state.step
        internals.summary_writer_arguments(self)["purge_step"] = step + 1 if step else 0

    def _write_row(self, row: dict[str, Any], step: int) -> None:
        TensorBoardLogger.log_metrics(self, numbers(row), step)

    def _close(self, late: dict[str, Any]) -> None:
        self._write_row(late, self._run.state.step)
        self.experiment.close()

    def _add_text(self, name: str, markup: str) -> None:
        self.experiment.add_text(name, markup, self._run.state.step)


def _literal(text: str) -> str:
    """TensorBoard renders Markdown, except inside an HTML block."""
    return f"<pre>{html.escape(printable(text))}</pre>"
