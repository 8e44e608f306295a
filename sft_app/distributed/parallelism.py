"""One class for each way to spread a run over ranks. The rest of the package calls it, and never tests its name."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from sft_app.config import Config
from sft_app.config.training import TrainerConfig
from sft_app.distributed import expert_parallel, fsdp
from sft_app.distributed.loading import LoadWeights, fill_from_rank_zero
from sft_app.distributed.mesh import EXPERT, ParallelDims
from sft_app.distributed.ranks import Ranks, open_group_of_one
from sft_app.distributed.zero import Zero, allocate, import_deepspeed
from sft_app.distributed.zero_checkpoints import ShardedCopy
from sft_app.errors import InputError, RunError
from sft_app.model.checks.exchange import check_exchange
from sft_app.model.gradient_norm import by_mesh, total_norm
from sft_app.model.packed_lm import PackedLM
from sft_app.model.traits import expert_counts
from sft_app.model.weights.experts import expert_blocks

MakeOptimizer = Callable[[], Optimizer]


class Parallelism:
    """Training on one device, and the base of the other strategies. Every rank has to make the same calls."""

    name: ClassVar[str] = "single"
    is_replicated: ClassVar[bool] = False  # the Trainer wraps the model in DistributedDataParallel
    is_sharded: ClassVar[bool] = False  # no rank holds all the weights, and an fp16 loss cannot be scaled
    is_auto: ClassVar[bool] = False  # the memory estimate picks another class in its place
    holds_fp32_weights: ClassVar[bool] = True  # the model's parameters are those that the optimizer updates
    optimizer: Optimizer | None = None  # from `place` on, if an engine owns it and the gradients

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self.config, self.ranks = config, ranks
        self.dims = ParallelDims.of(config.trainer, self.name, ranks.placement)

    def require_usable(self, model: Any) -> None:
        """Refuses what this strategy cannot train. `model` is that of transformers, with no weights."""

    def wrap(self, model: PackedLM) -> None:
        if self.dims.context > 1:
            self._build_mesh(model)

    def place(self, model: PackedLM, load: LoadWeights, make_optimizer: MakeOptimizer | None = None) -> None:
        """Puts the weights where they are trained. A sharded model has none so far, and gets them from `load`.

        A model that is not trained, such as a teacher, has no `make_optimizer`.
        """
        model.to(self.ranks.device)

    def prepare_gradients(self, model: PackedLM) -> None:
        """Runs before the Trainer wraps the model."""

    def keep_gathered(self, model: PackedLM, keep: bool) -> None:
        """Sets whether each layer's weights stay whole from its forward pass to its backward pass."""

    def backward_pass(self, model: PackedLM, *, is_last: bool, keep_gathered: bool) -> AbstractContextManager[None]:
        """Wraps a micro-batch's backward pass. Gradients are all-reduced only in a step's last one."""
        return nullcontext()

    def trial_pass(self, model: PackedLM, *, keep_gathered: bool) -> AbstractContextManager[None]:
        """Wraps a pass of the memory trial, which has to hold as much as a step's first micro-batch does."""
        return nullcontext()

    def clip_gradients(self, weights: list[nn.Parameter], max_norm: float | None) -> Tensor:
        """Returns the norm over all ranks, before clipping."""
        norm = total_norm(weight.grad for weight in weights if weight.grad is not None)
        for group in by_mesh(weights):
            torch.nn.utils.clip_grads_with_norm_(group, max_norm or math.inf, norm)
        return norm.to(self.ranks.device, non_blocking=True)  # offloaded gradients have theirs on the host

    def zero_grad(self, model: PackedLM) -> None:
        model.zero_grad()

    def release_weights(self, model: PackedLM) -> None:
        """Frees the gathered weights, which a forward pass with no backward pass leaves in place of the shards."""

    def saved_model(self, model: nn.Module) -> nn.Module:
        """The trained weights as a checkpoint holds them."""
        return model

    def saved_optimizer(self, saved_model: Any, optimizer: Optimizer) -> Optimizer:
        """The optimizer's state as a checkpoint holds it."""
        return optimizer

    def take_loaded(self, saved_model: Any, saved_optimizer: Optimizer) -> None:
        """Runs once a checkpoint has been loaded into the results of the two methods above."""

    def _build_mesh(self, model: PackedLM) -> DeviceMesh:
        mesh, model.context_group = self.dims.build_mesh(self.ranks.device.type, self.config.trainer.timeout_minutes)
        return mesh


class DDP(Parallelism):
    name = "ddp"
    is_replicated = True
    no_sync: Callable[[], AbstractContextManager[None]]  # DistributedDataParallel's, once the Trainer has made it

    def prepare_gradients(self, model: PackedLM) -> None:
        """DDP moves existing gradients into its buckets as it makes them. Later ones would be a second copy."""
        fill_missing_gradients(model)

    def backward_pass(self, model: PackedLM, *, is_last: bool, keep_gathered: bool) -> AbstractContextManager[None]:
        return nullcontext() if is_last else self.no_sync()

    def zero_grad(self, model: PackedLM) -> None:
        """The gradients live in DDP's buckets, and have to stay there."""
        model.zero_grad(set_to_none=False)


class Auto(DDP):
    """`trainer=auto` on several ranks, until the model and the data are known."""

    name = "auto"
    is_auto = True


class FSDP(Parallelism):
    name = "fsdp"
    is_sharded = True

    def wrap(self, model: PackedLM) -> None:
        open_group_of_one(self.ranks.world_size, self.ranks.device)
        fsdp.shard(model, self._build_mesh(model), self.config)

    def place(self, model: PackedLM, load: LoadWeights, make_optimizer: MakeOptimizer | None = None) -> None:
        fsdp.allocate(model, self.ranks.device, offload=self.config.trainer.cpu_offload)
        fill_from_rank_zero(model.model, load, self.ranks, self._receive)

    def keep_gathered(self, model: PackedLM, keep: bool) -> None:
        for layer in model.model.modules():
            if isinstance(layer, FSDPModule):
                layer.set_reshard_after_forward(not keep, recurse=False)

    @contextmanager
    def backward_pass(self, model: Any, *, is_last: bool, keep_gathered: bool) -> Iterator[None]:
        """Each micro-batch is still reduce-scattered, since skipping that would hold unsharded gradients."""
        model.set_requires_all_reduce(is_last)
        model.set_reshard_after_backward(is_last or not keep_gathered)
        yield

    @contextmanager
    def trial_pass(self, model: Any, *, keep_gathered: bool) -> Iterator[None]:
        model.set_reshard_after_backward(not keep_gathered)
        try:
            yield
        finally:
            model.set_reshard_after_backward(True)
        self.release_weights(model)

    def release_weights(self, model: PackedLM) -> None:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _receive(self, target: Tensor, whole: Tensor | None) -> None:
        fsdp.receive_shard(self.ranks.device, target, whole)


class HSDP(FSDP):
    """Shards within groups of ranks, and replicates across them."""

    name = "hsdp"


class ExpertParallel(FSDP):
    """FSDP or HSDP, with each layer's experts spread over `ways` ranks."""

    def __init__(self, config: Config, ranks: Ranks, strategy: str, ways: int) -> None:
        super().__init__(config, ranks)
        self.dims, self.ways = ParallelDims.of(config.trainer, strategy, ranks.placement), ways

    def wrap(self, model: PackedLM) -> None:
        # A teacher may have no experts, or a number that cannot be spread. It is then sharded as under FSDP.
        if not expert_parallel.spreading_obstacle(self.config, model.model, self.ways, self.dims.shard):
            mesh = self.dims.build_expert_mesh(self.ways, self.ranks.device.type, self.config.trainer.timeout_minutes)
            for check in self.ranks.gather(check_exchange(mesh.get_group(EXPERT), self.ranks.device)):
                if not check.passed:
                    raise RunError(f"The {check.complaint} Set trainer.expert_parallel=1.").as_collective()
            expert_parallel.spread(model, mesh, self.config)
        super().wrap(model)

    def clip_gradients(self, weights: list[nn.Parameter], max_norm: float | None) -> Tensor:
        """An expert's gradient is a sum over the tokens of `ways` ranks, and has to become their mean."""
        for weight in filter(expert_parallel.is_spread, weights):
            assert weight.grad is not None
            weight.grad.div_(self.ways)
        return super().clip_gradients(weights, max_norm)

    def _receive(self, target: Tensor, whole: Tensor | None) -> None:
        receive = expert_parallel.receive_experts if expert_parallel.is_spread(target) else fsdp.receive_shard
        receive(self.ranks.device, target, whole)


class DeepSpeed(Parallelism):
    """ZeRO. Its engine is built with the model, so that the check and the memory trial before step 1 run under it."""

    name = "deepspeed"
    holds_fp32_weights = False
    is_sharded = True

    def require_usable(self, model: Any) -> None:
        config, stage = self.config, self.config.trainer.deepspeed_stage
        import_deepspeed(self.ranks.device)
        experts = expert_counts(model.config.get_text_config())[0]
        are_stacked = any(expert_blocks(model)) or any(w.ndim == 3 and len(w) == experts for w in model.parameters())
        refused = {
            f"optimizer._target_={config.optimizer._target_}": config.optimizer._target_ != "torch.optim.AdamW",
            "optimizer.amsgrad": config.optimizer.arguments.get("amsgrad"),
            "lora=qlora": stage == 3 and config.model.quantize,
            # All ranks have to make gradients for the same weights, and from stage 2 on in the same order.
            "model.train_vision": stage != 1 and config.model.train_vision,
            "experts that are separate modules": experts and not are_stacked,
        }
        if name := next((name for name, is_used in refused.items() if is_used), None):
            raise InputError(f"DeepSpeed's stage {stage} does not work with {name}. Use trainer=fsdp.")

    def wrap(self, model: PackedLM) -> None:
        open_group_of_one(self.ranks.world_size, self.ranks.device)
        self._mesh = self._build_mesh(model)

    def place(self, model: PackedLM, load: LoadWeights, make_optimizer: MakeOptimizer | None = None) -> None:
        if make_optimizer is None:  # each rank holds a whole teacher
            allocate(model, self.ranks.device)
            fill_from_rank_zero(model.model, load, self.ranks, partial(fsdp.receive_shard, self.ranks.device))
            return
        self._engine = Zero(model, make_optimizer(), self._mesh, self.ranks.device, self.config)
        self.optimizer = self._engine.optimizer
        fill_from_rank_zero(model.model, load, self.ranks, self._engine.receive)

    def saved_model(self, model: nn.Module) -> nn.Module:
        return ShardedCopy(model, self._engine)

    def saved_optimizer(self, saved_model: ShardedCopy, optimizer: Optimizer) -> Optimizer:
        return saved_model.optimizer()

    def take_loaded(self, saved_model: ShardedCopy, saved_optimizer: Optimizer) -> None:
        saved_model.write_back(saved_optimizer)


PARALLELISMS: dict[str, type[Parallelism]] = {
    kind.name: kind for kind in (Parallelism, DDP, Auto, FSDP, HSDP, DeepSpeed)
}


def make_parallelism(config: Config, ranks: Ranks, strategy: str, expert_ways: int) -> Parallelism:
    if expert_ways > 1:
        return ExpertParallel(config, ranks, strategy, expert_ways)
    return PARALLELISMS[strategy](config, ranks)


def choose_parallelism(trainer: TrainerConfig, world_size: int) -> type[Parallelism]:
    if trainer.strategy == DeepSpeed.name:
        return DeepSpeed
    needs_shards = trainer.cpu_offload or trainer.least_expert_parallel > 1
    if needs_shards and (world_size == 1 or trainer.strategy == "auto"):
        return FSDP
    return PARALLELISMS[trainer.strategy] if world_size > 1 else Parallelism


def fill_missing_gradients(model: nn.Module) -> list[nn.Parameter]:
    """Gives each trained weight without a gradient one of zeros, and returns the trained weights."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    return trained
