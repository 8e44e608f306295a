"""What the shipped loggers get beside the metrics."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from sft_app.config.logged import logged_config
from sft_app.evaluation.samples import Comparison
from sft_app.profiling.lengths import length_table
from sft_app.training.callbacks.base import sft_module
from sft_app.training.callbacks.checkpointing import Checkpointing
from sft_app.training.callbacks.rank_zero import RankZeroCallback
from sft_app.training.loggers.base import FILL_HISTOGRAM, RunLogger
from sft_app.training.module import SftModule
from sft_app.training.startup import check_report

_MIX_HEADER = ("domain", "target_share", "planned_share", "repeats")


class LoggerFeed(RankZeroCallback):
    """Opens the shipped loggers, and gives them the config, the tables, the fill histogram and the run's outcome.

    Args:
        checkpointing: Has the run's id.
        generations: The list that `SampleGenerations` fills.
    """

    def __init__(self, checkpointing: Checkpointing, generations: Sequence[Comparison]) -> None:
        super().__init__(checkpointing)
        self._generations = generations
        self._loggers: list[RunLogger] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.is_global_zero:
            self._loggers = [logger for logger in trainer.loggers if isinstance(logger, RunLogger)]
            for logger in self._loggers:
                logger.attach(sft_module(pl_module), self.checkpointing.run_id)

    def on_run_start(self, module: SftModule) -> None:
        spec = module.spec
        runtime = {
            "device": spec.ranks.device.type,
            "world_size": spec.ranks.world_size,
            **asdict(spec.settings),
            "precision": spec.precision,
            "attention": module.model.attention,
        }
        mix = [(row.name, row.target_share, row.planned_share, row.repeats) for row in spec.plan.mix]
        for logger in self._loggers:
            logger.open()
            logger.log_start(logged_config(spec.config), runtime, check_report(module.execution))
            logger.add_table("mix", _MIX_HEADER, mix)
            logger.add_table("profile", *length_table(spec.data.train))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        for logger in self._loggers:
            if rates := [float(rate) for rate in outputs["result"].layout.fill_rates]:
                logger.add_histogram(FILL_HISTOGRAM, rates, trainer.global_step)

    def on_run_end(self, module: SftModule) -> None:
        for logger in self._loggers:
            logger.outcome = self.checkpointing.outcome
            if self._generations and module.config.logger.send_text:
                logger.add_table("generations", Comparison._fields, self._generations)
