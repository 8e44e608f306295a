"""`logger=csv`."""

from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger

from sft_app.checkpoint.run_folder import METRICS_FILE
from sft_app.config import Config
from sft_app.lightning.loggers.base import RunLogger, numbers
from sft_app.storage import read_lines, writing


class CsvRun(RunLogger, CSVLogger):
    """Lightning's logger, with one file for the whole run, which has the lines of metrics.jsonl."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.run_folder, name="csv", version="")

    def log_start(self, settings: dict[str, Any], runtime: dict[str, Any], check: dict[str, Any]) -> None:
        # Lightning starts the file anew. By now, metrics.jsonl has been cut back to the checkpoint.
        self._write([*read_lines(Path(self.save_dir) / METRICS_FILE)])

    def _write_row(self, row: dict[str, Any], step: int) -> None:
        self._write([numbers(row) | {"step": step}])

    def _write(self, lines: list[dict[str, Any]]) -> None:
        with writing(Path(self.log_dir) / "metrics.csv"):
            writer = self.experiment
            for line in lines:
                writer.log_metrics(line, line["step"])
            writer.save()
