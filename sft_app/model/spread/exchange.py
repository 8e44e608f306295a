"""Sends each token to the ranks that hold its experts, and adds up what comes back."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, distributed

from sft_app.model.layer_runner import compile_once

# Rows of zeros after those that a rank receives. Kernels fail on no row, and the compiler makes another graph for one.
_SPARE_ROWS = 2
Counts = list[list[int]]  # of rows, by local expert and then by rank


class Exchange:
    """One layer's. All ranks of `group` have to make the same calls, and rank i holds the i-th run of experts.

    Each local expert has an all-to-all of its own, so that its rows arrive side by side, as a grouped product needs
    them. One all-to-all for all would cost a further copy of every row on each way.
    """

    def __init__(self, chosen: Tensor, experts: int, group: distributed.ProcessGroup, *, compiled: bool) -> None:
        """`chosen` has each token's experts, as (tokens, top k)."""
        ranks, self._group, self._ids = group.size(), group, chosen.flatten()
        local, self._compiled = experts // ranks, compiled
        order = (self._ids % local * ranks + self._ids // local).argsort(stable=True)
        self._places = order.argsort().view_as(chosen)  # of each token's copies, among the rows that leave
        sent = self._ids.new_zeros(experts).index_add_(0, self._ids, torch.ones_like(self._ids)).view(ranks, local)
        self._counts = _all_to_all(sent, None, None, group)
        self._sent, self._received = read_counts(sent, self._counts, len(order))
        self._rows = sum(map(sum, self._received))
        sizes = self._counts.sum(0)
        sizes[-1:] += _SPARE_ROWS
        self.offsets = sizes.cumsum(0, dtype=torch.int32)  # where each local expert's rows end
        self.expert_ids = torch.repeat_interleave(sizes, output_size=self._rows + _SPARE_ROWS)  # local, of each row

    def dispatch(self, hidden: Tensor) -> Tensor:
        """From (tokens, width) to the rows of this rank's experts."""
        return _linear(hidden, self._to_experts, self._to_tokens)

    def combine(self, rows: Tensor) -> Tensor:
        """From the rows of this rank's experts to each token's sum."""
        return _linear(rows, self._to_tokens, self._to_experts)

    def dispatch_weights(self, weights: Tensor) -> Tensor:
        """From (tokens, top k) to (rows, 1). They are small, so they travel together and are sorted on arrival."""
        sent, received = (
            [sum(column) for column in zip(*counts, strict=True)] for counts in (self._sent, self._received)
        )
        arrived = _linear(
            weights.flatten()[self._ids.argsort(stable=True)],
            lambda values: _all_to_all(values, received, sent, self._group),
            lambda values: _all_to_all(values, sent, received, self._group),
        )
        experts = torch.repeat_interleave(self._counts.flatten(), output_size=self._rows) % len(self._sent)
        return torch.nn.functional.pad(arrived[experts.argsort(stable=True)], (0, _SPARE_ROWS))[:, None]

    def fused(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return compile_once(function) if self._compiled else function

    def _to_experts(self, hidden: Tensor) -> Tensor:
        rows = hidden.new_empty(self._rows + _SPARE_ROWS, hidden.shape[1])
        rows[self._rows :].zero_()
        with torch.no_grad():
            leaving = self.fused(_copies)(hidden.detach(), self._places)
        self._send(leaving, self._sent, rows[: self._rows], self._received)
        return rows

    def _to_tokens(self, rows: Tensor) -> Tensor:
        returned = rows.new_empty(self._places.numel(), rows.shape[1])
        self._send(rows.contiguous()[: self._rows], self._received, returned, self._sent)
        with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
            return self.fused(_sum_by_token)(returned, self._places)

    def _send(self, source: Tensor, source_counts: Counts, target: Tensor, target_counts: Counts) -> None:
        sources, targets = source.split([*map(sum, source_counts)]), target.split([*map(sum, target_counts)])
        transfers = [
            distributed.all_to_all_single(*arguments, group=self._group, async_op=True)
            for arguments in zip(targets, sources, target_counts, source_counts, strict=True)
        ]
        for transfer in transfers:
            transfer.wait()


def read_counts(sent: Tensor, received: Tensor, rows: int) -> tuple[Counts, Counts]:
    """A layer's one wait for the device, since NCCL takes sizes from the host. Both tensors are (ranks, experts)."""
    to_others, from_others = torch.stack([sent.T, received.T]).tolist()
    assert sum(map(sum, to_others)) == rows
    return to_others, from_others


def _copies(hidden: Tensor, places: Tensor) -> Tensor:
    """A scatter reads each token once, and a gather would once for each of its experts."""
    return hidden.new_empty(places.numel(), hidden.shape[1]).index_put_((places,), hidden[:, None])


def _sum_by_token(rows: Tensor, places: Tensor) -> Tensor:
    return rows[places].sum(1)


def _all_to_all(
    values: Tensor, received: list[int] | None, sent: list[int] | None, group: distributed.ProcessGroup
) -> Tensor:
    result = torch.empty_like(values) if received is None else values.new_empty(sum(received))
    distributed.all_to_all_single(result, values.contiguous(), received, sent, group=group)
    return result


def _linear(values: Tensor, forward: Callable[[Tensor], Tensor], transposed: Callable[[Tensor], Tensor]) -> Tensor:
    return cast(Tensor, _LinearMap.apply(values, forward, transposed))  # type: ignore[no-untyped-call]


class _LinearMap(torch.autograd.Function):
    """It saves no tensor, so a recomputation ends before the rows are sent back."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, forward: Callable[[Tensor], Tensor], transposed: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.transposed = transposed
        return forward(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(grad), None, None
