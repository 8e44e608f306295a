"""Fused experts as two grouped products, on a copy of each token for each of its experts."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from sft_app.internals.transformers import gated_activation, grouped_linear
from sft_app.model.attention.current import current_pack
from sft_app.model.compiler import compile_for_rows

Map = Callable[[Tensor], Tensor]


class Routes:
    """Turns one layer's tokens into rows that are sorted by expert, and adds the rows up again."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        """`chosen` has each token's experts, as (tokens, top k)."""
        pack = current_pack()
        self._is_compiled = bool(pack and pack.compiled and torch.is_grad_enabled())
        self._experts, self._order = chosen.flatten().sort(stable=True)
        self._places = self._order.argsort().view_as(chosen)  # of each token's copies among the rows
        every_expert = torch.arange(experts + 1, device=chosen.device)
        self._bounds = torch.searchsorted(self._experts, every_expert, out_int32=True)

    @cached_property
    def offsets(self) -> Tensor:
        """Where each expert's rows end."""
        return self._bounds[1:].clone()  # kernels want aligned memory

    @cached_property
    def expert_ids(self) -> Tensor:
        """Of each row."""
        return self._experts

    def dispatch(self, hidden: Tensor) -> Tensor:
        """From (tokens, width) to (rows, width)."""
        return linear_map(hidden, self._to_experts, self._to_tokens)

    def dispatch_weights(self, weights: Tensor) -> Tensor:
        """From (tokens, top k) to (rows, 1)."""
        return weights.flatten()[self._order, None]

    def combine(self, rows: Tensor) -> Tensor:
        """From (rows, width) to each token's sum."""
        return linear_map(rows, self._to_tokens, self._to_experts)

    def fused(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return compile_for_rows(function) if self._is_compiled else function

    def _to_experts(self, hidden: Tensor) -> Tensor:
        with torch.no_grad():
            return self.fused(_copies)(hidden.detach(), self._places)

    def _to_tokens(self, rows: Tensor) -> Tensor:
        with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
            return self.fused(_sum_by_token)(rows.detach(), self._places)


def is_plain(experts: Any) -> bool:
    """Whether `grouped_products` computes them."""
    return not getattr(experts, "has_post_expert_norm", False)


def weight_names(experts: Any) -> list[str]:
    matrices = ["gate_up_proj" if experts.has_gate else "up_proj", "down_proj"]
    return matrices + [f"{name}_bias" for name in matrices if experts.has_bias]


def grouped_products(
    experts: Any, weights: Mapping[str, Tensor], rows: Tensor, scales: Tensor, routes: Routes
) -> Tensor:
    """The router's `scales` go onto the narrow activations, so the backward pass needs no expert's output."""
    first, second, *biases = (weights[name] for name in weight_names(experts))
    first_bias, second_bias = [bias[routes.expert_ids] for bias in biases] or (None, None)
    product = partial(grouped_linear, offsets=routes.offsets, is_transposed=experts.is_transposed)
    result: Tensor = product(routes.fused(_activated)(experts, product(rows, first), first_bias, scales), second)
    return result if second_bias is None else result + (second_bias * scales).to(result.dtype)


def linear_map(values: Tensor, forward: Map, transposed: Map) -> Tensor:
    return cast(Tensor, _LinearMap.apply(values, forward, transposed))  # type: ignore[no-untyped-call]


class _LinearMap(torch.autograd.Function):
    """It saves no tensor, so a recomputation ends before the experts' last product."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, forward: Map, transposed: Map) -> Tensor:
        ctx.transposed = transposed
        return forward(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(grad), None, None


def _activated(experts: nn.Module, inner: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
    active: Tensor = gated_activation(experts, inner if bias is None else (inner + bias).to(inner.dtype))
    return (active * scales).to(inner.dtype)


def _copies(hidden: Tensor, places: Tensor) -> Tensor:
    """A scatter reads each token once, and a gather would once for each of its experts."""
    return hidden.new_empty(places.numel(), hidden.shape[1]).index_put_((places,), hidden[:, None])


def _sum_by_token(rows: Tensor, places: Tensor) -> Tensor:
    return rows[places].sum(1)
