"""The LightningModule. The work is its `Run`'s, and `hooks.py` says which of Lightning's hooks drives which part."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningModule

from sft_app.config import Config
from sft_app.config.logged import logged_config
from sft_app.errors import InputError
from sft_app.lightning import internals
from sft_app.lightning.hooks import attach_hooks, log_metrics, prepare_run
from sft_app.lightning.overrides import require_step_batch
from sft_app.model.losses.objective import build_objective
from sft_app.model.packed_lm import PackedLM
from sft_app.run.batches import StepBatch
from sft_app.run.direct_export import export_current_weights
from sft_app.run.optim import check_optimizer, make_optimizer
from sft_app.run.run import Run


class SftModule(LightningModule):
    """Fine-tunes the model that `config` names, on the steps of an `SftDataModule`. No weights load before `fit`.

    One Lightning batch is one optimizer step, and `global_step` is the number of the plan's last completed step.
    A subclass's override of a hook takes effect, or is refused by name.

    Args:
        config: From `load_config`.
    """

    model: PackedLM  # from `configure_model` on. The model of transformers is `self.model.model`

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.config, self.run = config, Run()
        self.default_optimizer: torch.optim.Optimizer | None = None
        self.save_hyperparameters(logged_config(config))
        # A bad target is named before any data is read.
        check_optimizer(replace(config.optimizer, lr=1.0) if config.optimizer.lr == "auto" else config.optimizer)
        build_objective(config.loss)
        attach_hooks(self)

    def setup(self, stage: str) -> None:
        prepare_run(self)

    def configure_model(self) -> None:
        if not hasattr(self.run, "model"):
            prepare_run(self).build()  # a callback may call this ahead of `setup`
            self.model = self.run.model

    def configure_optimizers(self) -> Any:
        """The config's optimizer. Unless an override adds a scheduler, the config's schedule drives it."""
        spec = self.run.spec
        self.default_optimizer = spec.parallelism.optimizer or make_optimizer(self.model, spec.config.optimizer)
        return self.default_optimizer

    def training_step(self, batch: StepBatch, batch_idx: int = 0) -> dict[str, Any]:
        """Runs the forward and backward passes of the step's micro-batches, and updates the weights."""
        run, trainer = self.run, self.trainer

        def update() -> None:
            self.optimizers().step()  # type: ignore[union-attr]
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                callback.on_before_zero_grad(trainer, self, run.step.optimizer)
            self.on_before_zero_grad(run.step.optimizer)

        internals.forget_logged(trainer, run.last_step.metrics if run.last_step else ())
        counted = trainer.global_step
        result = run.train(require_step_batch(batch), self.manual_backward, update)
        if trainer.global_step == counted:
            internals.count_skipped_step(trainer)
        log_metrics(self, result.metrics)
        return {"loss": torch.tensor(result.loss), "result": result}

    def validation_step(self, batch: StepBatch, batch_idx: int = 0) -> None:
        self.run.validation_results.append(self.run.validate(require_step_batch(batch)))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Lightning calls this before a validation."""
        self.run.spec.parallelism.zero_grad(self.model)

    @contextmanager
    def for_inference(self) -> Iterator[Any]:
        """The transformers model with its own attention, in eval mode, to call or to `generate` with."""
        if self.run.spec.parallelism.is_sharded:
            raise InputError("No rank holds all of a sharded model. Generate from the export, or use trainer=ddp.")
        was_training, switch = self.model.training, self.model.switch
        try:
            with (
                self.model.using(switch.paths("single")[0]),
                switch.mixers.replaced_functions(),
                self.run.averaged(),
                torch.no_grad(),
            ):
                yield self.model.model.eval()
        finally:
            self.model.train(was_training)

    def export(self, folder: str | Path) -> None:
        """Writes the weights as they are now into a new folder, as `train` exports them. Call it on every rank."""
        export_current_weights(self.run, Path(folder))

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            "load_from_checkpoint cannot build an SftModule, which has no weights before a Trainer runs it. To go on "
            "from a .ckpt file, pass ckpt_path=FILE to fit. To get its model, pass it to validate, and then call "
            "module.export(FOLDER). An export loads with transformers' from_pretrained."
        )
