"""Sends each token to the ranks that hold its experts, and adds up what comes back."""

from functools import cached_property

import torch
from torch import Tensor, distributed

from sft_app.model.routes import Routes, linear_map

# Rows of zeros after those that a rank receives. Kernels fail on no row, and the compiler makes another graph for one.
_SPARE_ROWS = 2
Counts = list[list[int]]  # of rows, by local expert and then by rank


class Exchange(Routes):
    """The rows are those of this rank's experts. Rank i of `group` holds the i-th run of experts, and all call alike.

    Each local expert has an all-to-all of its own, so that its rows arrive side by side, as a grouped product needs
    them. One all-to-all for all would cost a further copy of every row on each way.
    """

    def __init__(self, chosen: Tensor, experts: int, group: distributed.ProcessGroup) -> None:
        ranks, self._group, self._chosen = group.size(), group, chosen.flatten()
        local = experts // ranks
        # The rows leave by local expert, then by rank.
        super().__init__(torch.add(chosen // local, chosen % local, alpha=ranks), experts)
        sent = self._bounds.diff().view(local, ranks).T.contiguous()
        self._counts = _all_to_all(sent, None, None, group)
        self._sizes = self._counts.sum(0, dtype=torch.int32)
        self._sizes[-1:].add_(_SPARE_ROWS)
        self.offsets = self._sizes.cumsum(0, dtype=torch.int32)
        self._sent, self._received = read_counts(sent, self._counts, chosen.numel())
        self._rows = sum(map(sum, self._received))

    @cached_property
    def expert_ids(self) -> Tensor:
        return torch.repeat_interleave(self._sizes.long(), output_size=self._rows + _SPARE_ROWS)

    def dispatch_weights(self, weights: Tensor) -> Tensor:
        """They are small, so they travel together and are sorted on arrival."""
        sent, received = ([*map(sum, zip(*counts, strict=True))] for counts in (self._sent, self._received))
        arrived = linear_map(
            weights.flatten()[self._chosen.argsort(stable=True)],
            lambda values: _all_to_all(values, received, sent, self._group),
            lambda values: _all_to_all(values, sent, received, self._group),
        )
        experts = torch.repeat_interleave(self._counts.flatten(), output_size=self._rows) % len(self._sent)
        return torch.nn.functional.pad(arrived[experts.argsort(stable=True)], (0, _SPARE_ROWS))[:, None]

    def _to_experts(self, hidden: Tensor) -> Tensor:
        rows = hidden.new_empty(self._rows + _SPARE_ROWS, hidden.shape[1])
        rows[self._rows :].zero_()
        self._send(super()._to_experts(hidden), self._sent, rows[: self._rows], self._received)
        return rows

    def _to_tokens(self, rows: Tensor) -> Tensor:
        returned = rows.new_empty(len(self._chosen), rows.shape[1])
        self._send(rows.contiguous()[: self._rows], self._received, returned, self._sent)
        return super()._to_tokens(returned)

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


def _all_to_all(
    values: Tensor, received: list[int] | None, sent: list[int] | None, group: distributed.ProcessGroup
) -> Tensor:
    result = torch.empty_like(values) if received is None else values.new_empty(sum(received))
    distributed.all_to_all_single(result, values.contiguous(), received, sent, group=group)
    return result
