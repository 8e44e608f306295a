"""Gives a run its folder: it resumes from there, saves there, stops in order on a signal, and exports."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from sft_app.checkpoint.checkpoints import checkpoint_folders
from sft_app.checkpoint.plain_state import to_bytes
from sft_app.console import say
from sft_app.distributed.ranks import joined_ranks
from sft_app.errors import InputError
from sft_app.lightning import internals
from sft_app.lightning.callbacks.base import StepCallback, run_of
from sft_app.lightning.hooks import prepare_run
from sft_app.lightning.states import CALLBACKS_FILE, collect_states, restore_states
from sft_app.notices import warning
from sft_app.run.results import StepResult
from sft_app.run.run import Run
from sft_app.signals import StopSignal, stop_signals
from sft_app.storage.urls import location

_ACKNOWLEDGED = "Stopping: this step will be finished and saved. Ctrl-C again gives it up."


class Checkpointing(StepCallback):
    """Saves and restores the run. It comes before users' callbacks, whose states are then saved between two steps."""

    def __init__(self) -> None:
        self._handlers, self._signal = ExitStack(), StopSignal()

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        internals.turn_off_signal_handling(trainer)
        if stage != "fit":
            if not hasattr(pl_module, "model") and checkpoint_folders(location(pl_module.config.run_dir)):
                raise InputError(
                    "This module has not been trained, so it would score the base model and not the run in "
                    f"{pl_module.config.run_dir}. Use `sft-app evaluate`, or name the run's export as model.name."
                )
            return
        run = prepare_run(pl_module)
        if problems := run.spec.ranks.on_rank_zero(lambda: collect_states(trainer, with_hooks=False)[1]):
            raise InputError("\n".join(problems)).as_collective()
        _free_memory_at_teardown(trainer, run)
        if not run.open_folder():
            raise internals.EndFit

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = run_of(pl_module)
        assert run.folder
        if trainer.ckpt_path:
            raise InputError(
                "This Trainer resumes from run_dir. Leave out ckpt_path, or use checkpoint.resume_from. "
                "Only a plain lightning.Trainer goes on from a .ckpt file."
            )
        if (checkpoint := run.folder.resumption.checkpoint) and not run.folder.resumption.is_branch:
            run.spec.ranks.share_errors(lambda: restore_states(trainer, checkpoint.folder))  # a branch starts afresh
        run.restore()
        if checkpoint:
            internals.set_global_step(trainer, run.state.step)
            trainer.num_sanity_val_steps = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """From here on, a signal only sets a flag, on which the ranks vote after each step."""
        self._signal = self._handlers.enter_context(stop_signals())
        self._signal.defer(partial(say, _ACKNOWLEDGED, stderr=True) if trainer.is_global_zero else None)

    def after_step(self, trainer: Trainer, run: Run, result: StepResult) -> None:
        def files() -> dict[str, bytes]:
            states, problems = collect_states(trainer, with_hooks=True)
            run.notify(*(warning("callback_state", f"{problem} It is left out.") for problem in problems))
            return {CALLBACKS_FILE: to_bytes(states)} if states else {}

        run.end_step(is_signalled=self._signal.received, should_stop=trainer.should_stop, more_files=files)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run_of(pl_module).finish()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._handlers.close()
        run_of(pl_module).close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._handlers.close()
        run_of(pl_module).close(exception)


def _free_memory_at_teardown(trainer: Trainer, run: Run) -> None:
    """Lightning's teardown copies everything to the host, on every rank. Only a script still needs the weights."""
    strategy, teardown = trainer.strategy, trainer.strategy.teardown
    keeps_weights = joined_ranks() is None or run.spec.parallelism.is_sharded  # shards stay where they are

    def free_and_tear_down() -> None:
        for optimizer in strategy.optimizers:
            optimizer.state.clear()
        run.average = run.average if joined_ranks() is None else None
        for parameter in trainer.lightning_module.parameters():
            parameter.grad = None
            # The export needs QLoRA's codes again.
            if not (keeps_weights or (parameter.dtype == torch.uint8 and trainer.is_global_zero)):
                parameter.data = parameter.data.new_empty(0)
        teardown()

    strategy.teardown = free_and_tear_down  # type: ignore[method-assign]
