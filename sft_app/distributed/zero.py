"""A DeepSpeed engine around a `PackedLM`. Only `DeepSpeed` in `parallelism.py` uses it."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from sft_app.config import Config
from sft_app.distributed.loading import from_rank_zero
from sft_app.errors import InputError
from sft_app.internals import deepspeed as internals
from sft_app.model.packed_lm import BatchLoss, PackedLM
from sft_app.model.parts import decoder_layers

BUCKET = 2**26  # the numbers in one collective
MOMENTS = ("exp_avg", "exp_avg_sq")


def import_deepspeed(device: torch.device) -> Any:
    """Left to itself, DeepSpeed would take a GPU that the run was told to leave alone."""
    if not find_spec("deepspeed"):
        raise InputError("trainer=deepspeed needs DeepSpeed. Install it with: pip install 'sft-app[deepspeed]'")
    os.environ["DS_ACCELERATOR"] = device.type
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    return deepspeed


def engine_config(config: Config, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Gradients are added up and reduced in fp32, as under the other strategies."""
    stage, host = config.trainer.deepspeed_stage, {"device": "cpu", "pin_memory": device.type == "cuda"}
    offloaded = ("offload_optimizer", "offload_param")[: 1 + (stage == 3)] if config.trainer.cpu_offload else ()
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), BUCKET)
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # steps differ in their number of micro-batches
        "gradient_clipping": config.optimizer.max_grad_norm or 0.0,
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
        "zero_optimization": {"stage": stage, "overlap_comm": stage == 2, "sub_group_size": 2 * BUCKET}
        | {"memory_efficient_linear": False}  # it would replace torch's linear function for the whole process
        | buckets
        | dict.fromkeys(offloaded, host),
    }


class _Root(nn.Module):
    """What DeepSpeed sees: the decoder's layers, each gathered whole, and all other weights as the root's own.

    The fast paths read weights outside their modules' calls, and ranks call the head a different number of times.
    """

    def __init__(self, model: PackedLM) -> None:
        super().__init__()
        self.layers = nn.ModuleList(decoder_layers(model.model))
        in_layers = set(self.layers.parameters())
        for number, weight in enumerate(weight for weight in model.parameters() if weight not in in_layers):
            self.register_parameter(f"weight_{number}", weight)
        self.forward = partial(PackedLM.forward, model)


class Zero:
    """An `Engine`. Once it exists, each call of the model goes through it."""

    def __init__(self, model: PackedLM, optimizer: Optimizer, mesh: DeviceMesh, device: torch.device, config: Config):
        """`model` is on the meta device. Its weights are zeros until `receive` has set them."""
        deepspeed, settings = import_deepspeed(device), engine_config(config, model.dtype, device)
        self.mesh, self._device, self._inner, self._utils = mesh, device, optimizer, deepspeed.utils
        self.partitions_weights = config.trainer.deepspeed_stage == 3
        self.optimizer = _EngineOptimizer(optimizer, self._update)
        self._shapes: dict[Tensor, torch.Size] = {weight: weight.shape for weight in model.parameters()}
        self._has_gradients, self._gathered = False, deepspeed.zero.GatheredParameters
        os.environ["LOCAL_RANK"] = str(device.index or 0)  # DeepSpeed's name for the card
        internals.forget_process_groups()
        internals.turn_off_shared_memory()
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
        root = _Root(model)
        for part in (*root.layers, root):  # a layer at a time, so that stage 3 never holds the model
            allocate(part, device, model.dtype)
            if self.partitions_weights:
                deepspeed.zero.Init(module=part, config_dict_or_path=settings, mem_efficient_linear=False)
        allocate(model, device, model.dtype)
        if self.partitions_weights:
            deepspeed.utils.set_z3_leaf_modules(root, list({type(layer) for layer in root.layers}))
            # A layer's gradients are reduced once its input has one. Without, that would happen before they exist.
            model.model.enable_input_require_grads()
        self._engine = deepspeed.initialize(model=root, optimizer=optimizer, config=settings)[0]
        internals.give_state(self._engine, optimizer, _new_state)
        model.forward, model.engine = self._forward, self  # type: ignore[method-assign]

    def receive(self, target: Tensor, whole: Tensor | None) -> None:
        """Trained weights arrive in fp32, so that the optimizer's copy does not start from their rounding."""
        dtype = torch.float32 if target.requires_grad else target.dtype
        self.write(target, from_rank_zero(whole, self._shapes.get(target, target.shape), dtype, self._device))

    def read(self, weight: Tensor, moment: str | None = None) -> Tensor:
        """The whole of a trained weight, or of one of its moments, in fp32."""
        get = self._utils.safe_get_full_optimizer_state
        whole: Tensor = get(weight, moment) if moment else self._utils.safe_get_full_fp32_param(weight)
        return whole

    @torch.no_grad()
    def write(self, target: Any, whole: Tensor, moment: str | None = None) -> None:
        if not moment:
            with self._gathered([target], modifier_rank=0):
                target.copy_(whole)
        if not target.requires_grad:
            return
        if self.partitions_weights:  # DeepSpeed's setter takes only sizes that divide evenly
            size = target.partition_numel()
            mine = nn.functional.pad(whole.flatten(), (0, size * self.mesh.size() - whole.numel()))
            whole, scope = mine.split(size)[self.mesh.get_local_rank()], "local"
        else:
            scope = "full"
        setter = getattr(self._utils, f"safe_set_{scope}_{'optimizer_state' if moment else 'fp32_param'}")
        setter(target, whole, *filter(None, [moment]))

    def set_updates(self, count: int) -> None:
        for state in self._inner.state.values():
            state["step"].fill_(count)

    def drain_gradients(self, take: Callable[[Tensor], None] = lambda partition: None) -> bool:
        if not self._has_gradients:
            return False

        def in_place_of_the_update() -> None:
            for partition in (partition for group in self._inner.param_groups for partition in group["params"]):
                take(partition.grad)

        with (
            _replaced(self._inner, "step", in_place_of_the_update),
            _replaced(self._engine.optimizer, "clip_grad", 0.0),
        ):
            self._update()
        return True

    def last_norm(self) -> float:
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf

    def recover(self) -> bool:
        if internals.is_in_backward(self._engine):
            self._has_gradients = False
            return False
        self._engine.empty_partition_cache()
        return True

    def _forward(self, *args: Any, **kwargs: Any) -> BatchLoss:
        loss: BatchLoss = self._engine(*args, **kwargs)
        if not loss.total.requires_grad:
            return loss
        total = loss.total.clone()  # so that its hook runs before the engine's
        total.register_hook(self._begin_backward)
        return loss._replace(total=total)

    def _begin_backward(self, _: Tensor) -> None:
        """The engine resets this in a forward pass, and none comes right before a held prefix's backward pass."""
        self._engine.optimizer.clear_backward_seen_flag()
        self._has_gradients = True

    def _update(self) -> None:
        self._has_gradients = False
        self._engine.step()


class _EngineOptimizer(Optimizer):
    """Lightning's and the schedulers' view of the optimizer, whose own groups DeepSpeed fills with partitions."""

    def __init__(self, inner: Optimizer, update: Callable[[], None]) -> None:
        super().__init__([group | {"params": list(group["params"])} for group in inner.param_groups], inner.defaults)
        self.state, self._inner, self._update = inner.state, inner, update

    def step(self, closure: Any = None) -> Any:
        result = closure() if closure else None
        for ours, theirs in zip(self.param_groups, self._inner.param_groups, strict=True):
            theirs.update(ours, params=theirs["params"])
        self._update()
        return result


def _new_state(partition: Tensor) -> dict[str, Tensor]:
    """AdamW's. It exists before the first update, so that the memory trial counts it and a resume can fill it."""
    return {"step": partition.new_zeros(()), **{name: torch.zeros_like(partition) for name in MOMENTS}}


def allocate(model: nn.Module, device: torch.device, dtype: torch.dtype | None = None) -> None:
    """Unlike `to_empty`, this keeps each parameter's identity, by which the optimizer and tied layers know it."""
    for weight in (weight for weight in model.parameters() if weight.is_meta):
        zeros = torch.zeros_like(weight, device=device, dtype=dtype if weight.is_floating_point() else None)
        torch.utils.swap_tensors(weight, nn.Parameter(zeros, weight.requires_grad))
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device=device))


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
