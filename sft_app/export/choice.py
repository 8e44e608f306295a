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

_KEYWORDS = (None, "auto", "last", "best")  # the values of `export.checkpoint` that name no checkpoint


def choose_checkpoint(config: Config, notify: Callable[[Notice], None], newest: Checkpoint | None = None) -> Checkpoint:
    """The checkpoint that `export.checkpoint` selects. A `newest` one has just been written, and is not checked."""
    run_dir, choice = location(config.run_dir), config.export.checkpoint
    folders = checkpoint_folders(run_dir)
    if choice in _KEYWORDS:
        newest = newest or newest_valid(folders, lambda _, text: notify(warning("corrupt", text)))
        if newest is None:
            raise InputError(f"{run_dir} holds no valid checkpoint. Set run_dir to the folder of a run that saved one.")
        state, record = newest.state, read_record(config.run_folder)
        reached_automatic_end = record and record.automatic_length and state.step >= state.schedule.total_steps
        auto_picks_best = (
            choice == "auto" and (state.stopped_early or reached_automatic_end) and state.best_step in folders
        )
        if not (choice == "best" or auto_picks_best) or state.best_step == state.step:
            return newest
        if state.best_step not in folders:
            raise InputError(
                f"{run_dir} kept no best checkpoint: that needs validation and checkpoint.keep_best=true. "
                "Use export.checkpoint=last."
            )
        folder = folders[state.best_step]
        if auto_picks_best:
            text = f"Step {state.best_step:,} had the lowest validation loss, so it is the one exported."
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
    """Refuses to replace the export of a later step whose checkpoint is damaged or gone: it is the only copy."""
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
