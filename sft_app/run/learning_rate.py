"""Sets each step's learning rate, by the built-in schedule or by torch's schedulers."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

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


@dataclass(frozen=True)
class SchedulerEntry:
    """A scheduler, and when it is stepped. One with a `monitor` is stepped with that metric after each validation."""

    scheduler: Any
    interval: str = "step"  # or "epoch": a pass over the data
    frequency: int = 1
    monitor: str | None = None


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
    """Leaves the rate as the optimizer has it."""

    def start(self) -> None:
        """Runs before the first step, once any checkpoint is loaded."""

    def after_step(self) -> None: ...

    def after_validation(self, metrics: Mapping[str, Any]) -> None: ...

    def files(self) -> dict[str, bytes]:
        return {}

    def restore(self, folder: Location, changed_settings: Collection[str]) -> None: ...


class BuiltinSchedule(LearningRate):
    """Sets the rate as a function of the step number, and so has nothing to save."""

    def __init__(self, spec: RunSpec, state: TrainingState, optimizer: Optimizer) -> None:
        self._state, self._optimizer, lr = state, optimizer, picked(spec.config.optimizer.lr)
        rates = (float(group["lr"]) for group in optimizer.param_groups)  # a tensor has rounded the config's
        self._peaks = [lr if math.isclose(rate, lr, rel_tol=1e-6) else rate for rate in rates]

    def start(self) -> None:
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            set_lr(group, peak * self._state.schedule.factor(self._state.step + 1))

    after_step = start


class TorchSchedulers(LearningRate):
    """Steps any number of schedulers, each by `advance(scheduler, metric)`, and saves them with the rates."""

    def __init__(
        self,
        spec: RunSpec,
        state: TrainingState,
        optimizer: Optimizer,
        entries: Sequence[SchedulerEntry],
        advance: Callable[[Any, Any], None],
    ) -> None:
        self._spec, self._state, self._optimizer, self._entries, self._advance = (
            spec,
            state,
            optimizer,
            entries,
            advance,
        )
        kinds = [type(entry.scheduler).__name__ for entry in entries]
        self._setup = [kinds, [float(group["lr"]) for group in optimizer.param_groups]]
        for entry, kind in zip(entries, kinds, strict=True):
            if not is_restorable(entry.scheduler.state_dict()):
                raise InputError(f"The state_dict of {kind} could not be restored on a resume. {KEEP_IT_PLAIN}")
            if entry.monitor and not len(spec.data.validation):
                raise InputError(f"{kind} needs validation samples. Raise data.val_fraction, or set data.val_path.")

    def start(self) -> None:
        self._counts = self._read_counts()

    def after_step(self) -> None:
        if self._counts != self._read_counts():
            raise InputError("The run steps its scheduler itself. Take the call of its step() out of your hooks.")
        self._step_schedulers(self._state.step)
        self._counts = self._read_counts()

    def after_validation(self, metrics: Mapping[str, Any]) -> None:
        for entry in self._entries:
            if entry.monitor:
                if entry.monitor not in metrics:
                    raise InputError(f"The scheduler monitors {entry.monitor}, which is not logged. Use val/loss.")
                self._advance(entry.scheduler, metrics[entry.monitor])
        self._counts = self._read_counts()

    def files(self) -> dict[str, bytes]:
        groups = [{key: group[key] for key in _SCHEDULED if key in group} for group in self._optimizer.param_groups]
        states = [entry.scheduler.state_dict() for entry in self._entries]
        return {SCHEDULER_FILE: to_bytes({"setup": self._setup, "states": states, "groups": groups})}

    def restore(self, folder: Location, changed_settings: Collection[str]) -> None:
        """A saved state would undo a new rate, class, argument or length. So after a change, the steps are replayed."""
        saved = read_state(folder / SCHEDULER_FILE)
        is_resized = "total steps" in changed_settings and not all(entry.monitor for entry in self._entries)
        has_new_arguments = any(name.startswith(("scheduler.", "optimizer.lr")) for name in changed_settings)
        if is_resized or has_new_arguments or saved.get("setup") != self._setup:
            for step in range(1, self._state.step + 1):
                self._step_schedulers(step)
            return
        for entry, state in zip(self._entries, saved["states"], strict=True):
            entry.scheduler.load_state_dict(state)
        for group, values in zip(self._optimizer.param_groups, saved["groups"], strict=True):
            set_lr(group, float(values.pop("lr")))
            group.update(values)

    def _step_schedulers(self, step: int) -> None:
        for entry in (entry for entry in self._entries if not entry.monitor):
            count = self._spec.plan.epochs_through if entry.interval == "epoch" else float
            for _ in range(int(count(step - 1)) // entry.frequency, int(count(step)) // entry.frequency):
                self._advance(entry.scheduler, None)

    def _read_counts(self) -> list[int | None]:
        return [getattr(entry.scheduler, "last_epoch", None) for entry in self._entries]
