"""Every use of a private name of Lightning. `require_names` asserts those of objects, as each `fit` begins."""

from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from typing import Any

from lightning.fabric.loggers import logger as fabric_logger
from lightning.fabric.utilities import logger as logger_utilities
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar
from lightning.pytorch.core import optimizer as optimizer_parsing
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from lightning.pytorch.utilities import exceptions

from sft_app.internals import private

_private = partial(private, "lightning")

EndFit: type[Exception] = _private(exceptions, "_TunerExitException")  # ends `fit` in good order
NoExperiment = _private(fabric_logger, "_DummyExperiment")
flatten_dict = _private(logger_utilities, "_flatten_dict")
convert_params = _private(logger_utilities, "_convert_params")
parse_optimizers = _private(optimizer_parsing, "_configure_optimizers")  # to (optimizers, schedulers, monitor)
stop_progress = _private(RichProgressBar, "_stop_progress")
update_progress_metrics = _private(RichProgressBar, "_update_metrics")

_OF_TRAINER = (
    "_accelerator_connector.strategy",
    "_signal_connector.register_signal_handlers",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._broadcast_sigterm_tensor",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop.batch_progress.reset_on_run",
    "fit_loop.epoch_loop.manual_optimization.optim_step_progress",
    "strategy._launcher",
)


def require_names(trainer: Trainer) -> None:
    """Assigning to a name that is gone would do nothing, and raise no error."""
    for name in _OF_TRAINER:
        _private(trainer, name)


def set_global_step(trainer: Trainer, step: int) -> None:
    """Sets Lightning's counters, so that `global_step`, validation, loggers and the progress bar go on from `step`."""
    loop = trainer.fit_loop.epoch_loop
    loop.manual_optimization.optim_step_progress.total.completed = loop._batches_that_stepped = step
    loop.batch_progress.increment_by(step)
    loop.batch_progress.reset_on_run = lambda: None  # type: ignore[method-assign]


def count_skipped_step(trainer: Trainer) -> None:
    """Lightning counts only calls of the optimizer."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()


def forget_logged(trainer: Trainer, names: Iterable[str]) -> None:
    """Lightning logs a metric again until it is replaced, but a step may lack a domain that the one before had."""
    for name in names:
        if (logged := trainer.fit_loop.epoch_loop._results.get(f"training_step.{name}")) is not None:
            logged.has_reset = True


def turn_off_signal_handling(trainer: Trainer) -> None:
    """Lightning's handler starts a collective on the rank that got a signal, which hangs the others."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    # It would also ask the GPU for its own flag before every step.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def validates_by_the_clock(trainer: Trainer) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def replace_strategy(trainer: Trainer, strategy: Strategy) -> None:
    strategy._launcher = trainer.strategy.launcher
    trainer._accelerator_connector.strategy = strategy


def set_up_process_group(strategy: ModelParallelStrategy, backend: str) -> None:
    _private(strategy, "_process_group_backend")
    strategy._process_group_backend = backend
    _private(strategy, "_setup_distributed")()


def timeout_of(strategy: Strategy) -> timedelta | None:
    is_distributed = isinstance(strategy, DDPStrategy | ModelParallelStrategy)
    timeout: timedelta | None = _private(strategy, "_timeout") if is_distributed else None
    return timeout


def ddp_arguments(strategy: DDPStrategy) -> dict[str, Any]:
    """The strategy's own dict, which may be changed."""
    arguments: dict[str, Any] = _private(strategy, "_ddp_kwargs")
    return arguments


def reruns_the_script(strategy: DDPStrategy) -> bool:
    """As opposed to spawning or forking its ranks."""
    return bool(_private(strategy, "_start_method") == "popen")


def saves_by_the_clock(callback: ModelCheckpoint) -> bool:
    return bool(_private(callback, "_train_time_interval"))


def save_without_validation(callback: ModelCheckpoint) -> None:
    if _private(callback, "_save_on_train_epoch_end") is None:
        callback._save_on_train_epoch_end = True


def summary_writer_arguments(logger: Any) -> dict[str, Any]:
    """The TensorBoard logger's own dict, which may be changed until its writer opens."""
    arguments: dict[str, Any] = _private(logger, "_kwargs")
    return arguments


def mlflow_client(logger: Any) -> Any:
    return _private(logger, "_mlflow_client")


def use_mlflow_run(logger: Any, experiment_id: str, run_id: str) -> None:
    _private(logger, "_run_id")
    logger._experiment_id, logger._run_id = experiment_id, run_id


def use_wandb_run(logger: Any, run: Any) -> None:
    _private(logger, "_experiment")
    logger._experiment = run
