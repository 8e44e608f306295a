"""Sets each step's learning rate, by the built-in schedule or by torch's schedulers."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from sft_app.checkpoint.plain_state import KEEP_IT_PLAIN, is_restorable, read_state, to_bytes
from sft_app.checkpoint.state import TrainingState
from sft_app.config.fields import picked
from sft_app.config.slots import TARGET, find_target
from sft_app.config.training import SchedulerConfig
from sft_app.errors import InputError
from sft_app.run.optim import refusing, set_lr
from sft_app.run.spec import RunSpec
from sft_app.storage.urls import Location

SCHEDULER_FILE = "scheduler.pt"
# Arguments that default to the run's length, and the entries of a parameter group that a scheduler may set.
_LENGTH_ARGUMENTS = ("T_max", "total_steps", "num_training_steps")
_SCHEDULED = ("lr", "momentum", "betas")


@dataclass
class Scheduling:
    """A scheduler, and when it is stepped. One with a `monitor` is stepped after each validation."""

    scheduler: Any
    interval: str = "step"  # or "epoch": a pass over the data
    frequency: int = 1
    monitor: str | None = None

    def __post_init__(self) -> None:
        self.monitor = (self.monitor or "val/loss") if isinstance(self.scheduler, ReduceLROnPlateau) else None


def build_scheduler(options: SchedulerConfig, optimizer: Optimizer, total_steps: int) -> Any:
    def build(key: str, slot: Any) -> Any:
        if isinstance(slot, list):  # as the `schedulers` of a SequentialLR
            return [build(key, entry) for entry in slot]
        if not (isinstance(slot, dict) and TARGET in slot):
            return slot
        target = find_target(key, slot[TARGET])
        accepted = inspect.signature(target).parameters
        arguments = {name: total_steps for name in _LENGTH_ARGUMENTS if name in accepted}
        arguments |= {name: build(f"{key}.{name}", value) for name, value in slot.items() if name != TARGET}
        fix = f"Check the keys under {key}. It takes: {', '.join(list(accepted)[1:])}."
        with refusing(f"{key}.{TARGET}={slot[TARGET]}", "cannot be built", fix):
            return target(optimizer, **arguments)

    scheduler = build("scheduler", {TARGET: options._target_, **options.arguments})
    if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
        raise InputError(
            f"scheduler.{TARGET}={options._target_} is no scheduler. Name one of torch.optim.lr_scheduler."
        )
    return scheduler


class LearningRate:
    """The built-in schedule, which is a function of the step number and so has nothing to save."""

    def __init__(self, spec: RunSpec, state: TrainingState, optimizer: Optimizer) -> None:
        self._state, self._optimizer, lr = state, optimizer, picked(spec.config.optimizer.lr)
        rates = (float(group["lr"]) for group in optimizer.param_groups)  # a tensor has rounded the config's
        self._peaks = [lr if math.isclose(rate, lr, rel_tol=1e-6) else rate for rate in rates]

    def start(self) -> None:
        """Sets the rate of the next step."""
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            set_lr(group, peak * self._state.schedule.factor(self._state.step + 1))

    def after_step(self) -> None:
        self.start()

    def after_validation(self, metrics: Mapping[str, Any]) -> None: ...

    def files(self) -> dict[str, bytes]:
        return {}

    def restore(self, folder: Location, *, has_changed: bool) -> None: ...


class ScheduledRate(LearningRate):
    """With no scheduler, the rate stays as the optimizer has it. `advance(scheduler, metric)` steps one."""

    def __init__(
        self,
        spec: RunSpec,
        state: TrainingState,
        optimizer: Optimizer,
        schedulings: Sequence[Scheduling],
        advance: Callable[[Any, Any], None],
    ) -> None:
        super().__init__(spec, state, optimizer)
        self._spec, self._schedulings, self._advance = spec, schedulings, advance
        self._schedulers = [scheduling.scheduler for scheduling in schedulings]
        self._kinds = [type(scheduler).__name__ for scheduler in self._schedulers]
        for scheduling, kind in zip(schedulings, self._kinds, strict=True):
            if not is_restorable(scheduling.scheduler.state_dict()):
                raise InputError(f"The state_dict of {kind} could not be restored on a resume. {KEEP_IT_PLAIN}")
            if scheduling.monitor and not len(spec.data.validation):
                raise InputError(f"{kind} needs validation samples. Raise data.val_fraction, or set data.val_path.")

    def start(self) -> None:
        self._counts = self._read_counts()

    def after_step(self) -> None:
        if self._counts != self._read_counts():
            raise InputError("The run steps its scheduler itself. Take the call of its step() out of your hooks.")
        self._step_schedulers(self._state.step)
        self.start()

    def after_validation(self, metrics: Mapping[str, Any]) -> None:
        for scheduling in self._schedulings:
            if scheduling.monitor in metrics:
                self._advance(scheduling.scheduler, metrics[scheduling.monitor])
            elif scheduling.monitor:
                raise InputError(f"The scheduler monitors {scheduling.monitor}, which is not logged. Use val/loss.")
        self.start()

    def files(self) -> dict[str, bytes]:
        groups = [{key: group[key] for key in _SCHEDULED if key in group} for group in self._optimizer.param_groups]
        states = [scheduler.state_dict() for scheduler in self._schedulers]
        return {SCHEDULER_FILE: to_bytes({"kinds": self._kinds, "states": states, "groups": groups})}

    def restore(self, folder: Location, *, has_changed: bool) -> None:
        """A saved state would undo a new rate, argument or length. So after a change, the steps are replayed."""
        saved = read_state(folder / SCHEDULER_FILE)
        if has_changed or not self._kinds or saved.get("kinds") != self._kinds:
            for step in range(1, self._state.step + 1):
                self._step_schedulers(step)
            return
        for scheduler, state in zip(self._schedulers, saved["states"], strict=True):
            scheduler.load_state_dict(state)
        for group, values in zip(self._optimizer.param_groups, saved["groups"], strict=True):
            set_lr(group, float(values.pop("lr")))
            group.update(values)

    def _step_schedulers(self, step: int) -> None:
        for scheduling in (scheduling for scheduling in self._schedulings if not scheduling.monitor):
            before, now = (self._epochs(n) if scheduling.interval == "epoch" else n for n in (step - 1, step))
            for _ in range(before // scheduling.frequency, now // scheduling.frequency):
                self._advance(scheduling.scheduler, None)

    def _epochs(self, step: int) -> int:
        """The passes over the data that are complete after `step`."""
        return self._spec.plan.tokens_through(step) // int(self._spec.data.train.lengths.sum())

    def _read_counts(self) -> list[int | None]:
        return [getattr(scheduler, "last_epoch", None) for scheduler in self._schedulers]
