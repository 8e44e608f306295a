"""Everything that a run carries from step to step, apart from its tensors. A checkpoint holds it as JSON."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import ConfigDict, TypeAdapter, with_config

from sft_app.checkpoint.schedule import Schedule


@with_config(ConfigDict(extra="forbid"))
@dataclass
class TrainingState:
    schedule: Schedule
    step: int = 0  # completed steps, which is also the position in the data
    updates: int = 0  # steps that were not skipped, which is Adam's step count
    skipped_in_a_row: int = 0
    stopped_early: bool = False  # a callback ended the run at this step
    tokens: int = 0
    domain_tokens: dict[str, int] = field(default_factory=dict)
    best_step: int | None = None
    best_val_loss: float | None = None
    recent_step_losses: list[float] = field(default_factory=list)
    recent_sample_losses: dict[str, list[float]] = field(default_factory=dict)  # by domain
    loss_scaler: dict[str, Any] = field(default_factory=dict)  # fp16 only

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "TrainingState":
        return TypeAdapter(cls).validate_python(saved)
