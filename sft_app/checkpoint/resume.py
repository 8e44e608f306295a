"""Where a run starts: afresh, from its newest checkpoint, or from another run's."""

import shlex
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import yaml

from sft_app.checkpoint import run_folder
from sft_app.checkpoint.checkpoints import (
    STATE_FILE,
    Checkpoint,
    CorruptCheckpointError,
    checkpoint_folders,
    folder_of_step,
    has_begun,
    newest_valid,
    remove_uncommitted,
    set_aside,
    valid_checkpoint,
)
from sft_app.checkpoint.identity import (
    SETTINGS_BEFORE_THEY_EXISTED,
    changeable_settings,
    portable,
    require_identity,
    run_identity,
)
from sft_app.checkpoint.run_folder import CHECKPOINTS, EXPORT, RUN_FILE, RunRecord, read_record
from sft_app.checkpoint.schedule import Schedule
from sft_app.checkpoint.state import TrainingState
from sft_app.config import Config
from sft_app.config.saved import CONFIG_FILE, read_saved, to_yaml
from sft_app.data.prepare import PreparedData, write_rejected
from sft_app.distributed.ranks import Ranks
from sft_app.errors import InputError
from sft_app.notices import Notice, warning
from sft_app.packing.plan import Plan
from sft_app.storage import append_line, writing
from sft_app.storage.mirror import pull, push
from sft_app.storage.ownership import claim_growing, require_growable, require_replaceable, write_owned
from sft_app.storage.urls import Location, location

Changes = dict[str, tuple[Any, Any]]  # by setting: the old value and the new


class Resumption:
    """Finds the checkpoint and the state that a run starts from. Every rank creates one.

    Only `open_run_folder` writes, so a refused command leaves the folder unchanged.
    """

    def __init__(
        self,
        config: Config,
        data: PreparedData,
        plan: Plan,
        ranks: Ranks,
        *,
        automatic_length: bool,
        ema_decay: float | None,
    ) -> None:
        self._config, self._data, self._total_steps = config, data, plan.total_steps
        self._run_dir, branch_from = location(config.run_dir), config.checkpoint.resume_from
        self._identity = ranks.on_rank_zero(lambda: run_identity(config, data, plan))
        self._epoch_ends = plan.epoch_ends(config.checkpoint.every_epochs)
        self._settings = changeable_settings(config, plan) | {"EMA decay": ema_decay}
        self.record = ranks.on_rank_zero(
            lambda: _record_for(self._run_dir, self._identity, branch_from, automatic_length)
        )
        self.record = replace(self.record, validation=data.validation.fingerprint)

        self._corrupt: dict[Location, str] = {}
        folders = ranks.on_rank_zero(lambda: checkpoint_folders(self._run_dir))
        self.checkpoint = newest_valid(folders, self._corrupt.__setitem__, ranks)
        self.is_branch = bool(branch_from) and self.checkpoint is None and self.record.finished_step is None
        if branch_from and self.is_branch:
            self.checkpoint = _branch_point(location(branch_from), ranks)
        self.state, self.changes = ranks.on_rank_zero(self._starting_state)
        self.first_step = self.state.step + 1
        self.is_finished = self.state.stopped_early or self.state.step >= self._total_steps
        if not self.is_finished:
            is_still_automatic = self.record.automatic_length and (self.is_branch or "total steps" not in self.changes)
            self.record = replace(self.record, automatic_length=is_still_automatic, diverged=None)
            ranks.on_rank_zero(self._check_export_choice)
            ranks.on_rank_zero(self._check_files)

    @property
    def notices(self) -> list[Notice]:
        return [warning("corrupt", text) for text in self._corrupt.values()]

    def describe(self, state: TrainingState, new_token_ids: Sequence[int]) -> Checkpoint:
        """The description of the checkpoint that the run would save in `state`."""
        ids = list(self._data.stop_ids), list(new_token_ids)
        return Checkpoint(
            folder_of_step(self._run_dir, state.step), self._identity, self._settings, *ids, state, self._data.rows
        )

    def open_run_folder(self) -> None:
        """On rank 0, writes the run's record and config, and rewinds its logs to the step that it starts from."""
        run_dir, step = self._config.run_folder, self.state.step
        claim_growing(run_dir, [*run_folder.growing_names(self._config), *[RUN_FILE] * (not read_record(run_dir))])
        run_folder.write_record(run_dir, replace(self.record, finished_step=None))
        if text := self._new_config_file():
            write_owned(run_dir / CONFIG_FILE, text)
        if self._data.replay_answers:
            write_owned(run_dir / run_folder.REPLAY_FILE, self._data.replay_answers)
        with writing(run_dir / CHECKPOINTS):
            write_rejected(self._data, run_dir)
            for folder in self._corrupt:
                set_aside(folder)
            remove_uncommitted(self._run_dir)
        run_folder.rewind(run_dir, 0 if self.is_branch else step)
        if self.is_branch and self.checkpoint:
            run_folder.copy_history(pull(self.checkpoint.folder.resolve().parent.parent), run_dir, step)
        for name, (old, new) in self.changes.items():
            append_line(run_dir / run_folder.CHANGES_FILE, {"step": step + 1, "setting": name, "old": old, "new": new})
        push(self._run_dir)

    def _new_config_file(self) -> str | None:
        """The text to write to config.yaml, or None if that file already has these values, perhaps after an edit."""
        text, folder = to_yaml(portable(self._config, self._data)), self._config.run_folder
        no_run_dir = {"run_dir": None}
        is_same = read_record(folder) and (read_saved(folder) or {}) | no_run_dir == yaml.safe_load(text) | no_run_dir
        return None if is_same else text

    def _check_files(self) -> None:
        folder = self._config.run_folder
        if self._new_config_file():
            fix = f"Make this command's changes in it too, and go on with: sft-app train run_dir={self._run_dir}"
            require_replaceable(folder, [CONFIG_FILE], fix)
        require_replaceable(folder, [run_folder.REJECTED_FILE, *[run_folder.REPORT_FILE] * self._config.logger.report])
        require_replaceable(folder, [run_folder.REPLAY_FILE] * self._config.retain.replays)
        require_growable(folder, run_folder.growing_names(self._config))

    def _starting_state(self) -> tuple[TrainingState, Changes]:
        checkpoint, total_steps = self.checkpoint, self._total_steps
        schedule = Schedule.of(self._config.scheduler, total_steps)
        if checkpoint is None:
            finished = self.record.finished_step
            if finished is not None and total_steps > finished:
                raise InputError(
                    f"The run in {self._run_dir} finished at step {finished}, and has no valid checkpoint to extend. "
                    "Use a new run_dir."
                )
            return TrainingState(schedule, step=finished or 0), {}
        require_identity(
            checkpoint.folder, checkpoint.identity, self._identity, _mismatch_advice(checkpoint.folder.parent.parent)
        )

        state, old = replace(checkpoint.state), SETTINGS_BEFORE_THEY_EXISTED | checkpoint.settings
        changes = {name: (old[name], new) for name, new in self._settings.items() if old.get(name, new) != new}
        if optimizers := changes.get("optimizer._target_"):
            raise InputError(
                f"{checkpoint.folder} holds the state of {optimizers[0]}, which {optimizers[1]} cannot go on from. "
                "Restore the optimizer, or export the checkpoint and name the export as model.name."
            )
        if self.is_branch:
            if state.step >= total_steps:
                raise InputError(
                    f"{checkpoint.folder} is at step {state.step}, and this run has only {total_steps}. "
                    "Raise trainer.max_steps, or branch from an earlier checkpoint."
                )
            state.best_step = state.best_val_loss = None
        if self.is_branch or total_steps > old["total steps"]:
            state.stopped_early = False
        if any(name.startswith("scheduler.") for name in changes):
            state.schedule = schedule
        elif state.step < total_steps:
            state.schedule = state.schedule.resized(total_steps, completed=state.step)
        return state, changes

    def _check_export_choice(self) -> None:
        """Checks `export.checkpoint` now, since it is first used after the last step."""
        choice, options = self._config.export.checkpoint, self._config.checkpoint
        if choice in (None, "auto", "last"):
            return
        if choice == "best":
            if not (options.keep_best and len(self._data.validation)) and self.state.best_step is None:
                raise InputError(
                    "export.checkpoint=best needs validation samples and checkpoint.keep_best=true. "
                    "Raise data.val_fraction, or leave out export.checkpoint to export the last step."
                )
            return
        # The scheduled checkpoints that pruning will have left when the run ends.
        every = options.every_steps or self._total_steps
        due = {*range(every, self._total_steps, every), *self._epoch_ends, self._total_steps}
        kept = sorted({*checkpoint_folders(self._run_dir), *(step for step in due if step > self.state.step)})
        kept = kept if options.keep == "all" else kept[-options.keep :]
        kept += [self.state.best_step] if self.state.best_step else []
        names = [folder_of_step(self._run_dir, step).name for step in kept]
        if choice not in names and not (location(choice) / STATE_FILE).is_file():
            raise InputError(
                f"export.checkpoint={choice} will not be there when the run ends. Use best, or one of: "
                f"{', '.join(names)}. checkpoint.every_steps and checkpoint.keep decide which there are."
            )


def _record_for(
    run_dir: Location, identity: dict[str, str], resume_from: str | None, automatic_length: bool
) -> RunRecord:
    source = str(location(resume_from).resolve()) if resume_from else None
    if source and f"{source}/".startswith(f"{run_dir.resolve()}/"):
        raise InputError(
            "checkpoint.resume_from is inside run_dir, whose later steps it would overwrite. "
            "Give the branch a new run_dir, or leave out checkpoint.resume_from to go on from the newest checkpoint."
        )
    record = read_record(run_dir)
    new_record = RunRecord(uuid.uuid4().hex[:16], identity, source, automatic_length=automatic_length)
    if record is None:
        foreign = [
            name for name in (CONFIG_FILE, run_folder.METRICS_FILE, CHECKPOINTS, EXPORT) if (run_dir / name).exists()
        ]
        if foreign:
            raise InputError(
                f"{run_dir} holds {foreign[0]} but no {RUN_FILE}, so it is no run that can be resumed, "
                "and training would overwrite it. Use another run_dir."
            )
        return new_record
    is_same_branch = source in (None, record.branched_from)
    if record.identity == identity and is_same_branch:
        return record if has_begun(run_dir) else replace(record, automatic_length=automatic_length)
    if not has_begun(run_dir):
        return new_record
    if not is_same_branch:
        raise InputError(f"{run_dir} already holds a run that did not start from {resume_from}. Use a new run_dir.")
    require_identity(run_dir, record.identity, identity, _mismatch_advice(run_dir))
    return record


def next_stage_command(run_dir: Location) -> str:
    """The command that starts a new run from this run's export."""
    path = ((read_saved(run_dir) or {}).get("export") or {}).get("path") or run_dir / EXPORT
    return f"sft-app train {shlex.quote(f'model.name={path}')} data.path=FILE {shlex.quote(f'run_dir={run_dir}-2')}"


def _mismatch_advice(run_dir: Location) -> str:
    return (
        "Restore these to resume it, or use a new run_dir. To train its model on other data, export it if the run "
        f"has not finished, and then: {next_stage_command(run_dir)}"
    )


def _branch_point(folder: Location, ranks: Ranks) -> Checkpoint:
    try:
        return valid_checkpoint(folder, ranks)
    except CorruptCheckpointError as error:
        nearby = checkpoint_folders(folder) or checkpoint_folders(folder.parent.parent)
        known = ", ".join(map(str, nearby.values()))
        raise InputError(
            f"checkpoint.resume_from={folder} is not a valid checkpoint: {error}. "
            f"Name a folder such as {known or 'RUN/checkpoints/step-00000100'}."
        ).as_collective() from error
