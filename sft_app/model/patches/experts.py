"""Fused experts as one grouped product in the compute precision."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

from sft_app.internals.transformers import experts_implementation, set_experts_implementation
from sft_app.model.patches.base import Patch
from sft_app.model.traits import is_fused_experts

_IMPLEMENTATION = "sft_app_grouped"


class GroupedExperts(Patch):
    """The grouped product ignores autocast. In fp32 it is slow, and a GPU waits for the host to read its sizes."""

    name = "half-precision grouped experts"
    needs_packs = False

    def applies(self) -> bool:
        modules: list[Any] = [module for module in self.target.model.modules() if is_fused_experts(module)]
        self._originals = [(module.config, experts_implementation(module.config)) for module in modules]
        for module in modules:
            module.weight_casts = self.target.casts  # for `_grouped`, which is given only the module
        return bool(modules) and self.target.casts.dtype != torch.float32

    def apply(self) -> None:
        for config, _ in self._originals:
            set_experts_implementation(config, _IMPLEMENTATION)

    def revert(self) -> None:
        for config, original in self._originals:
            set_experts_implementation(config, original)


def is_grouped(experts: Any) -> bool:
    return experts_implementation(experts.config) == _IMPLEMENTATION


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
