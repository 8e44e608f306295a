"""`metrics.jsonl`: one line for each step, with all that was logged during it."""

from pathlib import Path
from typing import Any

from sft_app.checkpoint.run_folder import METRICS_FILE
from sft_app.lightning.loggers.base import StepLogger, numbers
from sft_app.storage import append_line


class MetricsFile(StepLogger):
    def __init__(self, run_dir: Path) -> None:
        super().__init__()
        self._run_dir = run_dir

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self._run_dir)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The run's config.yaml has them."""

    def _write_row(self, row: dict[str, Any], step: int) -> None:
        append_line(self._run_dir / METRICS_FILE, {"step": step} | numbers(row))
