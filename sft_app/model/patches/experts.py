"""Fused experts as one grouped product in the compute precision, and a count of the tokens that each one gets."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

from sft_app.model.attention.current import Pack, current_pack
from sft_app.model.forward_path import Patch
from sft_app.model.patches.casts import WeightCasts
from sft_app.model.traits import is_fused_experts
from sft_app.packing.arrays import PackArrays

_IMPLEMENTATION = "sft_app_grouped"


class GroupedExperts:
    """The grouped product ignores autocast. In fp32 it is slow, and a GPU waits for the host to read its sizes."""

    def __init__(self, model: nn.Module, casts: WeightCasts) -> None:
        modules: list[Any] = [module for module in model.modules() if is_fused_experts(module)]
        self.patches = (Patch.EXPERTS,) * bool(modules and casts.dtype != torch.float32)
        self._own = [(module.config, module.config._experts_implementation) for module in modules]
        for module in modules:
            module.weight_casts = casts
            module.register_forward_pre_hook(_record_routes)

    def switch(self, patches: Collection[Patch]) -> None:
        for config, own in self._own:
            config._experts_implementation = _IMPLEMENTATION if Patch.EXPERTS in patches else own


class _WithCastWeights:
    def __init__(self, experts: Any) -> None:
        self.experts = experts

    def __getattr__(self, name: str) -> Any:
        value, casts = getattr(self.experts, name), self.experts.weight_casts
        if not (isinstance(value, Tensor) and value.ndim == 3):
            return value
        # A weight with its adapter added is a new tensor in each call.
        is_lasting = not torch.compiler.is_compiling() and isinstance(value, nn.Parameter)
        return casts.of(value) if is_lasting else value.to(casts.dtype)


def _grouped(experts: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    module: Any = _WithCastWeights(experts)
    return grouped_mm_experts_forward(module, hidden.to(experts.weight_casts.dtype), *args, **kwargs).to(hidden.dtype)


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _grouped)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _record_routes(experts: nn.Module, inputs: tuple[Any, ...]) -> None:
    if (pack := current_pack()) and len(inputs) > 1:
        pack.routes[experts] = inputs[1]


def expert_load(pack: Pack, arrays: PackArrays) -> Tensor | None:
    """(layers, experts): the tokens sent to each. One in a shared prefix counts for each of its samples."""
    if not pack.routes:
        return None
    samples = np.bincount(arrays.sample_segments, minlength=len(arrays.parents)).astype(np.float32)
    for segment in np.flatnonzero(arrays.parents >= 0)[::-1]:
        samples[arrays.parents[segment]] += samples[segment]
    counts = pack.segments.on_device(np.repeat(samples, np.diff(arrays.cu_seqlens)))
    counts = pack.share.own(counts) if pack.share else counts
    modules: list[Any] = list(pack.routes)
    load = counts.new_zeros(len(modules), max(module.num_experts for module in modules))
    for row, routes in zip(load, pack.routes.values(), strict=True):
        row.index_add_(0, routes.flatten(), counts[:, None].expand_as(routes).flatten())
    return pack.share.summed(load) if pack.share else load
