"""One class for each way to spread a run over ranks. The rest of the package calls it, and never tests its name."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from sft_app.config import Config
from sft_app.config.training import TrainerConfig
from sft_app.distributed import fsdp
from sft_app.distributed.mesh import ParallelDims
from sft_app.distributed.ranks import Ranks, open_group_of_one
from sft_app.model.packed_lm import PackedLM
from sft_app.model.weights.streaming import MatrixSink

LoadWeights = Callable[[MatrixSink], nn.Module]


class Parallelism:
    """Training on one device, and the base of the other strategies. Every rank has to make the same calls."""

    name: ClassVar[str] = "single"
    is_replicated: ClassVar[bool] = False  # the Trainer wraps the model in DistributedDataParallel
    is_sharded: ClassVar[bool] = False  # no rank holds all the weights, and an fp16 loss cannot be scaled
    is_auto: ClassVar[bool] = False  # the memory estimate picks another class in its place

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self.config, self.ranks = config, ranks
        self.dims = ParallelDims.of(config.trainer, self.name, ranks.placement)

    def wrap(self, model: PackedLM) -> None:
        if self.dims.context > 1:
            self._build_mesh(model)

    def place(self, model: PackedLM, load: LoadWeights) -> None:
        """Puts the weights where they are trained. A sharded model has none so far, and gets them from `load`."""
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
        norm = torch.nn.utils.clip_grad_norm_(weights, max_norm or math.inf)
        whole = norm.full_tensor() if isinstance(norm, DTensor) else norm
        return whole.to(self.ranks.device, non_blocking=True)  # offloaded gradients have theirs on the host

    def zero_grad(self, model: PackedLM) -> None:
        model.zero_grad()

    def release_weights(self, model: PackedLM) -> None:
        """Frees the gathered weights, which a forward pass with no backward pass leaves in place of the shards."""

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

    def place(self, model: PackedLM, load: LoadWeights) -> None:
        fsdp.allocate(model, self.ranks.device, offload=self.config.trainer.cpu_offload)
        fsdp.fill_from_rank_zero(model.model, load, self.ranks)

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


class HSDP(FSDP):
    """Shards within groups of ranks, and replicates across them."""

    name = "hsdp"


PARALLELISMS: dict[str, type[Parallelism]] = {kind.name: kind for kind in (Parallelism, DDP, Auto, FSDP, HSDP)}


def choose_parallelism(trainer: TrainerConfig, world_size: int) -> type[Parallelism]:
    if trainer.cpu_offload and (world_size == 1 or trainer.strategy == "auto"):
        return FSDP
    return PARALLELISMS[trainer.strategy] if world_size > 1 else Parallelism


def fill_missing_gradients(model: nn.Module) -> list[nn.Parameter]:
    """Gives each trained weight without a gradient one of zeros, and returns the trained weights."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    return trained
