"""The forward pass of fused experts whose weights are spread over ranks."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, distributed

from sft_app.internals.peft import adapter_is_transposed
from sft_app.internals.torch import replaced_weights
from sft_app.model.patches.embeddings import takes_gradient_in_place
from sft_app.model.patches.experts import is_grouped
from sft_app.model.routes import grouped_products, is_plain
from sft_app.model.spread.exchange import Exchange


def compute_over(group: distributed.ProcessGroup, dtype: torch.dtype, block: Any, experts: Any) -> None:
    """`block` is the experts, or peft's adapters around them. Each weight has to be a DTensor by the first call."""
    adapters, outer = [], block
    while outer is not experts:
        adapters.append(outer)
        outer = outer.base_layer
    experts.forward = torch.compiler.disable(partial(_forward, experts, adapters, group, dtype))
    if adapters:  # peft would add the adapters of all experts to the weights of a few, and before FSDP gathers them
        block.forward = experts.__call__


def _forward(
    experts: Any,
    adapters: list[Any],
    group: distributed.ProcessGroup,
    dtype: torch.dtype,
    /,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    exchange = Exchange(top_k_index, experts.num_experts, group)
    weights = {name: _local(weight, dtype) for name, weight in experts.named_parameters(recurse=False)}
    for adapter in adapters:
        weights[adapter.parameter_name] = _adapted(weights[adapter.parameter_name], adapter, group.rank())
    rows, scales = exchange.dispatch(hidden_states.to(dtype)), exchange.dispatch_weights(top_k_weights)
    compute = grouped_products if is_grouped(experts) and is_plain(experts) else _by_the_models_code
    return exchange.combine(compute(experts, weights, rows, scales, exchange).to(dtype)).to(hidden_states.dtype)


def _local(weight: Any, dtype: torch.dtype) -> Tensor:
    if weight.dtype != dtype and takes_gradient_in_place(weight):
        return cast(Tensor, _Cast.apply(weight, dtype))  # type: ignore[no-untyped-call]
    return cast(Tensor, weight.to_local().to(dtype))


class _Cast(torch.autograd.Function):
    """Adds to the weight's gradient directly. Autograd would first make a copy in fp32, in each micro-batch."""

    @staticmethod
    def forward(ctx: Any, weight: Any, dtype: torch.dtype) -> Any:
        ctx.weight = weight
        return weight.to_local().to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        put: Any = Tensor.add_
        if ctx.weight.grad is None:
            put, ctx.weight.grad = Tensor.copy_, torch.empty_like(ctx.weight)
        put(ctx.weight.grad.to_local(), grad)
        return None, None


def _adapted(weight: Tensor, adapter: Any, rank: int) -> Tensor:
    """peft stacks A's rows by expert, and interleaves B's columns."""
    (name,), mine = adapter.active_adapters, slice(rank * len(weight), (rank + 1) * len(weight))
    down = adapter.lora_A[name].weight.unflatten(0, (adapter.num_experts, -1))[mine]
    up = adapter.lora_B[name].weight.unflatten(1, (-1, adapter.num_experts)).permute(2, 0, 1)[mine]
    factors = (down.mT, up.mT) if adapter_is_transposed(adapter) else (up, down)
    return torch.baddbmm(weight, *(factor.to(weight.dtype) for factor in factors), alpha=adapter.scaling[name])


def _by_the_models_code(
    experts: Any, weights: dict[str, Tensor], rows: Tensor, scales: Tensor, exchange: Exchange
) -> Any:
    """Each row is a token with one expert."""
    count, experts.num_experts = experts.num_experts, len(exchange.offsets)
    try:
        with replaced_weights(experts, weights):
            return type(experts).forward(experts, rows, exchange.expert_ids[:, None], scales)
    finally:
        experts.num_experts = count
