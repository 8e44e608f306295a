"""Whether a run has ruined its model. A rising validation loss cannot tell, since overfitting raises it too."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from sft_app.checkpoint.run_folder import METRICS_FILE
from sft_app.distributed.parallel import reshard
from sft_app.storage import read_lines
from sft_app.training.batches import build_batch
from sft_app.training.results import StepResult, collect

if TYPE_CHECKING:
    from sft_app.training.module import SftModule

# How far the loss on trained rows may lie above the base model's: in nats, or as a share of that, whichever is more.
_MARGIN = (0.5, 0.25)
# Another objective may give up cross-entropy on purpose, as DFT does.
_MARGIN_OF_OTHER_LOSSES = (3.0, 1.0)


def find_divergence(module: "SftModule", last: StepResult) -> str | None:
    """After the last step: what shows it, if the model is worse than its base on rows that it was trained on.

    All ranks have to call this.
    """
    if not module.state.updates:
        return "every step was skipped, so the model is still its base"
    val_loss = last.metrics.get("val/loss")
    if val_loss is not None and not math.isfinite(val_loss):
        return "its validation loss is not finite"
    val_before, first = module.ranks.on_rank_zero(lambda: _losses_before(module.spec.config.run_folder))
    if first is None or (val_loss is not None and val_before is not None and val_loss <= val_before):
        return None
    number, before = first
    now = _loss_of_step(module, number)
    nats, share = _MARGIN_OF_OTHER_LOSSES if "train/objective" in last.metrics else _MARGIN
    if now is None or now <= before + max(nats, share * before):
        return None
    return f"its loss on the rows of step {number} went from {before:.3g} to {now:.3g}"


def _losses_before(run_dir: Path) -> tuple[float | None, tuple[int, float] | None]:
    """The base model's validation loss, and the first step that has a loss, with that loss."""
    val_loss = None
    for line in read_lines(run_dir / METRICS_FILE):
        if "train/loss" in line:
            return val_loss, (line["step"], line["train/loss"])
        val_loss = line.get("val/loss")
    return val_loss, None


@torch.no_grad()
def _loss_of_step(module: "SftModule", number: int) -> float | None:
    spec, model, execution = module.spec, module.model, module.execution
    options = spec.layout_options(execution.mode, share_prefixes=execution.can_share)
    batch = build_batch(spec.plan.step(number), spec.data.train, options, spec.ranks)
    was_training = model.training
    try:
        with model.eval().same_weights():
            losses = [model(micro_batch.to(spec.ranks.device)).sample_losses for micro_batch in batch.micro_batches]
    finally:
        reshard(model.train(was_training))
    result = collect(spec.ranks, batch, losses)
    return result.loss if result.targets.any() else None
