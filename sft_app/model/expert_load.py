"""Counts the tokens that each expert gets."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sft_app.model.attention.current import Pack, current_pack
from sft_app.model.traits import is_fused_experts
from sft_app.packing.arrays import PackArrays


def record_routes(model: nn.Module) -> None:
    for experts in filter(is_fused_experts, model.modules()):
        experts.register_forward_pre_hook(_record_routes)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _record_routes(experts: nn.Module, inputs: tuple[Any, ...]) -> None:
    if (pack := current_pack()) and len(inputs) > 1:
        pack.routes[experts] = inputs[1]


def expert_load(pack: Pack, arrays: PackArrays) -> Tensor | None:
    """The tokens sent to each expert, as (layers, experts). One in a shared prefix counts for each of its samples."""
    if not pack.routes:
        return None
    samples = np.bincount(arrays.sample_segments, minlength=len(arrays.parents)).astype(np.float32)
    for segment in np.flatnonzero(arrays.parents >= 0)[::-1]:
        samples[arrays.parents[segment]] += samples[segment]
    counts = pack.segments.on_device(np.repeat(samples, np.diff(arrays.cu_seqlens)))
    counts = pack.shard.local(counts) if pack.shard else counts
    modules: list[Any] = list(pack.routes)
    load = counts.new_zeros(len(modules), max(module.num_experts for module in modules))
    for row, routes in zip(load, pack.routes.values(), strict=True):
        routes = pack.with_held(routes)
        row.index_add_(0, routes.flatten(), counts[:, None].expand_as(routes).flatten())
    return pack.shard.summed(load) if pack.shard else load
