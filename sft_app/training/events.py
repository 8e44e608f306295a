"""What a run tells the terminal, the loggers and the report. Only rank 0 has observers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from sft_app.config import Config
from sft_app.data.prepare import PreparedData
from sft_app.packing.plan import Plan


@dataclass(frozen=True)
class RunStart:
    config: Config
    data: PreparedData
    plan: Plan
    run_id: str  # the same after a resume; W&B's run id
    completed_steps: int  # 0 unless resumed
    device: str
    world_size: int
    strategy: str
    precision: str
    attention: str
    check: dict[str, Any]  # the start-up check's result


@dataclass(frozen=True)
class StepEnd:
    """One line of `metrics.jsonl`. Step 0 holds the validation before training."""

    step: int
    metrics: dict[str, float]
    fill_rates: list[float]


@dataclass(frozen=True)
class RunEnd:
    outcome: Literal["finished", "stopped", "failed"]
    completed_steps: int
    export_dir: Path | None


class Observer:
    def on_start(self, start: RunStart) -> None: ...

    def on_step(self, step: StepEnd) -> None: ...

    def on_notice(self, text: str, *, warning: bool = False) -> None:
        """May come before `on_start`."""

    def on_end(self, end: RunEnd) -> None: ...
