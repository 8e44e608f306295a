"""`dashboard`: create the W&B workspace."""

from collections.abc import Sequence

from sft_app.config import Config
from sft_app.console import say
from sft_app.lightning.loggers.wandb_dashboard import create_workspace


def run(config: Config, argv: Sequence[str]) -> None:
    say(f"The workspace is at {create_workspace(config.logger)}")
