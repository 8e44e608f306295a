"""Reconciles a Lightning `Trainer` with the config. A setting is honoured, or refused with the fix: never ignored."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from operator import attrgetter

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from sft_app.config import Config
from sft_app.config.fields import picked
from sft_app.config.training import TrainerConfig
from sft_app.distributed.parallelism import PARALLELISMS
from sft_app.errors import InputError
from sft_app.lightning import internals
from sft_app.lightning.loggers.metrics_file import MetricsFile
from sft_app.lightning.strategies import (
    DDP_OPTIONS,
    AutoStrategy,
    ModelPrecision,
    ShardedStrategy,
    ZeroStrategy,
    parallelism_of,
)
from sft_app.notices import Notice, warning
from sft_app.run.spec import RunSpec

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
# What Lightning makes of `max_epochs` when it is not given.
_NO_EPOCH_LIMIT = (None, -1, 1000)
_MAKE_TRAINER = "sft_app.make_trainer(config)"


def check_trainer(trainer: Trainer, options: TrainerConfig) -> None:
    """Refuses what the module cannot honour, and gives the Trainer what it leaves to the config."""
    internals.require_names(trainer)
    if problems := [*_loop_problems(trainer, options), *_hardware_problems(trainer, options)]:
        raise InputError("\n".join(problems))
    trainer.strategy.precision_plugin = ModelPrecision(str(trainer.precision))
    # Lightning would make the GPU torch's default device in `configure_model`, where the weights are read on the host.
    trainer.strategy.tensor_init_context = nullcontext  # type: ignore[assignment]
    if isinstance(trainer.strategy, DDPStrategy):
        arguments = internals.ddp_arguments(trainer.strategy)
        arguments.update(DDP_OPTIONS | arguments)
    if not is_fast_dev_run(trainer):
        trainer.check_val_every_n_epoch = None  # an interval then counts steps, and may exceed the run


def set_loop_limits(trainer: Trainer, spec: RunSpec) -> None:
    if not (len(spec.data.validation) or spec.data.val_sets):
        trainer.limit_val_batches = 0
    if is_fast_dev_run(trainer):
        return
    if not _has_own_interval(trainer):
        trainer.val_check_interval = picked(spec.config.trainer.val_every_steps) or 1.0
    if trainer.state.fn == "fit":
        # The whole plan is one epoch to Lightning, which `max_steps` ends. A scheduler may be sized by `max_epochs`.
        trainer.fit_loop.epoch_loop.max_steps = spec.plan.total_steps
        trainer.fit_loop.max_epochs = math.ceil(spec.plan.epochs_through(spec.plan.total_steps))


def is_fast_dev_run(trainer: Trainer) -> bool:
    return bool(vars(trainer)["fast_dev_run"])


def with_run_length(config: Config, trainer: Trainer) -> Config:
    """The plan and the learning rate depend on the run's length, so the Trainer's limits become the config's."""
    if is_fast_dev_run(trainer):
        return config
    steps = None if trainer.max_steps == -1 else trainer.max_steps
    epochs = None if trainer.max_epochs in _NO_EPOCH_LIMIT else trainer.max_epochs
    options = config.trainer
    for argument, given, key in (("max_steps", steps, "max_steps"), ("max_epochs", epochs, "epochs")):
        if given is None:
            continue
        if given < 1 or getattr(options, key) not in (None, "auto", given):
            raise InputError(
                f"Trainer({argument}={given}) cannot be planned with trainer.{key}={getattr(options, key)}. "
                "Give the run's length, of 1 or more, in one of the two places."
            )
        options = replace(options, **{key: given})  # type: ignore[arg-type]
    return replace(config, trainer=options)


def unused_settings(trainer: Trainer, config: Config) -> Iterator[Notice]:
    if any(isinstance(logger, MetricsFile) for logger in trainer.loggers):  # which only make_trainer adds
        return
    deciding = ("callbacks", "checkpoint.resume_from", "trainer.stop_at_step")  # these would change the result
    if key := next((key for key in deciding if attrgetter(key)(config)), None):
        raise InputError(f"A plain Trainer does not read the config's {key}. Use {_MAKE_TRAINER}.").as_collective()
    read = {key: attrgetter(key) for key in ("loggers", "logger.name", "checkpoint", "trainer.profiler")}
    if keys := [key for key, value in read.items() if value(config) not in (value(Config()), "none")]:
        yield warning(
            "no_effect", f"A plain Trainer does not read the config's {', '.join(keys)}. Use {_MAKE_TRAINER}."
        )


def _has_own_interval(trainer: Trainer) -> bool:
    return isinstance(trainer.val_check_interval, int) or trainer.val_check_interval != 1.0


def _loop_problems(trainer: Trainer, options: TrainerConfig) -> Iterator[str]:
    limits_batches = isinstance(trainer.limit_train_batches, int) or trainer.limit_train_batches != 1.0
    by_time = internals.validates_by_the_clock(trainer)
    is_second_interval = (
        not by_time
        and _has_own_interval(trainer)
        and options.val_every_steps not in (TrainerConfig.val_every_steps, trainer.val_check_interval)
    )
    refused = (
        (trainer.accumulate_grad_batches != 1, "accumulate_grad_batches", "batch.tokens_per_step"),
        (trainer.gradient_clip_val or trainer.gradient_clip_algorithm, "gradient_clip_val", "optimizer.max_grad_norm"),
        (vars(trainer)["overfit_batches"], "overfit_batches", "trainer.epochs, on a small data set"),
        (limits_batches and not is_fast_dev_run(trainer), "limit_train_batches", "trainer.max_steps"),
        (trainer.min_epochs or trainer.min_steps, "min_epochs or min_steps", "the patience of what stops the run"),
        (trainer.check_val_every_n_epoch not in (1, None), "check_val_every_n_epoch", "trainer.val_every_epochs"),
        (by_time or is_second_interval, "val_check_interval", "trainer.val_every_steps"),
    )
    for is_set, argument, instead in refused:
        if is_set:
            yield f"SftModule cannot honour Trainer({argument}). Leave it out, and set {instead}."


def _hardware_problems(trainer: Trainer, options: TrainerConfig) -> Iterator[str]:
    strategy, plugin, precision = trainer.strategy, trainer.precision_plugin, trainer.precision
    device = strategy.root_device.type
    if device not in ("cpu", "cuda"):
        yield f"SftModule runs on CUDA or the CPU, and this Trainer uses {device}. Use Trainer(accelerator='cpu')."
    elif options.accelerator != "auto" and (options.accelerator == "cpu") != (device == "cpu"):
        yield f"The Trainer runs on {device}, and trainer.accelerator={options.accelerator}. Make them agree."

    is_plain_ddp = (
        isinstance(strategy, DDPStrategy)
        and type(strategy) in (DDPStrategy, AutoStrategy)
        and internals.reruns_the_script(strategy)
    )
    sharding = {".cpu_offload": options.cpu_offload, "=deepspeed": options.deepspeed_stage}
    sharding[".expert_parallel"] = options.least_expert_parallel > 1
    asked = [key for key, is_set in sharding.items() if is_set]
    if not (is_plain_ddp or type(strategy) in (SingleDeviceStrategy, ShardedStrategy, ZeroStrategy)):
        yield (
            f"SftModule is not tested under this {type(strategy).__name__}. Use Trainer(strategy='auto') or 'ddp' in "
            f"a script, or trainer=fsdp or trainer=deepspeed with {_MAKE_TRAINER}."
        )
    elif isinstance(strategy, DDPStrategy) and internals.ddp_arguments(strategy).get("static_graph"):
        yield "DDP's static_graph does not allow a step of several micro-batches. Leave it out."
    elif asked and not parallelism_of(trainer).is_sharded:
        yield f"trainer{asked[0]} needs {_MAKE_TRAINER}. Use that, or leave the key out."
    elif PARALLELISMS[options.strategy].is_sharded and is_plain_ddp and trainer.world_size > 1:
        yield f"trainer={options.strategy} needs {_MAKE_TRAINER}, and this Trainer uses DDP. Or set trainer=ddp."
    for key, found in (("devices", trainer.world_size // trainer.num_nodes), ("num_nodes", trainer.num_nodes)):
        if (given := getattr(options, key)) not in (None, found):
            yield f"The Trainer has {key}={found}, and the config has trainer.{key}={given}. Make them agree."

    if type(plugin) not in (Precision, MixedPrecision, ModelPrecision) or precision not in _PRECISIONS:
        yield f"SftModule keeps fp32 weights, and cannot use {precision}. Use one of: {', '.join(_PRECISIONS)}."
    elif options.precision not in ("auto", precision):
        yield (
            f"The Trainer's precision is {precision}, and trainer.precision={options.precision}. "
            f"Use Trainer(precision='{options.precision}'), or trainer.precision=auto."
        )
    elif (scaler := getattr(plugin, "scaler", None)) and scaler.state_dict() != type(scaler)(device).state_dict():
        yield "SftModule scales an fp16 loss itself. Use Trainer(precision='16-mixed'), with no scaler of your own."
    if options.deterministic and not torch.are_deterministic_algorithms_enabled():
        yield "trainer.deterministic=true needs Trainer(deterministic=True)."
