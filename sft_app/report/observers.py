"""Who watches a run."""

from pathlib import Path

from sft_app.config import Config
from sft_app.report.terminal import ResultsView, TerminalView
from sft_app.training.events import Observer


def make_observers(config: Config) -> list[Observer]:
    return [TerminalView(), ResultsView(Path(config.run_dir))]
