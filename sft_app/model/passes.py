"""Runs one rank's micro-batches of a step in order. A held prefix's backward pass follows those that read it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

from torch import Tensor

from sft_app.model.batch import PackedBatch
from sft_app.model.held import HeldPrefixes
from sft_app.model.packed_lm import BatchLoss, PackedLM

Backward = Callable[[Tensor, bool], None]  # takes a micro-batch's summed loss, and whether no backward pass follows


def plain_backward(total: Tensor, _is_last: bool) -> None:
    if total.requires_grad:
        total.backward()


def run_passes(
    model: PackedLM,
    batches: Iterable[PackedBatch],
    backward: Backward = plain_backward,
    *,
    before: Callable[[int], None] = lambda index: None,
    **options: Any,
) -> Iterator[BatchLoss]:
    """Yields each micro-batch's losses, detached. `before` precedes each forward pass, which gets the `options`."""
    held, waiting = HeldPrefixes(), list[Tensor]()
    for index, (batch, following) in enumerate(pairwise(chain(batches, [None]))):
        assert batch
        before(index)
        loss = model(batch, link=held.link(batch.host), **options)
        waiting.append(loss.total)
        loss, depth = loss._replace(total=loss.total.detach()), following.host.depth if following else 0
        while len(waiting) > depth:
            backward(waiting.pop(), not (following or waiting))
        held.release(keep=depth)
        yield loss
