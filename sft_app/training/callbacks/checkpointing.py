"""Saves by steps, by minutes, at a new best, on a signal and at the end."""

import math
import time
from pathlib import Path

from sft_app.checkpoint.checkpoints import RunFacts, prune, save_checkpoint
from sft_app.checkpoint.run_folder import sync_logs
from sft_app.signals import StopSignal
from sft_app.storage import writing
from sft_app.training.callbacks.base import StepCallback, StepClock
from sft_app.training.module import SftModule
from sft_app.training.optim import training_tensors
from sft_app.training.results import StepResult


class Checkpointing(StepCallback):
    def __init__(self, facts: RunFacts, stop: StopSignal, clock: StepClock) -> None:
        self._facts, self._stop, self._clock = facts, stop, clock
        self._saved_at = time.monotonic()

    def after_step(self, module: SftModule, result: StepResult) -> None:
        options, progress = module.runtime.config.checkpoint, module.progress
        # A signal may reach one rank only, and clocks differ, so the ranks vote.
        is_time = time.monotonic() - self._saved_at >= 60 * (options.every_minutes or math.inf)
        votes = module.ranks.gather((self._stop.received, is_time))
        must_stop, is_time = any(vote[0] for vote in votes), any(vote[1] for vote in votes)

        val_loss = result.metrics.get("val/loss", math.nan)
        best_so_far = math.inf if progress.best_val_loss is None else progress.best_val_loss
        is_best = options.keep_best and not result.skipped and val_loss < best_so_far
        if is_best:
            progress.best_step, progress.best_val_loss = progress.step, val_loss
        is_due = is_time or (options.every_steps and progress.step % options.every_steps == 0)
        is_last = progress.step == module.runtime.plan.total_steps
        # Weights that give a non-finite loss may be the cause of it, and must not push out a good checkpoint.
        if must_stop or is_last or is_best or (is_due and not progress.skipped_in_a_row):
            with self._clock.paused():
                self._save(module)
        module.trainer.should_stop = must_stop

    def _save(self, module: SftModule) -> None:
        config, progress, ranks = module.runtime.config, module.progress, module.ranks
        run_dir = Path(config.run_dir)
        progress.loss_scaler = module.scaler.state_dict()
        tensors = training_tensors(module.model.model, module.optimizer, updates=progress.updates)
        ranks.on_rank_zero(lambda: sync_logs(run_dir))
        folder = save_checkpoint(run_dir, tensors, module.runtime.data.tokenizer, self._facts, progress, ranks)
        if ranks.rank == 0 and not progress.skipped_in_a_row:
            with writing(folder):
                prune(run_dir, keep=config.checkpoint.keep, best_step=progress.best_step)
        self._saved_at = time.monotonic()
