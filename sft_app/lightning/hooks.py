"""What an `SftModule` does in each of Lightning's hooks.

People override a hook without calling `super()`. So this work is not in methods of the module: it follows whatever the
module's own hook does.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial, update_wrapper
from typing import Any

import torch
from lightning.pytorch import LightningModule

from sft_app.checkpoint.identity import require_identity, run_identity
from sft_app.checkpoint.state import TrainingState
from sft_app.distributed.hardware import hardware_notices
from sft_app.distributed.parallelism import DDP, PARALLELISMS
from sft_app.errors import InputError
from sft_app.lightning import trainer_settings
from sft_app.lightning.callback_checks import check_callbacks, refuse_what_reads_weights
from sft_app.lightning.datamodule import SftDataModule
from sft_app.lightning.ema import EMA
from sft_app.lightning.optimizers import start_optimizing
from sft_app.lightning.overrides import refuse_unsupported_overrides, require_step_taken
from sft_app.lightning.strategies import parallelism_of, ranks_of, switch_to_sharding
from sft_app.run.health import raise_if_too_many_skips
from sft_app.run.optim import trained_parameters
from sft_app.run.run import Run
from sft_app.run.spec import make_spec

IN_PROGRESS_BAR = ("train/loss", "train/grad_norm", "train/lr", "val/loss", "throughput/effective_tokens_per_s")


def attach_hooks(module: LightningModule) -> None:
    refuse_unsupported_overrides(module)
    hooks = _Hooks(module)
    for name in (name for name in vars(_Hooks) if not name.startswith("_")):
        theirs = getattr(module, name)  # Lightning reads its signature, through the wrapper
        setattr(module, name, update_wrapper(partial(_call_both, theirs, getattr(hooks, name)), theirs))


def _call_both(theirs: Callable[..., Any], ours: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return ours(theirs(*args, **kwargs), *args, **kwargs)


def prepare_run(module: Any) -> Run:
    """Makes all checks that need no weights, once for each stage. A callback's `setup` may call it first."""
    run: Run = module.run
    trainer, data, is_used = module.trainer, module.trainer.datamodule, hasattr(run, "model")
    if not isinstance(data, SftDataModule):
        raise InputError("SftModule needs its steps planned. Pass datamodule=sft_app.SftDataModule(config).")
    if not hasattr(data, "plan"):
        raise InputError(f"{type(data).__name__}.setup has to call super().setup(stage), which plans the steps.")
    if hasattr(run, "spec") and run.spec.plan is data.plan:
        return run
    if is_used and trainer.state.fn == "fit":
        raise InputError("This SftModule has been used. Make a new one, and a new Trainer, for each fit.")
    ranks, asked = ranks_of(trainer), parallelism_of(trainer)
    config = data.resolve(module.config, ranks)
    kind = PARALLELISMS[run.spec.settings.strategy] if is_used and asked.is_auto else asked
    spec, notices = make_spec(config, data.data, data.plan, ranks, kind, str(trainer.precision))
    ema_decay = next((callback.decay for callback in trainer.callbacks if isinstance(callback, EMA)), None)
    if not kind.holds_fp32_weights:
        refuse_what_reads_weights(module, trainer.callbacks, kind.name)
    run.prepare(replace(spec, automatic=data.automatic, ema_decay=ema_decay))
    if asked.is_auto and spec.parallelism.is_sharded:
        switch_to_sharding(trainer, PARALLELISMS[spec.settings.strategy])
    # With a GPU at hand, the CPU was asked for: by the config, or by a plain Trainer.
    cpu_is_chosen = config.trainer.accelerator == "cpu" or torch.cuda.is_available()
    run.notify(*hardware_notices(ranks, cpu_is_chosen=cpu_is_chosen), *notices)
    run.notify(*trainer_settings.unused_settings(trainer, config))
    trainer_settings.set_loop_limits(trainer, spec)
    check_callbacks(
        trainer.callbacks, validates=bool(trainer.limit_val_batches), is_sharded=spec.parallelism.is_sharded
    )
    return run


def log_metrics(module: LightningModule, metrics: Mapping[str, float]) -> None:
    """Logs under the plan's step, in fp64 on the host: counts stay exact, and no GPU is waited for."""
    for name, value in (*metrics.items(), ("step", module.global_step)):
        module.log(name, torch.tensor(value, dtype=torch.float64), prog_bar=name in IN_PROGRESS_BAR, batch_size=1)


class _Hooks:
    """Each public method follows the module's hook of its name, and gets that hook's result and arguments."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._run: Run = module.run

    def configure_callbacks(self, callbacks: Any) -> Any:
        """Lightning calls this first, so it is where the Trainer is checked."""
        if self._module.automatic_optimization:
            raise InputError("SftModule runs the optimizer itself. Leave automatic_optimization at False.")
        trainer_settings.check_trainer(self._module.trainer, self._module.config.trainer)
        return callbacks

    def setup(self, _: None, stage: str) -> None:
        prepare_run(self._module)

    def configure_model(self, _: None) -> None:
        module, run = self._module, self._run
        if getattr(module, "model", None) is None:
            prepare_run(module).build()
            module.model = run.model
        if module.model is not getattr(run, "model", None) or list(trained_parameters(run.model)) != run.trained:
            raise InputError(
                f"{type(module).__name__}.configure_model may neither replace self.model nor change which weights are "
                "trained, since the check and the export would not follow. Use model.name, model.freeze and lora."
            ).as_collective()
        if module.trainer.state.fn == "fit":
            run.spec.parallelism.prepare_gradients(run.model)

    def configure_optimizers(self, configured: Any) -> Any:
        return start_optimizing(self._module, configured)

    def on_fit_start(self, _: None) -> None:
        spec, trainer = self._run.spec, self._module.trainer
        if trainer.ckpt_path:
            trainer.fit_loop.max_epochs = -1  # Lightning may have counted the saved run's epoch as over
        if isinstance(spec.parallelism, DDP):
            spec.parallelism.no_sync = trainer.strategy.block_backward_sync
        if spec.ranks.device.type == "cuda":  # Lightning lets DDP fill its buckets on another stream
            torch.cuda.synchronize(spec.ranks.device)

    def on_train_start(self, _: None) -> None:
        self._validation_interval = self._module.trainer.val_check_batch
        self._run.step.rate.start()
        self._agree_on_stopping()
        self._run.clock.lap()

    def on_train_batch_start(self, returned: int | None, *_: Any, **__: Any) -> None:
        if returned == -1:
            raise InputError("on_train_batch_start cannot skip steps of the plan. Set trainer.should_stop to end it.")
        raise_if_too_many_skips(self._run.state)

    def training_step(self, outputs: Any, batch: object, *_: Any, **__: Any) -> Any:
        require_step_taken(self._module, batch, outputs)
        return outputs

    def on_train_batch_end(self, _: None, outputs: Any, batch: object, batch_idx: int) -> None:
        self._agree_on_stopping()
        spec, state = self._run.spec, self._run.state
        # The last step is validated, whatever the interval.
        is_due = state.step in (state.schedule.total_steps, spec.config.trainer.stop_at_step)
        if epochs := spec.config.trainer.val_every_epochs:
            is_due |= state.step in spec.plan.epoch_ends(epochs)
        self._module.trainer.val_check_batch = 1 if is_due else self._validation_interval

    def on_train_end(self, _: None) -> None:
        raise_if_too_many_skips(self._run.state)

    def on_validation_start(self, _: None) -> None:
        self._run.begin_validation()

    def on_validation_batch_end(self, _: None, outputs: Any, batch: object, batch_idx: int, *__: int) -> None:
        """Logs after the last batch, and not in `on_validation_epoch_end`, where callbacks come before the module."""
        trainer = self._module.trainer
        if len(self._run.validation_results) != batch_idx + 1:
            name = type(self._module).__name__
            raise InputError(f"{name}.validation_step has to call super().validation_step(batch, batch_idx), once.")
        if batch_idx + 1 < (trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches)[0]:
            return
        metrics = self._run.end_validation()
        log_metrics(self._module, metrics)
        # Lightning keeps a sanity check from the loggers. A complete one is the validation before training.
        if trainer.sanity_checking and trainer.num_sanity_val_steps == math.inf:
            for logger in trainer.loggers:
                logger.log_metrics(metrics, trainer.global_step)

    def on_validation_epoch_end(self, _: None) -> None:
        trainer = self._module.trainer
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._run.step.rate.after_validation(trainer.callback_metrics)

    def on_validation_end(self, _: None) -> None:
        self._run.clock.resume()
        self._agree_on_stopping()

    def on_save_checkpoint(self, _: None, checkpoint: dict[str, Any]) -> None:
        """For Lightning's own `.ckpt` files."""
        run, spec = self._run, self._run.spec
        if run.average and run.average.is_in_model:
            raise InputError("The model holds its average now. Save outside for_inference, and after a validation.")
        checkpoint["sft_app"] = {
            "identity": run_identity(spec.config, spec.data, spec.plan),
            "state": asdict(run.state_to_save()),
            "average": run.average.tensors if run.average else None,
        }

    def on_load_checkpoint(self, _: None, checkpoint: dict[str, Any]) -> None:
        run, spec, saved = self._run, self._run.spec, checkpoint["sft_app"]
        fix = "Restore these, or leave out ckpt_path."
        require_identity("ckpt_path", saved["identity"], run_identity(spec.config, spec.data, spec.plan), fix)
        run.state = TrainingState.from_json(saved["state"])
        run.state.schedule = run.state.schedule.resized(spec.plan.total_steps, completed=run.state.step)
        weights = {name.removeprefix("model.model."): weight for name, weight in checkpoint["state_dict"].items()}
        average = saved.get("average") or {}
        if run.average:
            for name, tensor in run.average.tensors.items():
                tensor.copy_(average.get(name, weights[name]))
        elif self._module.trainer.state.fn != "fit":  # the average is the model that was validated
            for name, tensor in average.items():
                weights[name].copy_(tensor)

    def _agree_on_stopping(self) -> None:
        """A callback may set `should_stop` on one rank only, and the others would wait for it."""
        trainer = self._module.trainer
        trainer.should_stop = any(self._run.spec.ranks.gather(trainer.should_stop))
