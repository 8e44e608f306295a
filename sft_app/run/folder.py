"""Holds a run's folder while the run lasts: resumes from it, saves into it atomically, and exports at the end."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from sft_app.checkpoint import run_folder
from sft_app.checkpoint.background import BackgroundSaver
from sft_app.checkpoint.checkpoints import checkpoint_folders, prune, read_checkpoint, save_checkpoint
from sft_app.checkpoint.identity import portable
from sft_app.checkpoint.resume import Resumption
from sft_app.checkpoint.state import TrainingState
from sft_app.checkpoint.tensor_files import load_training_state, saved_weights
from sft_app.distributed.agreement import require_shared_run_dir
from sft_app.distributed.ranks import Ranks
from sft_app.errors import CommandError, InputError, RunError
from sft_app.export.choice import choose_checkpoint
from sft_app.export.destinations import check_folder, export_location, has_export, note_dependence
from sft_app.export.export import export_checkpoint
from sft_app.export.gguf import try_converter
from sft_app.export.upload import check_repository
from sft_app.model.weights import nf4
from sft_app.notices import Notice
from sft_app.run.averaging import WeightAverage
from sft_app.run.disk import check_disk
from sft_app.run.finished import diverged_error, finished_notice, refuse_changes
from sft_app.run.spec import RunSpec
from sft_app.run.step import TrainStep
from sft_app.storage import writing
from sft_app.storage.mirror import leased, pull, push, write_as
from sft_app.storage.urls import Location, location


class RunFolder:
    """Every rank has to make the same calls."""

    resumption: Resumption  # from `open` on

    def __init__(self, notify: Callable[..., None]) -> None:
        self._notify, self._lock = notify, ExitStack()
        self._saver: BackgroundSaver | None = None
        self._saved_at = time.monotonic()

    def open(self, spec: RunSpec) -> RunSpec:
        """Locks the folder and finds its checkpoint. Returns `spec` with the names of the saved weights."""
        config, ranks = spec.config, spec.ranks
        ranks.on_rank_zero(lambda: self._lock.enter_context(run_folder.locked(config.run_folder)))
        write_as(config.run_dir, ranks.on_rank_zero(lambda: self._lock.enter_context(leased(config.run_dir))))
        require_shared_run_dir(location(config.run_dir), ranks)
        ranks.on_rank_zero(lambda: pull(config.run_dir))
        self._saver = BackgroundSaver(ranks) if config.checkpoint.background else None
        automatic_length = "trainer.epochs" in spec.automatic
        self.resumption = Resumption(
            config, spec.data, spec.plan, ranks, automatic_length=automatic_length, ema_decay=spec.ema_decay
        )
        self._notify(*self.resumption.notices)
        if not (checkpoint := self.resumption.checkpoint):
            return spec
        saved = ranks.on_rank_zero(lambda: saved_weights(checkpoint.folder))
        return replace(spec, saved_weights=saved, vocabulary=replace(spec.vocabulary, new_ids=checkpoint.new_token_ids))

    def is_finished(self, spec: RunSpec) -> bool:
        """An exported run takes no step again, even if its last checkpoint is damaged."""
        reached_end = (self.resumption.record.finished_step or 0) >= spec.plan.total_steps
        return self.resumption.is_finished or spec.ranks.on_rank_zero(lambda: reached_end and has_export(spec.config))

    def confirm_finished(self, spec: RunSpec) -> Location | None:
        """Returns the export, and first makes it if the job died between its last save and its export."""
        resumption, export_dir = self.resumption, None
        spec.ranks.on_rank_zero(lambda: refuse_changes(spec, resumption))
        exported_step, step = resumption.record.finished_step or 0, resumption.state.step
        self._refuse_divergence(spec)
        if resumption.checkpoint:
            is_exported = spec.ranks.on_rank_zero(lambda: exported_step >= step and has_export(spec.config))
            export_dir = export_location(spec.config) if is_exported else self.export(spec, step, None)
        self._notify(spec.ranks.on_rank_zero(lambda: finished_notice(spec, max(step, exported_step))))
        return export_dir

    def check_destinations(self, spec: RunSpec) -> None:
        for check in (check_folder, check_repository, try_converter):
            spec.ranks.on_rank_zero(partial(check, spec.config))
        self._notify(*spec.ranks.on_rank_zero(partial(check_disk, spec, self.resumption.state.step)))

    def restore(self, spec: RunSpec, model: nn.Module, step: TrainStep, average: WeightAverage | None) -> None:
        resumption, ranks, state = self.resumption, spec.ranks, self.resumption.state
        if checkpoint := resumption.checkpoint:
            folder, averaged = checkpoint.folder, average.tensors if average else None
            model = spec.parallelism.saved_model(model)
            optimizer = spec.parallelism.saved_optimizer(model, step.optimizer)
            load = partial(load_training_state, model, optimizer, folder, ranks.host_group)
            ranks.share_errors(lambda: load(updates=state.updates, average=averaged))
            spec.parallelism.take_loaded(model, optimizer)
            ranks.share_errors(lambda: step.rate.restore(folder, resumption.changes))
            self._notify(Notice("resume", f"{'Branching' if resumption.is_branch else 'Resuming'} from {folder}."))
        for name, (old, new) in resumption.changes.items():
            self._notify(Notice("change", f"Changed from step {state.step + 1} on: {name} was {old}, is now {new}."))
        ranks.on_rank_zero(resumption.open_run_folder)
        ranks.on_rank_zero(lambda: note_dependence(spec.config))
        self._saved_at = time.monotonic()

    def vote(self, spec: RunSpec, step: int, is_signalled: bool) -> tuple[bool, bool]:
        """Whether any rank got a stop signal, and whether a regular save is due. The ranks' clocks differ."""
        options, saver = spec.config.checkpoint, self._saver
        is_time = time.monotonic() - self._saved_at >= 60 * (options.every_minutes or math.inf)
        votes = spec.ranks.gather((is_signalled, is_time, saver and saver.has_failed))
        is_signalled, is_time, has_failed = map(any, zip(*votes, strict=True))
        if saver and has_failed:
            saver.wait()
        is_step = bool(options.every_steps and step % options.every_steps == 0)
        return is_signalled, is_time or is_step or step in spec.plan.epoch_ends(options.every_epochs)

    def note_divergence(self, spec: RunSpec, finding: str) -> None:
        """Has to precede the last save, or a restarted job would find a complete run, and export it."""
        record = self.resumption.record = replace(self.resumption.record, diverged=finding)
        unfinished = replace(record, finished_step=None)
        spec.ranks.on_rank_zero(lambda: run_folder.write_record(spec.config.run_folder, unfinished))

    def save(
        self, spec: RunSpec, state: TrainingState, tensors: dict[str, Tensor], files: dict[str, bytes], blocking: bool
    ) -> None:
        config, saver, checkpoint = spec.config, self._saver, self.resumption.describe(state, spec.vocabulary.new_ids)

        def secure_logs() -> None:
            run_folder.sync_logs(config.run_folder)
            push(config.run_dir)

        def remove_old() -> None:
            if (keep := config.checkpoint.keep) != "all":
                with writing(checkpoint.folder):
                    prune(location(config.run_dir), keep=keep, best_step=state.best_step)

        def write(tensors: dict[str, Tensor], ranks: Ranks) -> None:
            try:
                ranks.on_rank_zero(secure_logs)
                save_checkpoint(checkpoint, tensors, spec.data.tokenizer, files, ranks)
                if not (state.skipped_in_a_row or self.resumption.record.diverged):
                    ranks.on_rank_zero(remove_old)
            except InputError as error:  # credentials have expired, and a restarted job may get new ones
                raise RunError(str(error)).as_collective() from None

        if saver:
            saver.wait()
        if saver and not blocking:
            saver.start(partial(write, saver.snapshot(tensors), saver.ranks))
        else:
            write(tensors, spec.ranks)
        self._saved_at = time.monotonic()

    def export(self, spec: RunSpec, step: int, model: nn.Module | None) -> Location:
        """From the checkpoints, of which `step` is the last. A QLoRA `model` spares quantizing the base again."""

        def export() -> Location:
            config = portable(spec.config, spec.data)
            last = read_checkpoint(checkpoint_folders(run_dir := location(config.run_dir))[step])
            with nf4.reusing_codes(model):
                export_dir = export_checkpoint(config, choose_checkpoint(config, self._notify, last), self._notify)
            run_folder.write_record(config.run_folder, replace(self.resumption.record, finished_step=step))
            push(run_dir)
            return export_dir

        self._refuse_divergence(spec)
        return spec.ranks.on_rank_zero(export)

    def close(self, *, wait_for_save: bool) -> None:
        saver, self._saver = self._saver, None
        if saver and wait_for_save:
            with suppress(CommandError):
                saver.wait()
        self._lock.close()

    def _refuse_divergence(self, spec: RunSpec) -> None:
        if self.resumption.record.diverged:
            raise diverged_error(spec, self.resumption.record.diverged)
