"""Context parallelism: each rank holds a slice of the tokens, and attends over all of them for some heads."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional

from sft_app.model.attention.segments import AttentionTerms, Kernel, Segments


def heads_per_rank(query_heads: int, key_heads: int, ranks: int) -> tuple[int, int]:
    """Query heads are padded, and key heads repeated, as far as it takes to give every rank whole groups."""
    queries = -(-query_heads // ranks)
    return queries, queries // math.gcd(queries, query_heads // key_heads)


@dataclass(frozen=True)
class ContextShard:
    """This rank's slice of a micro-batch of `tokens`. Every rank of `group` has the same micro-batch."""

    group: distributed.ProcessGroup
    tokens: int

    @property
    def ranks(self) -> int:
        return self.group.size()

    @property
    def length(self) -> int:
        """The slice's length, the same on every rank. It is at least 2, or the compiler would make another graph."""
        return max(2, -(-self.tokens // self.ranks))

    @property
    def start(self) -> int:
        return self.group.rank() * self.length

    def local(self, values: Tensor, padding: int = 0) -> Tensor:
        """This rank's padded slice of `values`, which has one value for each token."""
        part = values[self.start : self.start + self.length]
        return functional.pad(part, (0, self.length - len(part)), value=padding)

    def summed(self, value: Tensor) -> Tensor:
        total = value.detach().clone()
        distributed.all_reduce(total, group=self.group)
        return total

    def joined(self, rows: Tensor) -> Tensor:
        """Gathers all ranks' (length, width) rows into (tokens, width). Only this rank's rows get a gradient."""
        whole = functional.pad(rows, (0, 0, self.start, (self.ranks * self.length) - self.start - self.length))
        return (self.summed(whole) + (whole - whole.detach()))[: self.tokens]

    def attend(
        self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, segments: Segments, terms: AttentionTerms
    ) -> Tensor:
        """Runs `kernel` for this rank's tokens, by trading tokens for heads with the other ranks (Ulysses)."""
        heads, key_heads = query.shape[1], key.shape[1]
        rank_queries, rank_keys = heads_per_rank(heads, key_heads, self.ranks)

        def build() -> tuple[Tensor, Tensor]:
            queries = np.arange(rank_queries * self.ranks).clip(max=heads - 1)
            keys = queries[:: rank_queries // rank_keys] // (heads // key_heads)
            return segments.on_device(queries), segments.on_device(keys)

        queries, keys = segments.derived(("heads", heads, key_heads), build)
        if terms.sinks is not None:
            terms = replace(terms, sinks=terms.sinks.index_select(0, queries.chunk(self.ranks)[self.group.rank()]))
        inputs = self._by_heads(query, queries), self._by_heads(key, keys), self._by_heads(value, keys)
        out = functional.pad(kernel(*inputs, segments, terms), (0, 0, 0, 0, 0, self.ranks * self.length - self.tokens))
        return self._exchanged(out.unflatten(0, (self.ranks, -1))).transpose(0, 1).flatten(1, 2)[:, :heads]

    def _by_heads(self, tensor: Tensor, heads: Tensor) -> Tensor:
        tensor = tensor if len(heads) == tensor.shape[1] else tensor.index_select(1, heads)
        return self._exchanged(tensor.unflatten(1, (self.ranks, -1)).transpose(0, 1)).flatten(0, 1)[: self.tokens]

    def _exchanged(self, parts: Tensor) -> Tensor:
        return cast(Tensor, _Exchange.apply(parts, self.group))  # type: ignore[no-untyped-call]


class _Exchange(torch.autograd.Function):
    """An all-to-all: part i goes to rank i, and is replaced by one from it. The backward pass does the same."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: distributed.ProcessGroup) -> Tensor:
        ctx.group, received = group, torch.empty_like(parts, memory_format=torch.contiguous_format)
        distributed.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(grad, ctx.group), None  # type: ignore[no-untyped-call]
