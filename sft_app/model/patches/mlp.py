"""A gated MLP that keeps two of its four wide tensors for the backward pass, and makes the other two again."""

import copy
import operator
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from sft_app.model.patches.casts import WeightCasts

Activation = Callable[[Tensor], Tensor]
_OPERATIONS = ["placeholder", "call_module", "call_module", "call_module", "call_function", "call_module", "output"]


@dataclass(frozen=True)
class GatedMlp:
    """`down(activation(gate(x)) * up(x))`."""

    gate: nn.Module
    up: nn.Module
    activation: nn.Module
    down: nn.Module

    def __call__(self, casts: WeightCasts, inputs: Tensor) -> Tensor:
        # Any other layer, such as one with an adapter, runs its `forward`, which saves the product.
        plain = type(self.down) is nn.Linear and getattr(self.down, "bias", None) is None
        weight = casts.of(self.down.get_parameter("weight")) if plain else None
        gate, up = self.gate(inputs), self.up(inputs)
        result: Tensor = _Gated.apply(gate, up, weight, self.activation.forward)  # type: ignore[no-untyped-call]
        if weight is None:
            return cast(Tensor, self.down(result))
        # Recomputation stops once a layer's last tensor is saved, which is now. So it never runs this product.
        with torch.no_grad():
            torch.matmul(_product(gate, up, self.activation.forward), weight.T, out=result)
        return result


class _ShallowTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def gated_mlp(module: nn.Module) -> GatedMlp | None:
    """Recognises a gated MLP by tracing its code. A trial input could miss a clamp that only large values reach."""
    if len(list(module.children())) != len(fields(GatedMlp)):
        return None
    names = _part_names(module, training=True)
    if names is None or names != _part_names(module, training=False):
        return None
    mlp = GatedMlp(*map(module.get_submodule, names))
    # What has weights, draws random numbers or writes over its input cannot simply be run again.
    has_state = mlp.activation.state_dict() or isinstance(mlp.activation, nn.Dropout | nn.RReLU)
    return None if has_state or getattr(mlp.activation, "inplace", False) else mlp


def _part_names(module: nn.Module, *, training: bool) -> list[str] | None:
    traced = copy.copy(module)  # tracing may leave attributes behind
    traced.training = training
    try:
        nodes = list(_ShallowTracer().trace(traced).nodes)
    except Exception:  # it branches on its input, or does something else that a gated MLP does not
        return None
    if [node.op for node in nodes] != _OPERATIONS or any(node.kwargs for node in nodes):
        return None
    inputs, gate, activation, up, product, down, _ = nodes
    arguments = [(), (inputs,), (gate,), (inputs,), (activation, up), (product,), (down,)]
    if product.target is not operator.mul or [node.args for node in nodes] != arguments:
        return None
    return [str(node.target) for node in (gate, up, activation, down)]


def _product(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return (activation(gate) * up).to(up.dtype)


class _Gated(torch.autograd.Function):
    """The product of the two branches. With `weight`, an empty result, which the caller fills with product @ weight."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor | None, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation, ctx.autocast = activation, torch.is_autocast_enabled(gate.device.type)
        return _product(gate, up, activation) if weight is None else up.new_empty(*up.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        gate, grad_weight = gate.detach().requires_grad_(), None
        # Autocast runs some activations in fp32, because they overflow in fp16.
        with torch.enable_grad(), torch.autocast(gate.device.type, up.dtype if ctx.autocast else None, ctx.autocast):
            active = ctx.activation(gate)
        if ctx.needs_input_grad[2]:
            grad_weight = grad.flatten(0, -2).T @ (active * up).to(up.dtype).flatten(0, -2)
        if weight is not None:
            grad = grad @ weight
        (grad_gate,) = torch.autograd.grad(active, gate, (grad * up).to(active.dtype))
        return grad_gate, grad * active, grad_weight, None
