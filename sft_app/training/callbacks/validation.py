"""Validation. It runs here and not in Lightning's loop, so that a step's values are logged before the step is saved."""

import numpy as np

from sft_app.distributed.parallel import reshard
from sft_app.training.callbacks.base import StepCallback, StepClock
from sft_app.training.datamodule import PlanDataModule
from sft_app.training.module import SftModule
from sft_app.training.results import StepResult


class Validation(StepCallback):
    def __init__(self, datamodule: PlanDataModule, clock: StepClock) -> None:
        self._datamodule, self._clock = datamodule, clock

    def after_step(self, module: SftModule, result: StepResult) -> None:
        every, number = module.runtime.config.trainer.val_every_steps, result.step.number
        if number == module.runtime.plan.total_steps or (every and number % every == 0):
            with self._clock.paused():
                result.metrics |= validate(module, self._datamodule)


def validate(module: SftModule, datamodule: PlanDataModule) -> dict[str, float]:
    """Each sample once, weighted by its supervised tokens."""
    corpus = module.runtime.data.validation
    if not len(corpus):
        return {}
    losses, targets, correct = np.zeros(len(corpus.domains)), np.zeros(len(corpus.domains)), 0.0
    module.model.eval()
    for batch in datamodule.validation_loader():
        result = module.score(datamodule.transfer_batch_to_device(batch, module.ranks.device, 0))
        losses += result.by_domain(corpus, result.losses)
        targets += result.by_domain(corpus, result.targets)
        correct += sum(result.scalars["correct"])
    module.model.train()
    reshard(module.model)
    metrics = {"val/loss": losses.sum() / targets.sum(), "val/token_accuracy": correct / targets.sum()}
    for domain, loss, count in zip(corpus.domains, losses, targets, strict=True):
        if count:
            metrics[f"val/loss/{domain}"] = loss / count
    return {name: float(value) for name, value in metrics.items()}
