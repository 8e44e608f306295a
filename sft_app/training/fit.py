"""Puts the module, the data and the callbacks together, and runs the steps."""

from collections.abc import Sequence
from pathlib import Path

from lightning.pytorch import Callback, Trainer

from sft_app.checkpoint.checkpoints import RunFacts
from sft_app.distributed.parallel import JoinedEnvironment, lightning_strategy
from sft_app.signals import StopSignal
from sft_app.training.build import RunSpec
from sft_app.training.callbacks.base import Notify, StepClock
from sft_app.training.callbacks.checkpointing import Checkpointing
from sft_app.training.callbacks.health import DivergenceStop, SpikeWatch
from sft_app.training.callbacks.metrics import LossMetrics, ThroughputMetrics, TokenMetrics
from sft_app.training.callbacks.recorder import Recorder
from sft_app.training.callbacks.validation import Validation, validate
from sft_app.training.datamodule import PlanDataModule
from sft_app.training.events import Observer
from sft_app.training.module import SftModule


def fit(
    spec: RunSpec,
    module: SftModule,
    datamodule: PlanDataModule,
    *,
    facts: RunFacts,
    stop: StopSignal,
    observers: Sequence[Observer],
    notify: Notify,
) -> None:
    """Runs until the last step or a signal. Either way, the step it ends on is saved."""
    ranks, clock = module.ranks, StepClock()
    recorder = Recorder(Path(spec.config.run_dir), observers)
    callbacks: list[Callback] = [
        ThroughputMetrics(module.runtime, spec.model_config, clock),
        LossMetrics(),
        TokenMetrics(),
        Validation(datamodule, clock),
        *([SpikeWatch(notify), recorder] if ranks.rank == 0 else []),
        DivergenceStop(),
        Checkpointing(facts, stop, clock),
    ]
    if module.progress.step == 0 and (before_training := validate(module, datamodule)) and ranks.rank == 0:
        recorder.log_step(0, before_training, [])

    trainer = Trainer(
        strategy=lightning_strategy(spec.strategy, ranks),
        plugins=[JoinedEnvironment(ranks.placement)],
        accelerator=ranks.device.type,
        devices=1,  # the strategy has the real ones
        num_nodes=ranks.placement.nodes,
        precision="32-true",  # the model applies autocast itself
        max_epochs=1,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    # Lightning's SIGTERM handler starts a collective on the rank that got the signal, which hangs the others.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    stop.defer()
    trainer.fit(module, datamodule=datamodule)
