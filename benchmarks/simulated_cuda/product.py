"""The one place that builds sft_app's own objects on the simulated device. Call these under `fake_tensors()`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy
from numpy.typing import NDArray
from torch._subclasses.fake_tensor import unset_fake_temporarily

from benchmarks.simulated_cuda.device import DEVICE, move_to_device
from sft_app.autotune.job import Settings
from sft_app.config import Config
from sft_app.config.model import ModelConfig
from sft_app.distributed.mesh import ParallelDims
from sft_app.distributed.parallelism import Parallelism, choose_parallelism, make_parallelism
from sft_app.distributed.placement import Placement
from sft_app.distributed.ranks import Ranks
from sft_app.lightning import strategies
from sft_app.lightning.module import SftModule
from sft_app.model.base_distributions import BaseDistributions, Recorded
from sft_app.model.batch import PackedBatch
from sft_app.model.distillation import Distillation, HiddenStates
from sft_app.model.head import LogitTransform
from sft_app.model.losses.objective import Objective
from sft_app.model.packed_lm import PackedLM
from sft_app.model.precision import compute_dtype
from sft_app.model.replay import WithReplay
from sft_app.model.traits import setting
from sft_app.model.weights.teacher import load_teacher
from sft_app.model.weights.trainable import Vocabulary, trainable_model
from sft_app.packing.arrays import Ints
from sft_app.packing.assemble import assemble
from sft_app.packing.layout import LayoutOptions, lay_out
from sft_app.packing.step import FILLER, Step
from sft_app.run.batches import StepBatch
from sft_app.run.optim import trained_parameters
from sft_app.run.spec import RunSpec

T = TypeVar("T")


class _OnlyRank(Ranks):
    """The other ranks do not exist, so they have no samples and report nothing."""

    def gather(self, value: T, **_: Any) -> list[T]:
        return [value]


@dataclass(frozen=True)
class Samples:
    """Token ids, of which the second half is supervised."""

    rows: Sequence[Ints]

    def tokens(self, index: int) -> Ints:
        return self.rows[index]

    def loss_mask(self, index: int) -> NDArray[np.bool_]:
        return np.arange(len(self.rows[index])) >= len(self.rows[index]) // 2

    def sample_id(self, index: int) -> str:
        return str(index)


def build_ranks(world_size: int) -> Ranks:
    return _OnlyRank(Placement("torchrun", ranks_per_node=world_size), DEVICE)


def empty_model(config: Config) -> Any:
    """From the config.json in `model.name` alone."""
    with unset_fake_temporarily():
        return trainable_model(config, Vocabulary(), compute_dtype(config.trainer.precision), empty=True)


def build_model(config: Config, parallelism: Parallelism) -> PackedLM:
    objective = None
    if config.teacher:
        with unset_fake_temporarily():
            base = load_teacher(config, compute_dtype(config.trainer.precision), empty=True)
        objective = Distillation(_placed(base, config.teacher, HiddenStates(), parallelism), config.distill)
    return _placed(empty_model(config), config.model, objective, parallelism)


def _placed(base: Any, options: ModelConfig, objective: Objective | None, parallelism: Parallelism) -> PackedLM:
    precision = parallelism.config.trainer.precision
    with unset_fake_temporarily():
        model = PackedLM(base, options, precision=precision, device_type=DEVICE.type, objective=objective)
    # A run fits this once, to values that the model returns. Fake tensors have none.
    model._transform = LogitTransform(cap=setting(model.text_config, "final_logit_softcapping"))
    move_to_device(model)
    meshes = {name: _with_real_tensors(getattr(ParallelDims, name)) for name in ("build_mesh", "build_expert_mesh")}
    with mock.patch.multiple(ParallelDims, **meshes), mock.patch("sft_app.distributed.parallelism.check_exchange"):
        parallelism.wrap(model)
    model.switch.use(replace(model.path, patches=(*model.path.patches, *model.switch.asked_for)))
    return model


def build_module(config: Config, ranks: Ranks, *, steps: int, keep_gathered: bool = False) -> SftModule:
    """Its model and its batches are given, since loading, the check and the metrics all read values."""
    module, strategy = SftModule(config), choose_parallelism(config.trainer, ranks.world_size).name
    parallelism = make_parallelism(config, ranks, strategy, config.trainer.least_expert_parallel)
    unread: tuple[Any, Any, Any] = None, None, SimpleNamespace(total_steps=steps)
    settings, run = Settings(parallelism.name, config.tokens_per_micro_batch, keep_gathered=keep_gathered), module.run
    run.prepare(RunSpec(config, *unread, ranks, config.trainer.precision, unread[0], settings, parallelism))
    module.model = run.model = build_model(config, parallelism)
    run.trained = list(trained_parameters(run.model))
    parallelism.keep_gathered(run.model, keep_gathered)
    run.model.switch.use(replace(run.model.path, offloads=config.model.offload_activations is True))
    return module


def replay_last_sample(model: PackedLM, samples: Samples) -> None:
    """With made-up distributions, since recording them reads values."""
    last = len(samples.rows) - 1
    count = int(samples.loss_mask(last).sum())
    base = BaseDistributions({samples.sample_id(last): count})
    base.fill([Recorded(np.arange(count), np.zeros((count, 8), np.int32), np.zeros((count, 9), np.float32))])
    model.set_objective(WithReplay(model.objective, base))


def build_batch(number: int, samples: Samples, options: LayoutOptions) -> StepBatch:
    """A step of all the samples, on the device. A filler follows its micro-batches."""
    lengths = np.array([len(row) for row in samples.rows])
    step = replace(Step.of(np.arange(len(lengths)), lengths), number=number)
    layout = lay_out(step, samples, options)
    layout = replace(layout, ranks=[[*layout.micro_batches, FILLER]])
    packs = [assemble(micro_batch, step, samples, pad_id=0) for micro_batch in layout.micro_batches]
    targets = np.concatenate([np.bincount(pack.target_samples, minlength=len(pack.sample_ids)) for pack in packs])
    return StepBatch(step, layout, [PackedBatch.from_arrays(pack).to(DEVICE) for pack in packs], targets)


def fit(module: SftModule, batches: Sequence[StepBatch], callbacks: list[Callback]) -> None:
    """Lightning's loop, with the run's own strategy."""
    run, spec, ranks = module.run, module.run.spec, module.run.spec.ranks
    devices = [DEVICE] * ranks.world_size
    trainer = Trainer(
        strategy=strategies.lightning_strategy(type(spec.parallelism), module.config.trainer, devices),
        plugins=[strategies.PlacedEnvironment(ranks.placement), strategies.ModelPrecision(spec.precision)],
        accelerator=DEVICE.type,
        devices=1,
        max_epochs=1,
        callbacks=callbacks,
        barebones=True,
        use_distributed_sampler=False,
    )
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_comm_hook = _all_reduce
    with (
        mock.patch.object(module, "setup", lambda stage: None),
        mock.patch.object(run, "train", lambda *arguments: run.step(*arguments)),
        mock.patch("sft_app.run.run.peak_flops"),
        # All is on the device already, and `Module.to` fails on fake tensors.
        mock.patch.object(module, "_apply", lambda *_: module),
        mock.patch.object(module, "transfer_batch_to_device", lambda batch, *_: batch),
        # These two read what other ranks send, before the first step.
        mock.patch.object(trainer.strategy, "broadcast", lambda value, *_: value),
        mock.patch("torch.nn.parallel.distributed._verify_param_shape_across_processes"),
    ):
        trainer.fit(module, train_dataloaders=iter(batches))


def validate(module: SftModule, batch: StepBatch) -> None:
    module.run.validate(batch)


def _all_reduce(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP takes each bucket back from a future, which the fake group leaves empty."""
    dist.all_reduce(bucket.buffer())
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def _with_real_tensors(build: Any) -> Any:
    """A mesh reads its table of ranks, so that has to be real."""

    def built(*args: Any) -> Any:
        with unset_fake_temporarily(), mock.patch.object(torch.cuda, "is_initialized", lambda: True):
            return build(*args)

    return built
