"""Which tokens may attend to which in a micro-batch, and the other arguments of one attention call."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sft_app.model.batch import PackedBatch

T = TypeVar("T")


@dataclass(frozen=True)
class AttentionTerms:
    scale: float
    window: int | None = None  # how many keys a query sees, itself included
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None  # one logit per head, which takes probability and has no value


class Segments:
    """A micro-batch's prefix tree. A segment's tokens attend to its ancestors' tokens, and causally to each other.

    The first `held` tokens have keys and values, but no queries. With `in_place`, a kernel may read a prefix's keys
    once for all its branches.
    """

    def __init__(self, batch: PackedBatch, *, in_place: bool = False) -> None:
        self.held, self.in_place = batch.host.held, in_place
        self.cu_seqlens = batch.cu_seqlens
        self.max_seqlen = batch.max_seqlen
        self.offsets: list[int] = batch.host.cu_seqlens.tolist()
        self.parents: list[int] = batch.host.parents.tolist()
        self.shares_prefixes = self.held > 0 or any(parent >= 0 for parent in self.parents)
        self._derived: dict[Hashable, Any] = {}

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """Caches `build()` under `key`, so that the index tensors of the first layer serve all the others."""
        if key not in self._derived:
            self._derived[key] = build()
        return cast(T, self._derived[key])

    def keys_of(self, segment: int) -> NDArray[np.int64]:
        spans = []
        while segment >= 0:
            spans.append(np.arange(self.offsets[segment], self.offsets[segment + 1]))
            segment = self.parents[segment]
        return np.concatenate(spans[::-1])

    def subtree_ends(self) -> list[int]:
        """For each segment, the end of its last descendant. In depth-first order, all tokens up to there see it."""
        ends = self.offsets[1:]
        for segment in reversed(range(len(self.parents))):
            if (parent := self.parents[segment]) >= 0:
                ends[parent] = max(ends[parent], ends[segment])
        return ends

    def on_device(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self.cu_seqlens.device, non_blocking=True)


# Key and value are (tokens, heads, head size). So are the query and the result, but without the held tokens.
Kernel = Callable[[Tensor, Tensor, Tensor, Segments, AttentionTerms], Tensor]
