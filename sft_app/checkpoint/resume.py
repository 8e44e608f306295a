"""Where a command starts: afresh, from the run's newest checkpoint, or from another run's."""

import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sft_app.checkpoint import run_folder
from sft_app.checkpoint.checkpoints import (
    Checkpoint,
    CorruptCheckpointError,
    RunFacts,
    checkpoint_folders,
    newest_valid,
    valid_checkpoint,
)
from sft_app.checkpoint.identity import changeable_settings, data_identity, differences, model_identity, portable
from sft_app.checkpoint.run_folder import CHECKPOINTS, EXPORT, METRICS_FILE, RunRecord
from sft_app.checkpoint.schedule import Schedule
from sft_app.checkpoint.state import TrainingState
from sft_app.config.saved import CONFIG_FILE, to_yaml
from sft_app.data.prepare import write_rejected
from sft_app.distributed.ranks import Ranks, SharedError
from sft_app.errors import InputError
from sft_app.storage import append_line, discard, write_atomically, writing
from sft_app.training.build import RunSpec


@dataclass(frozen=True)
class Start:
    record: RunRecord
    facts: RunFacts
    progress: TrainingState
    checkpoint: Checkpoint | None
    is_branch: bool  # `checkpoint` is another run's
    changes: dict[str, tuple[Any, Any]]  # setting: (old, new)
    damaged: dict[Path, str]  # folder: warning


def find_start(spec: RunSpec, ranks: Ranks) -> Start:
    """Reads only, so a refused command leaves the folder as it was."""
    config, data, run_dir = spec.config, spec.data, Path(spec.config.run_dir)
    identity = ranks.on_rank_zero(lambda: model_identity(config) | data_identity(data, spec.plan))
    settings = changeable_settings(config, spec.plan)
    facts = RunFacts(identity, settings, list(data.stop_ids), list(data.new_token_ids))
    record = ranks.on_rank_zero(lambda: _claim(run_dir, identity, config.checkpoint.resume_from))

    damaged: dict[Path, str] = {}
    checkpoint = newest_valid(ranks.on_rank_zero(lambda: checkpoint_folders(run_dir)), damaged.__setitem__, ranks)
    is_branch = False
    if checkpoint is None and record.finished_step is None and config.checkpoint.resume_from:
        checkpoint, is_branch = _branch_point(Path(config.checkpoint.resume_from).expanduser(), ranks), True
    start = Start(record, facts, _fresh_progress(spec), checkpoint, is_branch, {}, damaged)
    return ranks.on_rank_zero(lambda: _continued(start, spec))


def open_run_folder(start: Start, spec: RunSpec) -> None:
    """Rank 0 only: make the folder say that the run goes on from `start`."""
    run_dir, step = Path(spec.config.run_dir), start.progress.step
    run_folder.write_record(run_dir, replace(start.record, finished_step=None))
    write_atomically(run_dir / CONFIG_FILE, to_yaml(portable(spec.config, spec.data)))
    with writing(run_dir / CHECKPOINTS):
        write_rejected(spec.data, run_dir)
        for folder in start.damaged:
            discard(temporary := folder.with_name(f"damaged-{folder.name}"))
            folder.rename(temporary)
    run_folder.rewind(run_dir, 0 if start.is_branch else step)
    if start.is_branch and start.checkpoint:
        run_folder.copy_history(start.checkpoint.folder.resolve().parents[1], run_dir, step)
    for name, (old, new) in start.changes.items():
        append_line(run_dir / run_folder.CHANGES_FILE, {"step": step + 1, "setting": name, "old": old, "new": new})


def _claim(run_dir: Path, identity: dict[str, str], resume_from: str | None) -> RunRecord:
    source = str(Path(resume_from).expanduser().resolve()) if resume_from else None
    if source and Path(source).is_relative_to(run_dir.resolve()):
        raise InputError(
            "checkpoint.resume_from is inside run_dir, whose later steps it would overwrite. "
            "Give the branch a new run_dir, or leave out checkpoint.resume_from to go on from the newest checkpoint."
        )
    record, new_record = run_folder.read_record(run_dir), RunRecord(uuid.uuid4().hex[:16], identity, source)
    if record is None:
        foreign = [name for name in (CONFIG_FILE, METRICS_FILE, CHECKPOINTS, EXPORT) if (run_dir / name).exists()]
        if foreign:
            raise InputError(
                f"{run_dir} holds {foreign[0]} but no {run_folder.RUN_FILE}, so it is no run that can be resumed, "
                "and training would overwrite it. Use another run_dir."
            )
        return new_record
    is_same_branch = source in (None, record.branched_from)
    if record.identity == identity and is_same_branch:
        return record
    if not (checkpoint_folders(run_dir) or record.finished_step or run_folder.last_logged_step(run_dir)):
        return new_record  # an attempt that never took a step
    if not is_same_branch:
        raise InputError(f"{run_dir} already holds a run that did not start from {resume_from}. Use a new run_dir.")
    raise _mismatch(run_dir, record.identity, identity, "Restore these to resume it, or use a new run_dir.")


def _branch_point(folder: Path, ranks: Ranks) -> Checkpoint:
    try:
        return valid_checkpoint(folder, ranks)
    except CorruptCheckpointError as error:
        nearby = checkpoint_folders(folder) or checkpoint_folders(folder.parent.parent)
        known = ", ".join(map(str, nearby.values()))
        raise SharedError(
            InputError(
                f"checkpoint.resume_from={folder} is not a whole checkpoint: {error}. "
                f"Name a folder such as {known or 'RUN/checkpoints/step-00000100'}."
            )
        ) from error


def _fresh_progress(spec: RunSpec) -> TrainingState:
    return TrainingState(Schedule.of(spec.config.scheduler, spec.plan.total_steps))


def _continued(start: Start, spec: RunSpec) -> Start:
    checkpoint, total_steps = start.checkpoint, spec.plan.total_steps
    if checkpoint is None:
        finished = start.record.finished_step
        if finished is not None and total_steps > finished:
            raise InputError(
                f"The run in {spec.config.run_dir} finished at step {finished}, and has no whole checkpoint "
                "to extend. Use a new run_dir."
            )
        return replace(start, progress=replace(start.progress, step=finished or 0))
    if checkpoint.facts.identity != start.facts.identity:
        fix = "Restore these. To train on other data, export the checkpoint and name the export as model.name."
        raise _mismatch(checkpoint.folder, checkpoint.facts.identity, start.facts.identity, fix)

    progress, old = checkpoint.progress, checkpoint.facts.settings
    if start.is_branch:
        if progress.step >= total_steps:
            raise InputError(
                f"{checkpoint.folder} is at step {progress.step}, and this run has only {total_steps}. "
                "Raise trainer.max_steps, or branch from an earlier checkpoint."
            )
        progress = replace(progress, best_step=None, best_val_loss=None)
    changes = {name: (old[name], new) for name, new in start.facts.settings.items() if old.get(name, new) != new}
    if any(name.startswith("scheduler.") for name in changes):
        progress = replace(progress, schedule=start.progress.schedule)
    elif progress.step < total_steps:
        progress = replace(progress, schedule=progress.schedule.resized(total_steps, completed=progress.step))
    return replace(start, progress=progress, changes=changes)


def _mismatch(folder: Path, saved: dict[str, str], now: dict[str, str], fix: str) -> InputError:
    listing = "".join(f"\n  {line}" for line in differences(saved, now))
    return InputError(f"{folder} belongs to a run with another model, data or plan:{listing}\n{fix}")
