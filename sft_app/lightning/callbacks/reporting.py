"""Shows a run to its user: in the terminal, in the shipped loggers, and in report.html."""

from dataclasses import asdict
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from sft_app.checkpoint.run_folder import REPORT_FILE
from sft_app.config.logged import logged_config
from sft_app.console import say, warn
from sft_app.evaluation.samples import Comparison, sample_generations
from sft_app.lightning.callbacks.base import last_step, run_of
from sft_app.lightning.loggers.base import FILL_HISTOGRAM, RunLogger
from sft_app.profiling.lengths import length_table
from sft_app.report.terminal import show_plan, show_results, show_validation
from sft_app.run.startup import check_report
from sft_app.storage.mirror import push

_MIX_HEADER = ("domain", "target_share", "planned_share", "repeats")
_FILL_BINS = 50


class Reporting(Callback):
    """Acts on rank 0, in a `fit` that has steps to take. It has to come after `Checkpointing`."""

    def __init__(self) -> None:
        self._loggers: list[RunLogger] = []
        self._is_active, self._resumed_after = False, 0
        self._fill_counts = np.zeros(_FILL_BINS, dtype=np.int64)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.is_global_zero:
            self._loggers = [logger for logger in trainer.loggers if isinstance(logger, RunLogger)]
            for logger in self._loggers:
                logger.attach(run_of(pl_module), pl_module.hparams_initial)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        run, spec = run_of(pl_module), run_of(pl_module).spec
        self._is_active, self._resumed_after = True, run.state.step
        show_plan(run)
        runtime = {
            "device": spec.ranks.device.type,
            "world_size": spec.ranks.world_size,
            **asdict(spec.settings),
            "precision": spec.precision,
            "attention": run.model.attention,
        }
        mix = [(row.name, row.target_share, row.planned_share, row.repeats) for row in spec.plan.mix]
        for logger in self._loggers:
            logger.open()
            logger.log_start(logged_config(spec.config), runtime, check_report(run.path_choice))
            logger.add_table("mix", _MIX_HEADER, mix)
            logger.add_table("profile", *length_table(spec.data.train))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._is_active and (rates := [float(rate) for rate in last_step(pl_module).layout.fill_rates]):
            self._fill_counts += np.histogram(rates, _FILL_BINS, (0, 1))[0]
            for logger in self._loggers:
                logger.add_histogram(FILL_HISTOGRAM, rates, trainer.global_step)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_active:
            show_validation(trainer.global_step, trainer.callback_metrics, run_of(pl_module).spec.data.val_sets)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs once, whether the run finished, stopped or failed."""
        if not self._is_active:
            return
        self._is_active, run = False, run_of(pl_module)
        options = run.spec.config.logger
        say(f"{run.outcome.capitalize()} after step {run.state.step:,}.", style="bold")
        generations = sample_generations(run)
        for logger in self._loggers if generations.samples and options.send_text else ():
            logger.add_table("generations", Comparison._fields, generations.samples)
        if options.report:
            from sft_app.report.run_report import write_report  # matplotlib is slow to import

            try:
                write_report(run, generations, self._fill_counts, self._resumed_after)
            except Exception as error:  # the run is saved, and its exit code must say so
                warn(f"{REPORT_FILE} was not written: {error}")
        push(run.spec.config.run_dir)
        show_results(run)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)
