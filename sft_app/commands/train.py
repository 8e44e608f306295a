"""`train`: train, or resume if `run_dir` holds a checkpoint."""

from collections.abc import Sequence

from sft_app.config import Config
from sft_app.signals import stop_signals


def run(config: Config, argv: Sequence[str]) -> None:
    # These take many seconds, and a job that is preempted meanwhile must still exit as one to restart.
    with stop_signals():
        from sft_app.console import tokenizing_progress
        from sft_app.report.observers import make_observers
        from sft_app.training.run import train
        from sft_app.training.startup import check_at_start

        with tokenizing_progress() as progress:
            train(config, argv=argv, check=check_at_start, observers=make_observers(config), progress=progress)
