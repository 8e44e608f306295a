"""The life of a run, from top to bottom. A training loop calls these methods in this order, on every rank."""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace

from torch import Tensor
from torch.optim import Optimizer

from sft_app.checkpoint.schedule import Schedule
from sft_app.checkpoint.state import TrainingState
from sft_app.checkpoint.tensor_files import training_tensors
from sft_app.console import show
from sft_app.errors import RunError, Stopped
from sft_app.model.checks.path_choice import PathChoice
from sft_app.model.flops import peak_flops
from sft_app.model.packed_lm import PackedLM
from sft_app.notices import Notice
from sft_app.packing.layout import LayoutOptions
from sft_app.run import health, metrics
from sft_app.run.averaging import WeightAverage
from sft_app.run.batches import StepBatch, build_batch
from sft_app.run.divergence import find_divergence
from sft_app.run.drift import Drift
from sft_app.run.folder import RunFolder
from sft_app.run.learning_rate import LearningRate
from sft_app.run.optim import trained_parameters
from sft_app.run.reference_losses import ReferenceLosses
from sft_app.run.replay import add_replay_objective
from sft_app.run.results import StepClock, StepResult, validation_metrics
from sft_app.run.spec import RunSpec
from sft_app.run.startup import load_and_check
from sft_app.run.step import TrainStep, evaluate_step
from sft_app.run.vocabulary import with_trained_rows
from sft_app.storage.urls import Location


class Run:
    spec: RunSpec  # from `prepare` on
    state: TrainingState
    model: PackedLM  # from `build` on
    trained: list[str]  # the names of its trained weights
    path_choice: PathChoice
    reference_losses: ReferenceLosses
    drift: Drift
    step: TrainStep  # from `start` on

    def __init__(self) -> None:
        self.notices: list[Notice] = []
        self.clock = StepClock()
        self.folder: RunFolder | None = None  # a plain Trainer has none
        self.average: WeightAverage | None = None
        self.last_step: StepResult | None = None
        self.validation_results: list[StepResult] = []  # the steps of the validation that is under way
        self._validating = ExitStack()
        self.outcome = "failed"  # or "finished", or "stopped"
        self.export_dir: Location | None = None

    def notify(self, *notices: Notice) -> None:
        for notice in notices if self.spec.ranks.rank == 0 else ():
            self.notices.append(notice)
            show(notice)

    def prepare(self, spec: RunSpec) -> None:
        """Takes the corpus, the plan and the settings. `make_spec` has checked all that needs no weights."""
        if hasattr(self, "model"):  # trainer.validate() after fit()
            built = self.spec
            spec = replace(spec, vocabulary=built.vocabulary, ema_decay=built.ema_decay, parallelism=built.parallelism)
        else:
            self.state = TrainingState(Schedule.of(spec.config.scheduler, spec.plan.total_steps))
        self.spec = spec

    def open_folder(self) -> bool:
        """Locks `run_dir`, and finds where the run stands. Returns whether it has steps left."""
        self.folder = RunFolder(self.notify)
        self.spec = self.folder.open(self.spec)
        self.state = self.folder.resumption.state
        if self.folder.is_finished(self.spec):
            self.export_dir, self.outcome = self.folder.confirm_finished(self.spec), "finished"
            return False
        self.folder.check_destinations(self.spec)
        return True

    def build(self) -> None:
        """Loads and shards the base model, compares each fast path with the unmodified model, and tries the memory."""
        spec, notices = with_trained_rows(self.spec)
        self.notify(*notices)
        self.spec, self.model, self.path_choice, self.reference_losses = load_and_check(spec)
        self.notify(*self.model.switch.notices, *self.path_choice.notices)
        self.drift = Drift(self.spec, self.model, self.layout_options())
        add_replay_objective(self.spec, self.model, self.layout_options())
        self.trained = list(trained_parameters(self.model))
        self.average = WeightAverage(self.model.model, spec.ema_decay) if spec.ema_decay else None

    def start(self, optimizer: Optimizer, rate: LearningRate) -> None:
        self.step = TrainStep(self.spec, self.model, self.state, optimizer, rate)
        peak_flops(self.spec.ranks.device, self.spec.precision)  # benchmarks a CPU now, outside the timing of step 1

    def restore(self) -> None:
        """Loads the checkpoint, if there is one, and cuts the folder's logs back to its step."""
        assert self.folder
        self.folder.restore(self.spec, self.model.model, self.step, self.average)

    def train(self, batch: StepBatch, backward: Callable[[Tensor], None], update: Callable[[], None]) -> StepResult:
        """Takes one step of the plan, measures it, and names the samples behind a spike or a skipped step."""
        spec, state = self.spec, self.state
        result = self.last_step = self.step(batch, backward, update)
        if self.average and result.is_applied:
            self.average.update(state.updates)
        result.metrics |= result.training_metrics(spec.data.train) | metrics.token_metrics(spec, state, result)
        result.metrics |= metrics.throughput_metrics(spec, result, self.clock.lap())
        if state.step == spec.plan.total_steps and not (len(spec.data.validation) or spec.data.val_sets):
            with self.averaged():
                result.metrics |= self.drift.measure(state.step)
        is_overflow = not result.is_finite and self.step.is_overflow(result)
        state.skipped_in_a_row = 0 if result.is_finite else state.skipped_in_a_row + (not is_overflow)
        if spec.ranks.rank == 0:
            run_dir = spec.config.run_folder if self.folder else None
            self.notify(*health.spike_notices(spec.data.train, state, result, run_dir, is_overflow=is_overflow))
        return result

    def averaged(self) -> AbstractContextManager[None]:
        """Within this, the model has the weights that would be exported."""
        return self.average.in_model() if self.average else nullcontext()

    def begin_validation(self) -> None:
        self.clock.pause()
        self._validating.enter_context(self.averaged())

    def validate(self, batch: StepBatch) -> StepResult:
        with self.averaged():
            return evaluate_step(self.spec, self.model, batch)

    def end_validation(self) -> dict[str, float]:
        with self._validating:
            drift = self.drift.measure(self.state.step)
        found, self.validation_results = validation_metrics(self.validation_results, self.spec.data.validation), []
        found |= drift
        if self.last_step:
            self.last_step.metrics |= found
        return found

    def end_step(self, *, is_signalled: bool, should_stop: bool, more_files: Callable[[], dict[str, bytes]]) -> None:
        """Once the latest step is validated and logged: saves if that is due, and raises `Stopped` after a signal."""
        spec, state, folder, result = self.spec, self.state, self.folder, self.last_step
        assert folder and result
        health.raise_if_too_many_skips(state)
        is_asked = state.step == spec.config.trainer.stop_at_step
        is_signalled, is_due = folder.vote(spec, state.step, is_signalled or is_asked)
        val_loss = result.metrics.get("val/loss", math.nan)
        best_so_far = math.inf if state.best_val_loss is None else state.best_val_loss
        if is_best := spec.config.checkpoint.keep_best and result.is_finite and val_loss < best_so_far:
            state.best_step, state.best_val_loss = state.step, val_loss
        state.stopped_early = should_stop and state.step < spec.plan.total_steps
        health.require_finite_stop(state, result)
        is_last = state.stopped_early or state.step == spec.plan.total_steps
        if is_last and (divergence := find_divergence(spec, state, result, self._replay)):
            folder.note_divergence(spec, divergence)
        # Weights that give a non-finite loss may be the cause of it, and must not push out a good checkpoint.
        if is_signalled or is_last or is_best or (is_due and not state.skipped_in_a_row):
            self.save(more_files(), blocking=is_signalled or is_last)
        if is_signalled and not is_last:
            self.outcome = "stopped"
            raise Stopped(f"Saved step {state.step}{', as trainer.stop_at_step asks' * is_asked}.").as_collective()

    def save(self, files: dict[str, bytes], *, blocking: bool) -> None:
        assert self.folder
        self.clock.pause()
        with self.averaged():
            files = files | self.reference_losses.files(self.model) | self.step.rate.files()
        model = self.spec.parallelism.saved_model(self.model.model)
        optimizer = self.spec.parallelism.saved_optimizer(model, self.step.optimizer)
        tensors = training_tensors(model, optimizer, self.average.tensors if self.average else None)
        self.folder.save(self.spec, self.state_to_save(), tensors, files, blocking)
        self.clock.resume()

    def finish(self) -> None:
        """Exports the best or the last checkpoint, checks the export, and uploads it."""
        assert self.folder
        if self.last_step is None:
            raise RunError("A callback stopped the run before its first step. Nothing was saved.").as_collective()
        if self.state.stopped_early:
            self.notify(Notice("stopped_early", f"A callback ended the run after step {self.state.step:,}."))
        self.export_dir = self.folder.export(self.spec, self.state.step, self.model.model)
        self.outcome = "finished"

    def close(self, error: BaseException | None = None) -> None:
        if self.folder:  # a rank that fails alone cannot count on the others to finish a save
            are_all_here = self.spec.ranks.world_size == 1 or getattr(error, "is_collective", False)
            self.folder.close(wait_for_save=are_all_here)

    def state_to_save(self) -> TrainingState:
        """With the fp16 loss scale, which is read only now because that waits for the GPU."""
        return replace(copy.deepcopy(self.state), loss_scaler=self.step.scaler.state_dict())

    def layout_options(self) -> LayoutOptions:
        choice, can_hold = self.path_choice, self.model.can_hold_prefixes
        return self.spec.layout_options(choice.mode, share_prefixes=choice.can_share, can_hold=can_hold)

    def _replay(self, number: int) -> StepResult:
        spec = self.spec
        batch = build_batch(spec.plan.step(number), spec.data.train, self.layout_options(), self.model, spec.ranks)
        return self.validate(batch.to(spec.ranks.device))
