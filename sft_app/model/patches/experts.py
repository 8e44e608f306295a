"""Fused experts as one grouped product in the compute precision."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

from sft_app.internals.transformers import experts_implementation, set_experts_implementation
from sft_app.model.patches.base import Patch
from sft_app.model.routes import Routes, grouped_products, is_plain, weight_names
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
        return casts.of(value) if isinstance(value, nn.Parameter) else value.to(casts.dtype)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # `Routes` compiles the parts that gain
def _grouped(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    module: Any = _WithCastWeights(experts)
    hidden = hidden_states.to(experts.weight_casts.dtype)
    if not is_plain(experts):
        return grouped_mm_experts_forward(module, hidden, top_k_index, top_k_weights).to(hidden_states.dtype)
    routes = Routes(top_k_index, experts.num_experts)
    weights = {name: getattr(module, name) for name in weight_names(experts)}
    rows = grouped_products(experts, weights, routes.dispatch(hidden), routes.dispatch_weights(top_k_weights), routes)
    return routes.combine(rows).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _grouped)
