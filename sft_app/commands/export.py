"""`export`: turn a checkpoint into a Hugging Face folder."""

from collections.abc import Sequence

from sft_app.checkpoint.run_folder import require_record
from sft_app.config import Config
from sft_app.console import say, show, warn
from sft_app.export.destinations import check_destinations
from sft_app.export.export import choose_checkpoint, export_checkpoint
from sft_app.storage.urls import location


def run(config: Config, argv: Sequence[str]) -> None:
    run_dir = location(config.run_dir)
    require_record(run_dir)
    check_destinations(config)
    checkpoint = choose_checkpoint(run_dir, config.export.checkpoint, warn)
    say(f"Exported step {checkpoint.state.step} to {export_checkpoint(config, checkpoint, show)}")
