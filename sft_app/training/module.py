"""The training loop's body: one optimizer step, and one pass over a validation batch."""

import math
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch.distributed.tensor import DTensor

from sft_app.checkpoint.state import TrainingState
from sft_app.distributed.parallel import gradient_sync
from sft_app.distributed.ranks import Ranks
from sft_app.training.datamodule import StepBatch
from sft_app.training.optim import make_optimizer, trained_parameters
from sft_app.training.results import StepResult, collect, total
from sft_app.training.runtime import Runtime

# A step that overflows is lost, so start below torch's 2**16. The scale grows when there is room.
_FIRST_LOSS_SCALE = 2.0**12


class SftModule(LightningModule):
    def __init__(self, runtime: Runtime, ranks: Ranks, progress: TrainingState) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.runtime, self.ranks, self.progress = runtime, ranks, progress
        self.model = runtime.model
        self.trained = list(trained_parameters(self.model).values())
        self.optimizer = make_optimizer(self.model, runtime.config.optimizer)
        uses_fp16 = runtime.precision == "16-mixed"
        self.scaler = torch.amp.GradScaler(runtime.device.type, init_scale=_FIRST_LOSS_SCALE, enabled=uses_fp16)
        if uses_fp16 and progress.loss_scaler:
            self.scaler.load_state_dict(progress.loss_scaler)
        self._is_replicated = ranks.world_size > 1 and not runtime.sharded
        if self._is_replicated:
            # DDP takes over gradients that exist when it makes its buckets. Later ones would be a second set.
            self._fill_missing_gradients()

    def configure_model(self) -> None:
        """The model arrives sharded, since the start-up check and `verify` need it so. Lightning wants the hook."""

    def configure_optimizers(self) -> torch.optim.AdamW:
        return self.optimizer

    def training_step(self, batch: StepBatch) -> dict[str, Any]:
        config, number = self.runtime.config, batch.step.number
        # Ranks average their gradients, so this leaves the sum of all token losses over the step's supervised tokens.
        weight = self.ranks.world_size / max(batch.layout.supervised_tokens, 1)

        sample_losses, aux_losses = [], []
        with self.model.same_weights():
            for index, micro_batch in enumerate(batch.micro_batches):
                _seed_dropout(self.ranks.device, config.seed, number, self.ranks.rank, index)
                with gradient_sync(self.trainer.strategy, self.model, enabled=index == len(batch.micro_batches) - 1):
                    loss = self.model(micro_batch)
                    self.manual_backward(self.scaler.scale(loss.total * weight))
                sample_losses.append(loss.sample_losses)
                aux_losses.append(loss.aux_loss)
        grad_norm = self._clip_gradients()

        result = collect(self.ranks, batch, sample_losses, grad_norm=grad_norm, aux_loss=total(aux_losses))
        result.lr = config.optimizer.lr * self.progress.schedule.factor(number)
        result.skipped = not result.is_finite
        if result.targets.any() and not result.skipped:  # data.exclude can leave a step empty
            for group in self.optimizer.param_groups:
                group["lr"] = result.lr
            self.optimizer.step()
            self.progress.updates += 1
        self.scaler.update()
        self.zero_grad()
        self.progress.step = number
        return {"result": result}

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Under DDP the gradients live in its buckets, and have to stay there. Lightning calls this too."""
        self.optimizer.zero_grad(set_to_none=set_to_none and not self._is_replicated)

    def on_train_end(self) -> None:
        """All is saved by now, and Lightning's teardown would copy the weights and moments to the host."""
        self.optimizer.state.clear()
        del self.model

    @torch.no_grad()
    def score(self, batch: StepBatch) -> StepResult:
        with self.model.same_weights():
            losses = [self.model(micro_batch, accuracy=True) for micro_batch in batch.micro_batches]
        sample_losses = [loss.sample_losses for loss in losses]
        return collect(self.ranks, batch, sample_losses, correct=total([loss.correct for loss in losses]))

    def _fill_missing_gradients(self) -> None:
        for parameter in self.trained:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _clip_gradients(self) -> torch.Tensor:
        """Returns the norm before clipping."""
        # AdamW passes over a parameter with no gradient. Whether an unused one has None or zeros depends on the
        # strategy, and the update must not.
        self._fill_missing_gradients()
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.trained, self.runtime.config.optimizer.max_grad_norm or math.inf)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm


def _seed_dropout(device: torch.device, *position: int) -> None:
    """Random state is a function of the position in the run, so a checkpoint need not hold it."""
    # Not torch.manual_seed, which formats a stack trace for each kind of device that is not in use.
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(int(np.random.SeedSequence(position).generate_state(1, np.uint64)[0]))
