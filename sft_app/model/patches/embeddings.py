"""An embedding whose backward pass adds rows to the weight's gradient, and makes no second tensor of that size."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sft_app.internals.torch import has_backward_hooks


def has_plain_gradient(module: nn.Module) -> bool:
    if not isinstance(module, nn.Embedding):
        return False
    return module.weight.requires_grad and not (module.max_norm or module.scale_grad_by_freq or module.sparse)


def takes_gradient_in_place(weight: Tensor) -> bool:
    """A hook, such as one that freezes some rows, would not see a gradient that is added to `grad` directly."""
    return weight.is_leaf and not has_backward_hooks(weight)


def embed(module: nn.Embedding, *args: Any, **kwargs: Any) -> Any:
    """Runs the module's `forward`, since some families scale the rows, and replaces only the lookup."""
    with _InPlaceGradient(module):
        return type(module).forward(module, *args, **kwargs)


class _InPlaceGradient(TorchFunctionMode):
    def __init__(self, module: nn.Embedding) -> None:
        super().__init__()
        self._module = module

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In half precision, adding one row at a time would round a frequent token's gradient away.
        weight = self._module.weight
        is_lookup = function is functional.embedding and args[1] is weight
        if is_lookup and weight.dtype == torch.float32 and takes_gradient_in_place(weight):
            return _Lookup.apply(args[0], args[1], self._module.padding_idx)  # type: ignore[no-untyped-call]
        return function(*args, **(kwargs or {}))


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.ids, ctx.weight, ctx.padding_id = ids.flatten(), weight, padding_id
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        rows, weight = grad.reshape(len(ctx.ids), -1), ctx.weight
        if ctx.padding_id is not None:
            rows = rows * (ctx.ids != ctx.padding_id)[:, None]
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        weight.grad.index_add_(0, ctx.ids, rows)
        return None, None, None
