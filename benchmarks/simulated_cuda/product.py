"""The one place that builds sft_app's own objects on the simulated device. Call these under `fake_tensors()`."""

from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from benchmarks.simulated_cuda.device import DEVICE, move_to_device
from sft_app.config import Config
from sft_app.distributed import parallel
from sft_app.distributed.placement import Placement
from sft_app.distributed.ranks import Ranks
from sft_app.model.head import LogitTransform
from sft_app.model.loading import load_model
from sft_app.model.lora import add_lora
from sft_app.model.packed_lm import PackedLM
from sft_app.model.precision import compute_dtype
from sft_app.model.traits import setting


def build_ranks(world_size: int) -> Ranks:
    return Ranks(Placement("torchrun", ranks_per_node=world_size), DEVICE)


def build_model(config: Config, ranks: Ranks) -> PackedLM:
    """As `train` builds it, from the config.json in `model.name` alone."""
    precision = config.trainer.precision
    with unset_fake_temporarily():
        dtype = compute_dtype(precision) if config.lora.enabled else torch.float32
        base = load_model(config.model, dtype=dtype, empty=True)
        if config.lora.enabled:
            add_lora(base, config.lora)
        model = PackedLM(base, config.model, precision=precision, device_type=DEVICE.type)
    # A run fits this once, to values that the model returns. Fake tensors have none.
    model._transform = LogitTransform(cap=setting(model.text_config, "final_logit_softcapping"))
    move_to_device(model)
    if parallel.strategy_name(config.trainer, ranks.world_size) in parallel.SHARDED:
        with mock.patch.object(parallel, "init_device_mesh", _mesh):
            parallel.shard(model, config.trainer, ranks, precision)
    return model


def _mesh(*args: Any, backend_override: Any = None, **kwargs: Any) -> DeviceMesh:
    """A mesh reads its table of ranks, so that has to be real. Its groups stay fake, whatever is asked for."""
    with unset_fake_temporarily(), mock.patch.object(torch.cuda, "is_initialized", lambda: True):
        return init_device_mesh(*args, **kwargs)
