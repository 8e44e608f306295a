"""Whether a run has ruined its model. A rising validation loss cannot tell, since overfitting raises it too."""

import math
from collections.abc import Callable
from pathlib import Path

from sft_app.checkpoint.run_folder import METRICS_FILE
from sft_app.checkpoint.state import TrainingState
from sft_app.model.losses.objective import build_objective
from sft_app.run.results import StepResult
from sft_app.run.spec import RunSpec
from sft_app.storage import read_lines

# How far the loss on trained rows may lie above the base model's: in nats, or as a share of that, whichever is more.
_MARGIN = (0.5, 0.25)
# Another objective may give up cross-entropy on purpose, as DFT does.
_MARGIN_OF_OTHER_LOSSES = (3.0, 1.0)


def find_divergence(
    spec: RunSpec, state: TrainingState, last: StepResult, replay: Callable[[int], StepResult]
) -> str | None:
    """After the last step: what shows it, if the model is worse than its base on rows that it was trained on.

    `replay` scores a step of the plan again, by its number. All ranks have to call this.
    """
    if not state.updates:
        return "every step was skipped, so the model is still its base"
    val_loss = last.metrics.get("val/loss")
    if val_loss is not None and not math.isfinite(val_loss):
        return "its validation loss is not finite"
    val_before, first = spec.ranks.on_rank_zero(lambda: _losses_before(spec.config.run_folder))
    if first is None or (val_loss is not None and val_before is not None and val_loss <= val_before):
        return None
    number, before = first
    again = replay(number)
    is_plain = build_objective(spec.config.loss).is_cross_entropy and not spec.config.teacher
    nats, share = _MARGIN if is_plain and spec.data.train.weights is None else _MARGIN_OF_OTHER_LOSSES
    if not again.targets.any() or again.loss <= before + max(nats, share * before):
        return None
    return f"its loss on the rows of step {number} went from {before:.3g} to {again.loss:.3g}"


def _losses_before(run_dir: Path) -> tuple[float | None, tuple[int, float] | None]:
    """The base model's validation loss, and the first step that has a loss, with that loss."""
    val_loss = None
    for line in read_lines(run_dir / METRICS_FILE):
        if "train/loss" in line:
            return val_loss, (line["step"], line["train/loss"])
        val_loss = line.get("val/loss")
    return val_loss, None
