"""Refuses, by its name, an override of a hook that could not take effect."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule

from sft_app.errors import InputError
from sft_app.run.batches import StepBatch

# Hooks that nothing would call, and what to use in their place.
_REFUSED = {
    "forward": "Use loss._target_ to change the loss, and another name for a method of your own",
    "optimizer_step": "Return a scheduler from configure_optimizers, or use on_before_optimizer_step",
    "optimizer_zero_grad": "Use on_before_zero_grad",
    "configure_gradient_clipping": "Set optimizer.max_grad_norm, or use on_before_optimizer_step",
    "train_dataloader": "Pass the rows as SftDataModule(config, train=rows)",
    "val_dataloader": "Pass the rows as SftDataModule(config, validation=rows)",
}


def refuse_unsupported_overrides(module: LightningModule) -> None:
    for name, instead in _REFUSED.items():
        if getattr(type(module), name) is not getattr(LightningModule, name):
            raise InputError(f"{type(module).__name__}.{name} would never be called. {instead}.")


def require_step_batch(batch: object) -> StepBatch:
    if not isinstance(batch, StepBatch):
        raise InputError(
            f"SftModule got a {type(batch).__name__} as its batch. An override of train_dataloader, val_dataloader or "
            "a batch transfer hook has to pass on what SftDataModule yields."
        )
    return batch


def require_step_taken(module: Any, batch: object, outputs: Any) -> None:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if module.run.state.step != require_step_batch(batch).step.number or getattr(loss, "requires_grad", False):
        raise InputError(
            f"{type(module).__name__}.training_step has to call super().training_step(batch, batch_idx), which takes "
            "the optimizer step. A loss that it returns is not trained on: to change the loss, use loss._target_."
        ).as_collective()
