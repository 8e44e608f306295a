"""`export`: turn a checkpoint into a Hugging Face folder."""

from collections.abc import Sequence
from dataclasses import replace

from sft_app.checkpoint.run_folder import require_record
from sft_app.config import Config
from sft_app.console import say, show, warn
from sft_app.export.destinations import check_destinations
from sft_app.export.export import choose_checkpoint, export_checkpoint
from sft_app.storage.urls import location


def run(config: Config, argv: Sequence[str]) -> None:
    run_dir = location(config.run_dir)
    require_record(run_dir)
    # The folder may be someone else's, and the token is the user's.
    if config.export.hub_id and not any("hub_id" in word for word in argv):
        say(f"This export is not uploaded. For that, add export.hub_id={config.export.hub_id} to the command.")
        config = replace(config, export=replace(config.export, hub_id=None))
    check_destinations(config)
    checkpoint = choose_checkpoint(run_dir, config.export.checkpoint, warn)
    say(f"Exported step {checkpoint.state.step} to {export_checkpoint(config, checkpoint, show)}")
