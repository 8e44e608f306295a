"""A run in TensorBoard's event files."""

import html
import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from sft_app.config.logged import logged_config
from sft_app.console import printable
from sft_app.errors import InputError
from sft_app.report.run_facts import Table, generation_table, start_tables
from sft_app.report.samples import SampleGenerations
from sft_app.training.events import Observer, RunEnd, RunStart, StepEnd


class TensorBoardRun(Observer):
    def __init__(self, samples: SampleGenerations) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise InputError("logger=tensorboard needs one more package: pip install tensorboard")
        self._samples = samples
        self._writer: Any = None
        self._send_text = False

    def on_start(self, start: RunStart) -> None:
        from torch.utils.tensorboard import SummaryWriter

        config, step = start.config, start.completed_steps
        # Steps after the checkpoint are about to be run again, so TensorBoard has to forget them.
        purge_step = step + 1 if step else 0
        self._writer = SummaryWriter(str(Path(config.run_dir) / "tensorboard"), purge_step=purge_step, flush_secs=30)
        self._send_text = config.logger.send_text
        self._add_text("config", yaml.safe_dump(logged_config(config), sort_keys=False, allow_unicode=True), step)
        self._add_text("startup_check", json.dumps(start.check, indent=2), step)
        for name, table in start_tables(start).items():
            self._add_table(name, table, step)

    def on_step(self, step: StepEnd) -> None:
        for name, value in step.metrics.items():
            self._writer.add_scalar(name, value, step.step)
        if step.fill_rates:
            self._writer.add_histogram("packing/fill_rate_histogram", np.array(step.fill_rates), step.step, bins=16)

    def on_end(self, end: RunEnd) -> None:
        if self._writer is None:
            return
        if self._samples.rows and self._send_text:
            self._add_table("generations", generation_table(self._samples.rows), end.completed_steps)
        self._writer.close()

    def _add_table(self, name: str, table: Table, step: int) -> None:
        rows = ["".join(f"<td>{_literal(str(cell))}</td>" for cell in row) for row in (table.header, *table.rows)]
        self._writer.add_text(name, "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>", step)

    def _add_text(self, name: str, text: str, step: int) -> None:
        self._writer.add_text(name, _literal(text), step)


def _literal(text: str) -> str:
    """TensorBoard renders Markdown, except inside an HTML block."""
    return f"<pre>{html.escape(printable(text))}</pre>"
