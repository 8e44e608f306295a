"""A Lightning `Trainer`, set up from the config."""

import os
from collections.abc import Sequence
from typing import Any

from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler

from sft_app.config import Config, slots
from sft_app.distributed.parallelism import choose_parallelism
from sft_app.distributed.placement import find_placement
from sft_app.distributed.ranks import device_of_rank, joined_ranks, visible_gpus
from sft_app.errors import InputError
from sft_app.lightning.callbacks.checkpointing import Checkpointing
from sft_app.lightning.callbacks.progress import make_progress_bar
from sft_app.lightning.callbacks.recorder import Recorder
from sft_app.lightning.callbacks.reporting import Reporting
from sft_app.lightning.loggers.csv_run import CsvRun
from sft_app.lightning.loggers.metrics_file import MetricsFile
from sft_app.lightning.loggers.mlflow_run import MlflowRun
from sft_app.lightning.loggers.tensorboard_run import TensorBoardRun
from sft_app.lightning.strategies import ModelPrecision, PlacedEnvironment, lightning_strategy
from sft_app.run.spec import choose_precision

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


def make_trainer(
    config: Config, *, callbacks: Sequence[Callback] = (), loggers: Sequence[Logger] = (), **arguments: Any
) -> Trainer:
    """The Trainer of the `train` command. It resumes from `run_dir`, saves there, and exports when the run ends.

    Args:
        config: From `load_config`.
        callbacks: Added to those of `config.callbacks`. Their `state_dict` is kept over a resume.
        loggers: Added to those of `config.logger` and `config.loggers`, and to `metrics.jsonl`.
        arguments: Further arguments of `lightning.Trainer`, such as `detect_anomaly`, for which the config has no key.
    """
    run_dir = config.run_folder
    added = [*_built("callbacks", config.callbacks, Callback), *callbacks]
    needs_bar = arguments.get("enable_progress_bar", True) and not any(isinstance(one, ProgressBar) for one in added)
    settings: dict[str, Any] = {
        **_hardware(config),
        "callbacks": [Recorder(), Checkpointing(), *([make_progress_bar()] if needs_bar else []), Reporting(), *added],
        "logger": [
            *(_shipped_logger(name, config) for name in config.logger.names),
            *_built("loggers", config.loggers, Logger),
            *loggers,
            MetricsFile(run_dir),
        ],
        "profiler": _profiler(config),
        "deterministic": config.trainer.deterministic or None,
        "default_root_dir": run_dir,
        "num_sanity_val_steps": -1,  # the validation before training
        "log_every_n_steps": 1,
        "use_distributed_sampler": False,
    }
    if taken := sorted(arguments.keys() & {*settings, "precision", "fast_dev_run", "barebones"}):
        raise InputError(f"make_trainer sets {', '.join(taken)} from the config. Use that, or a lightning.Trainer.")
    defaults: dict[str, Any] = {"max_epochs": -1, "enable_model_summary": False}
    # Without this, Lightning would add a ModelCheckpoint of its own.
    defaults["enable_checkpointing"] = any(isinstance(callback, Checkpoint) for callback in added)
    return Trainer(**defaults | settings | arguments)


def _shipped_logger(name: str, config: Config) -> Logger:
    if name == "wandb":
        from sft_app.lightning.loggers.wandb_run import WandbRun  # wandb is slow to import

        return WandbRun(config)
    if name == "tensorboard":
        return TensorBoardRun(config)
    return CsvRun(config) if name == "csv" else MlflowRun(config)


def _hardware(config: Config) -> dict[str, Any]:
    options, joined, gpus = config.trainer, joined_ranks(), visible_gpus(config.trainer)
    placement = joined.placement if joined else find_placement(options, os.environ, gpus=gpus)
    devices = [device_of_rank(local_rank, gpus) for local_rank in range(placement.ranks_per_node)]
    kind = choose_parallelism(options, placement.world_size)
    # A script with several devices and no launcher is run again for each rank, by Lightning.
    is_to_launch = not joined and placement.launcher == "self" and placement.world_size > 1
    return {
        "accelerator": devices[0].type,
        "devices": 1,  # the strategy has the real ones, and under srun a rank may see only its own GPU
        "num_nodes": placement.nodes,
        "strategy": lightning_strategy(kind, options, devices),
        "plugins": [
            LightningEnvironment() if is_to_launch else PlacedEnvironment(placement),
            ModelPrecision(choose_precision(options.precision, kind, devices[0].type)),
        ],
    }


def _built(key: str, named: dict[str, Any], kind: type) -> list[Any]:
    """An entry that is set to null is left out."""
    built = {name: slots.build(f"{key}.{name}", slot) for name, slot in named.items() if slot is not None}
    for name, value in built.items():
        if not isinstance(value, kind):
            raise InputError(
                f"{key}.{name} is a {type(value).__name__}, and no lightning.pytorch {kind.__name__}. Name one that "
                "is; those of the pytorch_lightning package do not mix with it."
            )
    return list(built.values())


def _profiler(config: Config) -> Profiler | None:
    name = config.trainer.profiler
    return _PROFILERS[name](dirpath=config.run_folder, filename="profiler") if name else None
