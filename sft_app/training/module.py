"""The LightningModule: it loads, shards and checks the model, takes optimizer steps, and validates."""

import gc
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from torch.distributed.tensor import DTensor

from sft_app.checkpoint.checkpoints import Checkpoint
from sft_app.checkpoint.identity import changeable_settings, require_identity, run_identity
from sft_app.checkpoint.schedule import Schedule
from sft_app.checkpoint.state import TrainingState
from sft_app.config import Config
from sft_app.config.fields import picked
from sft_app.config.logged import logged_config
from sft_app.console import show
from sft_app.distributed.hardware import hardware_notices
from sft_app.distributed.parallel import reshard
from sft_app.distributed.ranks import Ranks
from sft_app.distributed.strategies import gradient_sync, ranks_of, switch_to_sharding
from sft_app.errors import InputError
from sft_app.export.export import export_weights
from sft_app.model.checks.execution import Execution
from sft_app.model.losses import build_token_loss
from sft_app.model.packed_lm import PackedLM
from sft_app.notices import Notice
from sft_app.training.batches import StepBatch
from sft_app.training.callbacks.compatibility import adopt_callbacks
from sft_app.training.callbacks.standard import missing_callbacks
from sft_app.training.datamodule import SftDataModule
from sft_app.training.evidence import Evidence
from sft_app.training.optim import check_optimizer, make_optimizer, set_lr, trained_parameters
from sft_app.training.results import StepClock, StepResult, collect, total, validation_metrics
from sft_app.training.spec import RunSpec, build_model, in_fp32, prepare_run
from sft_app.training.startup import check_at_start
from sft_app.training.trainer_settings import (
    adopt_trainer,
    adopt_validation_interval,
    is_fast_dev_run,
    strategy_of,
    unused_settings,
)
from sft_app.training.vocabulary import with_trained_rows

# A step that overflows is lost, so start below torch's 2**16. The scale grows when there is room.
_FIRST_LOSS_SCALE = 2.0**12
_SUMMED = ("aux_loss", "objective", "expert_load")
IN_PROGRESS_BAR = ("train/loss", "train/grad_norm", "train/lr", "val/loss", "throughput/effective_tokens_per_s")


class SftModule(LightningModule):
    """Fine-tunes the model that `config` names, on the steps of an `SftDataModule`. No weights load before `fit`.

    One Lightning batch is one optimizer step, and `global_step` is the number of the plan's last completed step.

    Args:
        config: From `load_config`.
    """

    spec: RunSpec  # from `setup` on
    state: TrainingState
    model: PackedLM  # from `configure_model` on
    execution: Execution
    evidence: Evidence

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.config = config
        self.save_hyperparameters(logged_config(config))
        check_optimizer(replace(config.optimizer, lr=1.0) if config.optimizer.lr == "auto" else config.optimizer)
        build_token_loss(config.loss)  # a bad target is named before any data is read
        self.notices: list[Notice] = []
        self.clock = StepClock()
        self.last_step: StepResult | None = None
        self._validated: list[StepResult] = []

    @contextmanager
    def for_inference(self) -> Iterator[Any]:
        """The transformers model with its own attention, in eval mode, to call or to `generate` with."""
        if self.spec.is_sharded:
            raise InputError("Under FSDP no rank holds the model. Generate from the export, or use trainer=ddp.")
        was_training = self.model.training
        try:
            with self.model.using(self.model.paths("single")[0]), torch.no_grad():
                yield self.model.model.eval()
        finally:
            self.model.train(was_training)

    def export(self, folder: str | Path) -> None:
        """Write the weights as they are now into a new folder, as `train` exports them. Call it on every rank."""
        spec, evidence = self.spec, self.evidence.of(self.model)
        facts = run_identity(spec.config, spec.data, spec.plan), changeable_settings(spec.config, spec.plan)
        ids = list(spec.data.stop_ids), list(spec.vocabulary.new_ids)
        checkpoint = Checkpoint(Path(folder), *facts, *ids, self.state, spec.data.rows)
        export_weights(spec.config, checkpoint, self.model.model, spec.data.tokenizer, evidence, self.ranks)

    @property
    def ranks(self) -> Ranks:
        return self.spec.ranks

    def notify(self, *notices: Notice) -> None:
        """Shown, and kept in `notices`, on rank 0."""
        for notice in notices if self.trainer.is_global_zero else ():
            self.notices.append(notice)
            show(notice)

    def configure_callbacks(self) -> list[Callback]:
        """Lightning calls this first, so it is also where the Trainer is checked."""
        adopt_trainer(self.trainer, self.config.trainer)
        return missing_callbacks(self.trainer)

    def prepare_run(self) -> RunSpec:
        """All checks that need no weights. A callback's `setup` comes before the module's, and may call this."""
        trainer, data = self.trainer, self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, SftDataModule):
            raise InputError("SftModule needs its steps planned. Pass datamodule=sft_app.SftDataModule(config).")
        if hasattr(self, "spec") and self.spec.plan is data.plan:
            return self.spec
        if hasattr(self, "model") and trainer.state.fn == "fit":
            raise InputError("This SftModule has been used. Make a new one, and a new Trainer, for each fit.")
        ranks, strategy, precision = ranks_of(trainer), strategy_of(trainer), str(trainer.precision)
        config = data.resolve(self.config, ranks)
        if hasattr(self, "model") and strategy == "auto":
            strategy = self.spec.strategy
        self.spec, notices = prepare_run(config, data.data, data.plan, ranks, strategy=strategy, precision=precision)
        self.spec = replace(self.spec, automatic=data.automatic)
        adopt_validation_interval(trainer, config.trainer)
        if strategy == "auto" and self.spec.is_sharded:
            switch_to_sharding(trainer, self.spec.strategy)
        # With a GPU at hand, the CPU was asked for: by the config, or by a plain Trainer.
        cpu_is_chosen = config.trainer.accelerator == "cpu" or torch.cuda.is_available()
        self.notify(*hardware_notices(ranks, cpu_is_chosen=cpu_is_chosen), *notices)
        self.notify(*unused_settings(trainer, config))
        if not len(data.data.validation):
            trainer.limit_val_batches = 0
        adopt_callbacks(trainer.callbacks, validates=bool(trainer.limit_val_batches))  # type: ignore[attr-defined]
        if not hasattr(self, "state"):
            self.state = TrainingState(Schedule.of(config.scheduler, data.plan.total_steps))
        return self.spec

    def setup(self, stage: str) -> None:
        spec, trainer = self.prepare_run(), self.trainer
        if stage == "fit" and not is_fast_dev_run(trainer):  # the whole plan is one epoch to Lightning
            trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = 1, spec.plan.total_steps

    def configure_model(self) -> None:
        if not hasattr(self, "model"):
            self.spec, notices = with_trained_rows(self.prepare_run())  # a callback may call this ahead of `setup`
            self.notify(*notices)
            if cause := self._load_and_check():
                self.notify(Notice("precision", f"This model runs in fp32, since fp16 {cause}."))
                del self.model
                gc.collect()  # lean layers tie a model into cycles
                self.spec = in_fp32(self.spec)
                self._load_and_check()
            self.notify(*self.model.notices, *self.execution.notices)
        if self.spec.strategy == "ddp" and self.trainer.state.fn == "fit":
            # DDP takes over gradients that exist when it makes its buckets. Later ones would be a second set.
            self._fill_missing_gradients()

    def _load_and_check(self) -> str | None:
        """Returns what is wrong with fp16, if `auto` picked that and it will not do."""
        is_on_trial = self.config.trainer.precision == "auto" and self.spec.precision == "16-mixed"
        self.model = build_model(self.spec)
        try:
            # The check sees the base weights on a resume too, so that it decides as it did the first time.
            check = partial(check_at_start, self.spec, self.model)
            self.spec, self.execution = self.ranks.on_all_ranks(check, long_timeout=False)
        except InputError:
            if not is_on_trial:
                raise
            return "failed the check"
        reshard(self.model)
        self.evidence = Evidence(self.spec, self.model)
        return "overflows on the data" if is_on_trial and not all(self.ranks.gather(self.evidence.is_finite)) else None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimizer = make_optimizer(self.model, self.spec.config.optimizer)
        is_fp16 = self.spec.precision == "16-mixed"
        self.scaler = torch.amp.GradScaler(self.ranks.device.type, init_scale=_FIRST_LOSS_SCALE, enabled=is_fp16)
        return self.optimizer

    def on_fit_start(self) -> None:
        if self.ranks.device.type == "cuda":  # Lightning lets DDP fill its buckets on another stream
            torch.cuda.synchronize(self.ranks.device)
        if self.scaler.is_enabled() and self.state.loss_scaler:
            self.scaler.load_state_dict(self.state.loss_scaler)

    def on_train_start(self) -> None:
        self._set_next_lr()
        self._agree_on_stopping()
        self.clock.lap()

    def training_step(self, batch: StepBatch) -> dict[str, Any]:
        number, strategy = batch.step.number, self.trainer.strategy
        # Ranks average their gradients, so this leaves the sum of all token losses over the step's supervised tokens.
        weight = len(batch.layout.ranks) / max(batch.layout.supervised_tokens, 1)

        losses = []
        with self.model.same_weights():
            for index, micro_batch in enumerate(batch.micro_batches):
                _seed_dropout(self.ranks.device, self.config.seed, number, self.ranks.rank, index)
                is_last, keep = index == len(batch.micro_batches) - 1, self.spec.settings.keep_gathered
                with gradient_sync(strategy, self.model, enabled=is_last, keep_gathered=keep):
                    loss = self.model(micro_batch)
                    self.manual_backward(self.scaler.scale(loss.total * weight))
                losses.append(loss._replace(total=loss.total.detach()))
        sums = {name: total([getattr(loss, name) for loss in losses]) for name in _SUMMED}
        sample_losses = [loss.sample_losses for loss in losses]
        result = self.last_step = collect(self.ranks, batch, sample_losses, grad_norm=self._clip_gradients(), **sums)

        learning_rate = float(self.optimizer.param_groups[0]["lr"])
        self._update(result)
        self.log_step(result.training_metrics(self.spec.data.train) | {"train/lr": learning_rate})
        return {"loss": torch.tensor(result.loss), "result": result}

    def on_train_batch_start(self, batch: StepBatch, batch_idx: int) -> None:
        # Lightning logs a metric again until it is replaced, but a step may lack a domain that the one before had.
        for name in self.last_step.metrics if self.last_step else ():
            for hook in ("training_step", "on_train_batch_end"):
                if (logged := self.trainer.fit_loop._results.get(f"{hook}.{name}")) is not None:
                    logged.has_reset = True

    def on_train_batch_end(self, outputs: Any, batch: StepBatch, batch_idx: int) -> None:
        self._set_next_lr()
        self._agree_on_stopping()
        if self.global_step == self.spec.plan.total_steps:
            self.trainer.val_check_batch = 1  # the last step is validated, whatever the interval

    def on_validation_start(self) -> None:
        self.clock.pause()

    def validation_step(self, batch: StepBatch) -> None:
        with self.model.same_weights():
            losses = [self.model(micro_batch, accuracy=True) for micro_batch in batch.micro_batches]
        correct = total([loss.correct for loss in losses])
        self._validated.append(collect(self.ranks, batch, [loss.sample_losses for loss in losses], correct=correct))

    def on_validation_batch_end(self, outputs: Any, batch: StepBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        """After the last batch, and not in `on_validation_epoch_end`, where callbacks come before the module."""
        trainer = self.trainer
        if batch_idx + 1 < (trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches)[0]:
            return
        reshard(self.model)
        results, self._validated = self._validated, []
        metrics = validation_metrics(results, self.spec.data.validation)
        self.log_step(metrics)
        # Lightning keeps a sanity check from the loggers. A complete one is the validation before training.
        if self.trainer.sanity_checking and self.trainer.num_sanity_val_steps == math.inf:
            for logger in self.loggers:
                logger.log_metrics(metrics, self.global_step)

    def on_validation_end(self) -> None:
        self.clock.resume()
        self._agree_on_stopping()

    def log_step(self, metrics: Mapping[str, float]) -> None:
        """`self.log` under the plan's step, in fp64 on the host: counts stay exact, and no GPU is waited for."""
        if self.last_step:
            self.last_step.metrics |= metrics
        for name, value in (*metrics.items(), ("step", self.global_step)):
            self.log(name, torch.tensor(value, dtype=torch.float64), prog_bar=name in IN_PROGRESS_BAR, batch_size=1)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Under DDP the gradients live in its buckets, and have to stay there. Lightning calls this too."""
        self.model.zero_grad(set_to_none=set_to_none and self.spec.strategy != "ddp")

    def state_to_save(self) -> TrainingState:
        """With the fp16 loss scale, which is read only now because that waits for the GPU."""
        return replace(self.state, loss_scaler=self.scaler.state_dict())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """For Lightning's own checkpoint files."""
        identity = run_identity(self.spec.config, self.spec.data, self.spec.plan)
        checkpoint["sft_app"] = {"identity": identity, "state": asdict(self.state_to_save())}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is None:
            raise InputError("SftModule has no weights before fit. Use trainer.fit(..., ckpt_path=FILE).")
        saved, spec = checkpoint["sft_app"], self.spec
        fix = "Restore these, or leave out ckpt_path."
        require_identity("ckpt_path", saved["identity"], run_identity(spec.config, spec.data, spec.plan), fix)
        self.state = TrainingState.from_json(saved["state"])
        self.state.schedule = self.state.schedule.resized(spec.plan.total_steps, completed=self.state.step)
        self.trainer.fit_loop.max_epochs = -1  # the saved run may have ended its one epoch

    def _update(self, result: StepResult) -> None:
        if result.targets.any() and result.is_finite:  # data.exclude can leave a step empty
            self.optimizers().step()  # type: ignore[union-attr]
            self.state.updates += 1
        else:  # Lightning counts only calls of the optimizer
            self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()
        self.scaler.update()
        self.state.step = result.step.number
        self.zero_grad()

    def _set_next_lr(self) -> None:
        """Ahead of the step, so that callbacks see the rate that it will use."""
        set_lr(self.optimizer, picked(self.spec.config.optimizer.lr) * self.state.schedule.factor(self.state.step + 1))

    def _agree_on_stopping(self) -> None:
        """A callback may set `should_stop` on one rank only, and the others would wait for it."""
        self.trainer.should_stop = any(self.ranks.gather(self.trainer.should_stop))

    def _fill_missing_gradients(self) -> list[torch.nn.Parameter]:
        trained = list(trained_parameters(self.model).values())
        for parameter in trained:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return trained

    def _clip_gradients(self) -> torch.Tensor:
        """Returns the norm before clipping."""
        # An optimizer skips a parameter with no gradient. Whether an unused one has None or zeros depends on the
        # strategy, and the update must not.
        trained = self._fill_missing_gradients()
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(trained, self.config.optimizer.max_grad_norm or math.inf)
        whole = norm.full_tensor() if isinstance(norm, DTensor) else norm
        return whole.to(self.ranks.device, non_blocking=True)  # offloaded gradients have theirs on the host


def _seed_dropout(device: torch.device, *position: int) -> None:
    """Random state is a function of the position in the run, so a checkpoint need not hold it."""
    # Not torch.manual_seed, which formats a stack trace for each kind of device that is not in use.
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(int(np.random.SeedSequence(position).generate_state(1, np.uint64)[0]))
