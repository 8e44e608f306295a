"""One optimizer step over several micro-batches, and the same step without gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from sft_app.checkpoint.state import TrainingState
from sft_app.distributed.parallelism import fill_missing_gradients
from sft_app.model.packed_lm import PackedLM
from sft_app.model.passes import run_passes
from sft_app.run.batches import StepBatch
from sft_app.run.learning_rate import LearningRate
from sft_app.run.results import StepResult, collect, total
from sft_app.run.spec import RunSpec

# A step that overflows is lost, so start below torch's 2**16. The scale grows when there is room.
_FIRST_LOSS_SCALE = 2.0**12
_SUMMED = ("aux_loss", "objective", "expert_load")


class TrainStep:
    """The caller supplies `backward(loss)` and `update()`, so that a Trainer can wrap them in its hooks."""

    def __init__(
        self, spec: RunSpec, model: PackedLM, state: TrainingState, optimizer: Optimizer, rate: LearningRate
    ) -> None:
        self._spec, self._model, self._state, self.optimizer, self.rate = spec, model, state, optimizer, rate
        is_fp16 = spec.precision == "16-mixed"
        self.scaler = torch.amp.GradScaler(spec.ranks.device.type, init_scale=_FIRST_LOSS_SCALE, enabled=is_fp16)
        if is_fp16 and state.loss_scaler:
            self.scaler.load_state_dict(state.loss_scaler)

    def __call__(self, batch: StepBatch, backward: Callable[[Tensor], None], update: Callable[[], None]) -> StepResult:
        spec, model, ranks, state = self._spec, self._model, self._spec.ranks, self._state
        # Ranks average their gradients, so this leaves the sum of all token losses over the step's supervised tokens.
        weight = len(batch.layout.ranks) / max(batch.layout.supervised_tokens, 1)

        def weighted_backward(loss: Tensor, is_last: bool) -> None:
            with spec.parallelism.backward_pass(model, is_last=is_last, keep_gathered=spec.settings.keep_gathered):
                backward(self.scaler.scale(loss * weight))

        seed = partial(_seed_dropout, ranks.device, spec.config.seed, batch.step.number, ranks.rank)
        with model.cached_weight_casts():
            losses = list(run_passes(model, batch.micro_batches, weighted_backward, before=seed))

        norm = None if model.engine else self._clip()
        sums = {name: total([getattr(loss, name) for loss in losses]) for name in _SUMMED}
        result = collect(ranks, batch, [loss.sample_losses for loss in losses], grad_norm=norm, **sums)

        if result.is_applied:
            update()
        if model.engine:  # it clips within its update, and leaves that out if the norm is not finite
            model.engine.drain_gradients()
            result.scalars["grad_norm"] = [model.engine.last_norm()] * len(batch.layout.ranks)
        state.updates += result.is_applied
        result.metrics["train/lr"] = float(self.optimizer.param_groups[0]["lr"])  # a hook in `update` may have set it
        self.scaler.update()
        spec.parallelism.zero_grad(model)
        state.step = batch.step.number
        self.rate.after_step()
        return result

    def _clip(self) -> Tensor:
        # An optimizer skips a parameter with no gradient. Whether an unused one has None or zeros depends on the
        # strategy, and the update must not.
        trained = fill_missing_gradients(self._model)
        self.scaler.unscale_(self.optimizer)
        return self._spec.parallelism.clip_gradients(trained, self._spec.config.optimizer.max_grad_norm)

    def is_overflow(self, result: StepResult) -> bool:
        """Whether a skipped step only shows that the fp16 loss scale is too high, which is how that finds its level."""
        return self.scaler.is_enabled() and bool(np.isfinite(result.losses).all()) and self.scaler.get_scale() >= 1


@contextmanager
def evaluating(spec: RunSpec, model: PackedLM) -> Iterator[None]:
    was_training = model.training
    try:
        with torch.no_grad(), model.eval().cached_weight_casts():
            yield
    finally:
        spec.parallelism.release_weights(model.train(was_training))


def evaluate_step(spec: RunSpec, model: PackedLM, batch: StepBatch) -> StepResult:
    with evaluating(spec, model):
        losses = list(run_passes(model, batch.micro_batches, accuracy=True))
    correct = total([loss.correct for loss in losses])
    return collect(spec.ranks, batch, [loss.sample_losses for loss in losses], correct=correct)


def _seed_dropout(device: torch.device, *position: int) -> None:
    """Random state is a function of the position in the run, so a checkpoint need not hold it."""
    # Not torch.manual_seed, which formats a stack trace for each kind of device that is not in use.
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(int(np.random.SeedSequence(position).generate_state(1, np.uint64)[0]))
