"""`metrics.jsonl`: one line for each step, with all that was logged during it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from sft_app.checkpoint.run_folder import METRICS_FILE
from sft_app.storage import append_line

_COUNTS = ("tokens/", "train/skipped")


class MetricsFile(Logger):
    """Collects a step's training and validation metrics, until `end_step` writes them as one line."""

    def __init__(self, run_dir: Path) -> None:
        super().__init__()
        self._run_dir = run_dir
        self._pending: dict[str, float] = {}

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

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._pending |= {name: float(value) for name, value in metrics.items() if name not in ("epoch", "step")}

    def end_step(self, step: int) -> None:
        metrics, self._pending = self._pending, {}
        line = {
            name: int(value) if name.startswith(_COUNTS) and value.is_integer() else value
            for name, value in metrics.items()
            if math.isfinite(value)
        }
        if line:
            append_line(self._run_dir / METRICS_FILE, {"step": step} | line)
