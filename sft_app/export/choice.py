"""Which checkpoint is exported."""

from collections.abc import Callable

from sft_app.checkpoint.checkpoints import (
    Checkpoint,
    CorruptCheckpointError,
    checkpoint_folders,
    folder_of_step,
    newest_valid,
    valid_checkpoint,
)
from sft_app.checkpoint.run_folder import CHECKPOINTS, read_record
from sft_app.config import Config
from sft_app.errors import InputError
from sft_app.export.destinations import ELSEWHERE, export_location, read_manifest, run_id
from sft_app.notices import Notice, warning
from sft_app.storage.urls import location

RULES = (None, "auto", "last", "best")  # the values of `export.checkpoint` that name no checkpoint


def choose_checkpoint(config: Config, notify: Callable[[Notice], None], newest: Checkpoint | None = None) -> Checkpoint:
    """`newest` is given if it has just been written, and so needs no check."""
    run_dir, choice = location(config.run_dir), config.export.checkpoint
    folders = checkpoint_folders(run_dir)
    if choice in RULES:
        newest = newest or newest_valid(folders, lambda _, text: notify(warning("corrupt", text)))
        if newest is None:
            raise InputError(f"{run_dir} holds no valid checkpoint. Set run_dir to the folder of a run that saved one.")
        state, record = newest.state, read_record(config.run_folder)
        has_run_its_length = record and record.automatic_length and state.step >= state.schedule.total_steps
        is_best_meant = choice == "auto" and (state.stopped_early or has_run_its_length) and state.best_step in folders
        if not (choice == "best" or is_best_meant) or state.best_step == state.step:
            return newest
        if state.best_step not in folders:
            raise InputError(
                f"{run_dir} kept no best checkpoint: that needs validation and checkpoint.keep_best=true. "
                "Use export.checkpoint=last."
            )
        folder = folders[state.best_step]
        if is_best_meant:
            text = f"Step {state.best_step:,} had the lowest validation loss, and is the model."
            notify(Notice("best_step", f"{text} export.checkpoint=last takes step {state.step:,}."))
    else:
        by_name = run_dir / CHECKPOINTS / str(choice)
        folder = by_name if by_name.is_dir() else location(str(choice))
    try:
        return valid_checkpoint(folder)
    except CorruptCheckpointError as error:
        names = ", ".join(path.name for path in folders.values()) or "none"
        raise InputError(f"{folder} is not a valid checkpoint: {error}. The run has: {names}.") from error


def require_no_later_export_lost(config: Config, checkpoint: Checkpoint) -> None:
    """Once its checkpoint is damaged or gone, an export is the only copy of that step."""
    manifest = read_manifest(folder := export_location(config))
    step = manifest.get("step", 0)
    if config.export.overwrite or step <= checkpoint.state.step or manifest.get("run_id") != run_id(config):
        return
    try:
        valid_checkpoint(folder_of_step(location(config.run_dir), step))
    except CorruptCheckpointError:
        raise InputError(
            f"{folder} is the only copy of step {step}, whose checkpoint is damaged or gone, and step "
            f"{checkpoint.state.step} would replace it. {ELSEWHERE}, or add export.overwrite=true."
        ) from None
