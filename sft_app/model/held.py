"""Hands a prefix's keys, values and last hidden states to later micro-batches, and their gradients back to it."""

from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from sft_app.packing.arrays import PackArrays


@dataclass
class _Prefix:
    """What one forward pass leaves, by the number of the call that left it."""

    tokens: int
    values: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)


class HeldPrefixes:
    """The prefixes that a rank holds at one point of a step. Each continues the one before."""

    def __init__(self) -> None:
        self._stack: list[_Prefix] = []

    def link(self, arrays: PackArrays) -> "PrefixLink | None":
        """For the step's next micro-batch. None if it neither reads a prefix nor is one."""
        earlier: list[_Prefix] = []
        while sum(prefix.tokens for prefix in earlier) < arrays.held:
            earlier.append(self._stack[len(earlier)])
        assert sum(prefix.tokens for prefix in earlier) == arrays.held
        if arrays.is_prefix:
            self._stack.append(_Prefix(len(arrays.input_ids) - arrays.held))
            return PrefixLink(earlier, self._stack[-1])
        return PrefixLink(earlier, None) if earlier else None

    def release(self, *, keep: int) -> None:
        del self._stack[keep:]


class PrefixLink:
    """Every pass of a model makes the same calls in the same order, so a call's number identifies its tensor."""

    def __init__(self, earlier: list[_Prefix], new: _Prefix | None) -> None:
        self._earlier, self._new = earlier, new
        self.calls = 0  # a layer that is recomputed sets it back

    def joined(self, rows: Tensor, dim: int = 0) -> Tensor:
        """Puts the held tokens' rows in front of this pass's. If this pass is a prefix, its rows are held too."""
        number, self.calls = self.calls, self.calls + 1
        if self._new:
            rows = cast(Tensor, _Held.apply(rows, self._new, number))  # type: ignore[no-untyped-call]
        if self._earlier:
            rows = cast(Tensor, _Joined.apply(rows, self._earlier, number, dim))  # type: ignore[no-untyped-call]
        return rows


class _Held(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, prefix: _Prefix, number: int) -> Tensor:
        prefix.values.setdefault(number, rows.detach())
        ctx.gradients, ctx.number = prefix.gradients, number
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        later = ctx.gradients.pop(ctx.number, None)
        return grad if later is None else later.add_(grad).to(grad.dtype), None, None


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, earlier: list[_Prefix], number: int, dim: int) -> Tensor:
        ctx.earlier, ctx.number, ctx.dim, ctx.tokens = earlier, number, dim, rows.shape[dim]
        return torch.cat([*(prefix.values[number] for prefix in earlier), rows], dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        *parts, last = grad.split([*(prefix.tokens for prefix in ctx.earlier), ctx.tokens], ctx.dim)
        for prefix, part in zip(ctx.earlier, parts, strict=True):
            if ctx.number in prefix.gradients:
                prefix.gradients[ctx.number] += part
            else:  # in fp32, as many micro-batches may add to it
                prefix.gradients[ctx.number] = part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
        return last, None, None, None
