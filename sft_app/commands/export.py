"""`export`: turn a checkpoint into a Hugging Face folder."""

from collections.abc import Sequence

from sft_app.checkpoint.run_folder import require_record
from sft_app.config import Config
from sft_app.console import say, show
from sft_app.export.choice import choose_checkpoint
from sft_app.export.destinations import check_folder
from sft_app.export.export import export_checkpoint
from sft_app.export.upload import check_repository
from sft_app.storage.urls import location


def run(config: Config, argv: Sequence[str]) -> None:
    require_record(location(config.run_dir))
    check_folder(config)
    check_repository(config)
    checkpoint = choose_checkpoint(config, show)
    say(f"Exported step {checkpoint.state.step} to {export_checkpoint(config, checkpoint, show)}")
