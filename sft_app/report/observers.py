"""Who watches a run."""

import math
from pathlib import Path

from lightning.pytorch import Callback

from sft_app.config import Config
from sft_app.report.samples import SampleGenerations
from sft_app.report.terminal import ResultsView, TerminalView
from sft_app.training.callbacks.base import StepCallback
from sft_app.training.events import Observer, RunEnd, RunStart, StepEnd
from sft_app.training.startup import check_report


def make_observers(config: Config) -> list[Observer]:
    """In the order in which they are told. matplotlib and the loggers are slow to import, so only those in use are."""
    options, samples = config.logger, SampleGenerations()
    readers: list[Observer] = []
    if options.report:
        from sft_app.report.run_report import RunReport

        readers.append(RunReport(samples))
    if options.name == "wandb":
        from sft_app.report.wandb_run import WandbRun

        readers.append(WandbRun(samples))
    elif options.name == "tensorboard":
        from sft_app.report.tensorboard_run import TensorBoardRun

        readers.append(TensorBoardRun(samples))
    return [TerminalView(), *([samples] if readers else []), *readers, ResultsView(Path(config.run_dir))]


class ObserverBridge(Callback):
    """Drives the observers from Lightning's hooks, until they are callbacks and loggers themselves."""

    def __init__(self, config, checkpointing):
        self.all, self.observers, self.checkpointing = make_observers(config), [], checkpointing
        bridge = self

        class Steps(StepCallback):
            def after_step(self, module, result):
                bridge.step(result.step.number, result.metrics, [float(rate) for rate in result.layout.fill_rates])

        self.steps = Steps()

    def step(self, number, metrics, fill):
        for observer in self.observers:
            observer.on_step(StepEnd(number, {k: v for k, v in metrics.items() if math.isfinite(v)}, fill))

    def on_fit_start(self, trainer, module):
        spec, self.observers = module.spec, self.all if trainer.is_global_zero else []
        facts = (spec.ranks.device.type, spec.ranks.world_size, spec.strategy, spec.precision, module.model.attention)
        start = RunStart(
            spec.config,
            spec.data,
            spec.plan,
            self.checkpointing.run_id,
            module.state.step,
            *facts,
            check_report(module.execution),
        )
        for observer in self.observers:
            observer.on_start(start)

    def on_validation_end(self, trainer, module):
        if trainer.sanity_checking:
            self.step(0, {k: float(v) for k, v in trainer.callback_metrics.items() if k != "step"}, [])

    def on_fit_end(self, trainer, module):
        observers, self.observers = self.observers, []
        for observer in observers:
            observer.on_end(RunEnd(self.checkpointing.outcome, module.state.step, self.checkpointing.export_dir))

    def on_exception(self, trainer, module, exception):
        self.on_fit_end(trainer, module)
