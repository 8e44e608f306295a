"""Takes what `configure_optimizers` returns, in any of Lightning's forms, and starts the run's steps with it."""

from dataclasses import replace
from typing import Any

from sft_app.config.training import SchedulerConfig
from sft_app.errors import InputError
from sft_app.lightning import internals
from sft_app.notices import warning
from sft_app.run.learning_rate import LearningRate, ScheduledRate, Scheduling, build_scheduler
from sft_app.run.optim import check_foreign_optimizer
from sft_app.run.run import Run


def start_optimizing(module: Any, configured: Any) -> Any:
    """Returns the same for Lightning, with the config's scheduler where that is used."""
    run: Run = module.run
    optimizers, entries, monitor = internals.parse_optimizers(configured) if configured else ([], [], None)
    if len(optimizers) != 1:
        raise InputError(
            f"{type(module).__name__}.configure_optimizers has to return one optimizer, and not {len(optimizers)}. "
            "Give it several parameter groups instead."
        ).as_collective()
    optimizer, options = optimizers[0], run.spec.config.scheduler
    schedulings = [_scheduling(entry, monitor) for entry in entries]
    is_default = optimizer is module.default_optimizer
    if not is_default:
        check_foreign_optimizer(optimizer, run.model)
        run.spec = replace(run.spec, automatic=tuple(key for key in run.spec.automatic if key != "optimizer.lr"))
    follows_config = is_default and not schedulings
    if not follows_config and options != SchedulerConfig():
        run.notify(
            warning("unused_setting", "configure_optimizers sets the rate, so the config's scheduler is not used.")
        )
    if follows_config and options._target_:
        schedulings = [Scheduling(build_scheduler(options, optimizer, run.spec.plan.total_steps))]
    if follows_config and not schedulings:
        run.start(optimizer, LearningRate(run.spec, run.state, optimizer))
    else:
        run.start(optimizer, ScheduledRate(run.spec, run.state, optimizer, schedulings, module.lr_scheduler_step))
    return [optimizer], [{"scheduler": entry.scheduler, "interval": entry.interval} for entry in schedulings]


def _scheduling(entry: Any, monitor: str | None) -> Scheduling:
    """As in Lightning, a scheduler is stepped once an epoch unless it says otherwise."""
    entry = entry if isinstance(entry, dict) else {"scheduler": entry}
    if "scheduler" not in entry or (interval := entry.get("interval", "epoch")) not in ("step", "epoch"):
        raise InputError('configure_optimizers has to give a scheduler as {"scheduler": ..., "interval": "step"}.')
    return Scheduling(entry["scheduler"], interval, entry.get("frequency", 1), entry.get("monitor", monitor))
