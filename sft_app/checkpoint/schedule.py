"""The learning rate as a function of the step number."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from sft_app.config.training import SchedulerConfig

_DEFAULT_WARMUP_RATIO = 0.03


@dataclass(frozen=True)
class Schedule:
    name: str
    total_steps: int
    warmup_steps: int
    min_lr_ratio: float
    decay_fraction: float
    # If a resume changed the run's length: the step at which it did, and the decay factor that was reached by then.
    joined_at: int = 0
    joined_height: float = 1.0

    @classmethod
    def of(cls, options: SchedulerConfig, total_steps: int) -> "Schedule":
        ratio = _DEFAULT_WARMUP_RATIO if options.warmup_ratio is None else Fraction(str(options.warmup_ratio))
        warmup = math.ceil(ratio * total_steps) if options.warmup_steps is None else options.warmup_steps
        return cls(options.name, total_steps, warmup, options.min_lr_ratio, options.decay_fraction)

    def factor(self, step: int) -> float:
        """The fraction of the peak learning rate that `step` uses. Steps count from 1."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        return self.min_lr_ratio + (1 - self.min_lr_ratio) * self._height(step)

    def resized(self, total_steps: int, *, completed: int) -> "Schedule":
        """The schedule for a new run length, continuing from the rate of step `completed` without a jump."""
        if total_steps == self.total_steps:
            return self
        return replace(self, total_steps=total_steps, joined_at=completed, joined_height=self._height(completed))

    def _height(self, step: int) -> float:
        return self.joined_height * self._decay(step) / self._decay(self.joined_at)

    def _decay(self, step: int) -> float:
        """Falls from 1, and would reach 0 one step after the last, so that no step is wasted on a rate of 0."""
        start = self.warmup_steps
        if self.name == "wsd":
            start = max(start, self.total_steps - math.ceil(self.decay_fraction * self.total_steps))
        if self.name == "constant" or step <= start:
            return 1.0
        done = (step - start) / (self.total_steps - start + 1)
        return (1 + math.cos(math.pi * done)) / 2 if self.name == "cosine" else 1 - done
