"""Who watches a run."""

from pathlib import Path

from sft_app.config import Config
from sft_app.report.samples import SampleGenerations
from sft_app.report.terminal import ResultsView, TerminalView
from sft_app.training.events import Observer


def make_observers(config: Config) -> list[Observer]:
    """In the order in which they are told. matplotlib and the loggers are slow to import, so only those in use are."""
    options, samples = config.logger, SampleGenerations()
    readers: list[Observer] = []
    if options.report:
        from sft_app.report.run_report import RunReport

        readers.append(RunReport(samples))
    if options.name == "wandb":
        from sft_app.report.wandb_run import WandbRun

        readers.append(WandbRun(samples))
    elif options.name == "tensorboard":
        from sft_app.report.tensorboard_run import TensorBoardRun

        readers.append(TensorBoardRun(samples))
    return [TerminalView(), *([samples] if readers else []), *readers, ResultsView(Path(config.run_dir))]
