"""`train`: train, or resume if `run_dir` holds a checkpoint."""

from collections.abc import Sequence

from sft_app.config import Config
from sft_app.console import surviving_closed_output
from sft_app.errors import Stopped
from sft_app.signals import resume_command, stop_signals


def run(config: Config, argv: Sequence[str]) -> None:
    # The imports take many seconds, and a job that is preempted meanwhile must still exit as one to restart.
    with stop_signals(), surviving_closed_output():
        from sft_app.lightning.datamodule import SftDataModule
        from sft_app.lightning.module import SftModule
        from sft_app.lightning.trainer import make_trainer
        from sft_app.run.job import start_job

        try:
            with start_job(config, argv) as ranks:
                trainer, module = ranks.share_errors(lambda: (make_trainer(config), SftModule(config)))
                trainer.fit(module, datamodule=SftDataModule(config))
        except Stopped as stop:
            if not str(stop):  # only rank 0 has the message
                raise
            raise Stopped(f"{stop} To resume:\n{resume_command(argv, config.run_dir)}") from None
