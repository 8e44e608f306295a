"""Owns the run's folder: resumes from it, saves into it atomically, and exports at the end."""

import copy
import math
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import _TunerExitException
from torch import Tensor

from sft_app.checkpoint import run_folder
from sft_app.checkpoint.background import BackgroundSaver
from sft_app.checkpoint.callback_states import CALLBACKS_FILE, dump_states, restore_states
from sft_app.checkpoint.checkpoints import checkpoint_folders, prune, read_checkpoint, save_checkpoint
from sft_app.checkpoint.identity import portable
from sft_app.checkpoint.resume import Resumption
from sft_app.checkpoint.tensor_files import load_training_state, saved_weights, training_tensors
from sft_app.distributed.agreement import require_shared_run_dir
from sft_app.distributed.ranks import Ranks, joined_ranks
from sft_app.errors import CommandError, InputError, RunError, Stopped
from sft_app.export.choice import choose_checkpoint
from sft_app.export.destinations import check_folder, export_location, has_export, note_dependence
from sft_app.export.export import export_checkpoint
from sft_app.export.gguf import try_converter
from sft_app.export.upload import check_repository
from sft_app.model.weights import nf4
from sft_app.notices import Notice, warning
from sft_app.storage import writing
from sft_app.storage.mirror import leased, pull, push, write_as
from sft_app.storage.urls import Location, location
from sft_app.training.callbacks.base import StepCallback, sft_module
from sft_app.training.callbacks.divergence import find_divergence
from sft_app.training.callbacks.finished import diverged_error, finished_notice, refuse_changes
from sft_app.training.callbacks.stopping import StopSignals
from sft_app.training.results import StepResult
from sft_app.training.spec import RunSpec

if TYPE_CHECKING:
    from sft_app.training.module import SftModule


class Checkpointing(StepCallback):
    """Saves by steps, by minutes, at a new best, on a signal and at the end.

    It has to come before any callback with a state, which is then saved as it was between two steps.
    """

    resumption: Resumption  # from `setup` on

    def __init__(self, signals: StopSignals) -> None:
        self._signals, self._lock = signals, ExitStack()
        self._saved_at = time.monotonic()
        # For the callbacks that come after this one, in `on_fit_end` and `on_exception`.
        self.outcome: Literal["finished", "stopped", "failed"] = "failed"
        self.export_dir: Location | None = None
        self._saver: BackgroundSaver | None = None

    @property
    def run_id(self) -> str:
        """The same after a resume."""
        return self.resumption.record.run_id

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        module = sft_module(pl_module)
        if stage != "fit":
            if not hasattr(module, "model") and checkpoint_folders(location(module.config.run_dir)):
                raise InputError(
                    "This module has not been trained, so it would score the base model and not the run in "
                    f"{module.config.run_dir}. Use `sft-app evaluate`, or name the run's export as model.name."
                )
            return
        spec = module.prepare_run()
        run_dir, ranks = spec.config.run_folder, spec.ranks
        ranks.on_rank_zero(lambda: _check_states(module))
        _free_memory_at_teardown(module)
        ranks.on_rank_zero(lambda: self._lock.enter_context(run_folder.locked(run_dir)))
        job = ranks.on_rank_zero(lambda: self._lock.enter_context(leased(spec.config.run_dir)))
        write_as(spec.config.run_dir, job)
        require_shared_run_dir(location(spec.config.run_dir), ranks)
        ranks.on_rank_zero(lambda: pull(spec.config.run_dir))
        self._saver = BackgroundSaver(ranks) if spec.config.checkpoint.background else None
        automatic_length = "trainer.epochs" in spec.automatic
        self.resumption = Resumption(spec.config, spec.data, spec.plan, ranks, automatic_length=automatic_length)
        module.state = self.resumption.state
        if checkpoint := self.resumption.checkpoint:
            saved = ranks.on_rank_zero(lambda: saved_weights(checkpoint.folder))
            vocabulary = replace(spec.vocabulary, new_ids=checkpoint.new_token_ids)
            module.spec = replace(spec, saved_weights=saved, vocabulary=vocabulary)
        module.notify(*self.resumption.notices)
        if self.resumption.is_finished or ranks.on_rank_zero(lambda: self._is_exported(spec)):
            self._confirm_finished(module)
            raise _TunerExitException  # ends `fit` in good order, before any weights load
        ranks.on_rank_zero(lambda: check_folder(spec.config))
        ranks.on_rank_zero(lambda: check_repository(spec.config))
        ranks.on_rank_zero(lambda: try_converter(spec.config))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, resumption = sft_module(pl_module), self.resumption
        ranks, state = module.ranks, module.state
        if trainer.ckpt_path:
            raise InputError("This Trainer resumes from run_dir. Leave out ckpt_path, or use checkpoint.resume_from.")
        if checkpoint := resumption.checkpoint:
            folder, group = checkpoint.folder, ranks.host_group
            ranks.on_all_ranks(
                lambda: load_training_state(module.model.model, module.optimizer, folder, group, updates=state.updates)
            )
            if not resumption.is_branch:  # a branch has a best step of its own, and its callbacks start anew too
                ranks.on_all_ranks(lambda: restore_states(_callbacks(module), folder))
            _go_on_after(trainer, state.step)
            module.notify(Notice("resume", f"{'Branching' if resumption.is_branch else 'Resuming'} from {folder}."))
        for name, (old, new) in resumption.changes.items():
            module.notify(Notice("change", f"Changed from step {state.step + 1} on: {name} was {old}, is now {new}."))
        ranks.on_rank_zero(resumption.open_run_folder)
        ranks.on_rank_zero(lambda: note_dependence(module.spec.config))
        self._saved_at = time.monotonic()

    def after_step(self, module: "SftModule", result: StepResult) -> None:
        options, state = module.config.checkpoint, module.state
        # A signal may reach one rank only, and clocks differ, so the ranks vote.
        is_time = time.monotonic() - self._saved_at >= 60 * (options.every_minutes or math.inf)
        votes = module.ranks.gather((self._signals.received, is_time, self._saver and self._saver.has_failed))
        is_signalled, is_time, has_failed = map(any, zip(*votes, strict=True))
        if self._saver and has_failed:
            self._saver.wait()

        val_loss = result.metrics.get("val/loss", math.nan)
        best_so_far = math.inf if state.best_val_loss is None else state.best_val_loss
        is_best = options.keep_best and result.is_finite and val_loss < best_so_far
        if is_best:
            state.best_step, state.best_val_loss = state.step, val_loss
        is_due = is_time or (options.every_steps and state.step % options.every_steps == 0)
        state.stopped_early = module.trainer.should_stop and state.step < module.spec.plan.total_steps
        if state.stopped_early and (state.skipped_in_a_row or not math.isfinite(result.metrics.get("val/loss", 0))):
            raise RunError(
                f"A callback stopped the run at step {state.step}, whose loss or gradient is not finite. Nothing was "
                "exported, and the checkpoints are as they were. Run the same command with a lower optimizer.lr."
            ).on_all_ranks()
        is_last = state.stopped_early or state.step == module.spec.plan.total_steps
        if is_last and (divergence := find_divergence(module, result)):
            # Before the save, after which the same command would take the run for one that only lacks its export.
            record = self.resumption.record = replace(self.resumption.record, diverged=divergence)
            module.ranks.on_rank_zero(
                lambda: run_folder.write_record(module.spec.config.run_folder, replace(record, finished_step=None))
            )
        # Weights that give a non-finite loss may be the cause of it, and must not push out a good checkpoint.
        if is_signalled or is_last or is_best or (is_due and not state.skipped_in_a_row):
            module.clock.pause()
            self._save(module, blocking=is_signalled or is_last)
            module.clock.resume()
        if is_signalled and not is_last:
            self.outcome = "stopped"
            raise Stopped(f"Saved step {state.step}.").on_all_ranks()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = sft_module(pl_module)
        if module.last_step is None:
            raise RunError("A callback stopped the run before its first step. Nothing was saved.").on_all_ranks()
        if self.resumption.record.diverged:
            raise diverged_error(module.spec, self.resumption.record.diverged)
        if module.state.stopped_early:
            module.notify(Notice("stopped_early", f"A callback ended the run after step {module.state.step:,}."))
        self.export_dir = module.ranks.on_rank_zero(lambda: self._export(module))
        self.outcome = "finished"

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._lock.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        saver, self._saver = self._saver, None
        # A rank that fails alone cannot count on the others to finish a save.
        if saver and (trainer.world_size == 1 or getattr(exception, "is_on_all_ranks", False)):
            with suppress(CommandError):
                saver.wait()
        self._lock.close()

    def _save(self, module: "SftModule", *, blocking: bool) -> None:
        spec, state, saver = module.spec, copy.deepcopy(module.state_to_save()), self._saver
        config, ranks, tensors = spec.config, spec.ranks, training_tensors(module.model.model, module.optimizer)
        checkpoint = self.resumption.describe(state, spec.vocabulary.new_ids)
        callback_states, problems = dump_states(_callbacks(module)) if ranks.rank == 0 else (None, [])
        module.notify(*(warning("callback_state", f"{problem} It is left out.") for problem in problems))
        files = module.evidence.of(module.model) | ({CALLBACKS_FILE: callback_states} if callback_states else {})

        def secure_logs() -> None:
            run_folder.sync_logs(config.run_folder)
            push(config.run_dir)

        def remove_old() -> None:
            with writing(checkpoint.folder):
                prune(location(config.run_dir), keep=config.checkpoint.keep, best_step=state.best_step)

        def write(tensors: dict[str, Tensor], ranks: Ranks) -> None:
            try:
                ranks.on_rank_zero(secure_logs)
                save_checkpoint(checkpoint, tensors, spec.data.tokenizer, files, ranks)
                if not (state.skipped_in_a_row or self.resumption.record.diverged):
                    ranks.on_rank_zero(remove_old)
            except InputError as error:  # credentials have expired, and a restarted job may get new ones
                raise RunError(str(error)).on_all_ranks() from None

        if saver:
            saver.wait()
        if saver and not blocking:
            saver.start(partial(write, saver.snapshot(tensors), saver.ranks))
        else:
            write(tensors, ranks)
        self._saved_at = time.monotonic()

    def _export(self, module: "SftModule") -> Location:
        config = portable(module.spec.config, module.spec.data)
        run_dir = location(config.run_dir)
        last = read_checkpoint(checkpoint_folders(run_dir)[module.state.step])
        with nf4.reusing_codes(module.model.model if hasattr(module, "model") else None):
            export_dir = export_checkpoint(config, choose_checkpoint(config, module.notify, last), module.notify)
        run_folder.write_record(config.run_folder, replace(self.resumption.record, finished_step=module.state.step))
        push(run_dir)
        return export_dir

    def _is_exported(self, spec: RunSpec) -> bool:
        """Then no step is taken again, even if the last checkpoint is damaged."""
        return (self.resumption.record.finished_step or 0) >= spec.plan.total_steps and has_export(spec.config)

    def _confirm_finished(self, module: "SftModule") -> None:
        """The job may have died between its last save and its export."""
        resumption, spec = self.resumption, module.spec
        spec.ranks.on_rank_zero(lambda: refuse_changes(spec, resumption))
        if resumption.record.diverged:
            raise diverged_error(spec, resumption.record.diverged)
        exported_step, step = resumption.record.finished_step or 0, module.state.step
        if resumption.checkpoint:
            self.export_dir = spec.ranks.on_rank_zero(
                lambda: (
                    export_location(spec.config)
                    if exported_step >= step and has_export(spec.config)
                    else self._export(module)
                )
            )
        self.outcome = "finished"
        module.notify(spec.ranks.on_rank_zero(lambda: finished_notice(spec, max(step, exported_step))))


def _go_on_after(trainer: Trainer, step: int) -> None:
    """Set Lightning's counters, so that `global_step`, validation, loggers and the progress bar go on from `step`."""
    loop = trainer.fit_loop.epoch_loop
    loop.manual_optimization.optim_step_progress.total.completed = loop._batches_that_stepped = step
    loop.batch_progress.increment_by(step)
    loop.batch_progress.reset_on_run = lambda: None  # type: ignore[method-assign]
    trainer.num_sanity_val_steps = 0


def _callbacks(module: "SftModule") -> list[Callback]:
    return list(module.trainer.callbacks)  # type: ignore[attr-defined]


def _check_states(module: "SftModule") -> None:
    if problems := dump_states(_callbacks(module))[1]:
        raise InputError("\n".join(problems))
    for callback in _callbacks(module):
        if type(callback).on_save_checkpoint is not Callback.on_save_checkpoint:
            text = f"{type(callback).__name__}.on_save_checkpoint is not called for this run's checkpoints."
            module.notify(warning("callback_state", f"{text} Put what a resume needs into its state_dict."))


def _free_memory_at_teardown(module: "SftModule") -> None:
    """Lightning's teardown copies all to the host, on every rank. A script may use the weights, and the command not."""
    strategy, teardown = module.trainer.strategy, module.trainer.strategy.teardown
    keeps_weights = joined_ranks() is None or module.spec.is_sharded  # shards stay where they are

    def free_and_tear_down() -> None:
        for optimizer in strategy.optimizers:
            optimizer.state.clear()
        for parameter in module.parameters():
            parameter.grad = None
            # The export needs QLoRA's codes again.
            if not (keeps_weights or (parameter.dtype == torch.uint8 and module.ranks.rank == 0)):
                parameter.data = parameter.data.new_empty(0)
        teardown()

    strategy.teardown = free_and_tear_down  # type: ignore[method-assign]
