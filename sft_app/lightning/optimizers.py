"""Takes what `configure_optimizers` returns, in any of Lightning's forms, and starts the run's steps with it."""

from dataclasses import replace
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from sft_app.config.training import SchedulerConfig
from sft_app.errors import InputError
from sft_app.lightning import internals
from sft_app.notices import warning
from sft_app.run.learning_rate import BuiltinSchedule, SchedulerEntry, TorchSchedulers, build_scheduler
from sft_app.run.optim import check_user_optimizer
from sft_app.run.run import Run


def start_optimizing(module: Any, configured: Any) -> Any:
    """Returns the same for Lightning, with the config's scheduler where that is used."""
    run: Run = module.run
    optimizers, schedulers, monitor = internals.parse_optimizers(configured) if configured else ([], [], None)
    if len(optimizers) != 1:
        raise InputError(
            f"{type(module).__name__}.configure_optimizers has to return one optimizer, and not {len(optimizers)}. "
            "Give it several parameter groups instead."
        ).as_collective()
    optimizer, options, steps = optimizers[0], run.spec.config.scheduler, run.spec.plan.total_steps
    given = [entry if isinstance(entry, dict) else {"scheduler": entry} for entry in schedulers]
    follows_config = optimizer is module.default_optimizer and not given
    if optimizer is not module.default_optimizer and run.spec.parallelism.optimizer:
        raise InputError(
            f"trainer={run.spec.parallelism.name} runs the config's optimizer. Have configure_optimizers return "
            "super().configure_optimizers(), or use trainer=fsdp."
        ).as_collective()
    if optimizer is not module.default_optimizer:
        check_user_optimizer(optimizer, run.model)
        run.spec = replace(run.spec, automatic=tuple(key for key in run.spec.automatic if key != "optimizer.lr"))
    if not follows_config and options != SchedulerConfig():
        run.notify(warning("unused_setting", "configure_optimizers sets the rate, so `scheduler` is not used."))
    if follows_config and options._target_:
        given = [{"scheduler": build_scheduler(options, optimizer, steps), "interval": "step"}]
    entries = [_entry({"monitor": monitor} | entry) for entry in given]
    if (
        any(entry.interval == "epoch" and not entry.monitor for entry in entries)
        and run.spec.plan.epochs_through(steps - 1) < 1
    ):
        text = 'The scheduler is stepped once an epoch, so never in this run. Did you mean {"interval": "step"}?'
        run.notify(warning("unused_setting", text))
    if follows_config and not entries:
        run.start(optimizer, BuiltinSchedule(run.spec, run.state, optimizer))
    else:
        run.start(optimizer, TorchSchedulers(run.spec, run.state, optimizer, entries, module.lr_scheduler_step))
    return [optimizer], [
        {key: entry[key] for key in entry.keys() & {"scheduler", "interval", "name"}} for entry in given
    ]


def _entry(given: dict[str, Any]) -> SchedulerEntry:
    """As in Lightning, a scheduler is stepped once an epoch unless it says otherwise."""
    scheduler, interval, frequency = given.get("scheduler"), given.get("interval", "epoch"), given.get("frequency", 1)
    if scheduler is None or interval not in ("step", "epoch"):
        raise InputError('configure_optimizers has to give a scheduler as {"scheduler": ..., "interval": "step"}.')
    if not given.get("reduce_on_plateau", isinstance(scheduler, ReduceLROnPlateau)):
        return SchedulerEntry(scheduler, interval, frequency)
    if frequency != 1:
        raise InputError("A plateau scheduler is stepped after each validation. Leave out its frequency.")
    return SchedulerEntry(scheduler, monitor=given["monitor"] or "val/loss")
