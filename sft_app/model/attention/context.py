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
        split = self.split_heads(segments, query.shape[1], key.shape[1])
        if terms.sinks is not None:
            terms = replace(terms, sinks=split.of_this_rank(terms.sinks))
        query, key, value = map(split.all_tokens, (query, key, value))
        return split.all_heads(kernel(query, key, value, segments, terms))

    def split_heads(self, segments: Segments, heads: int, key_heads: int) -> "HeadSplit":
        def build() -> HeadSplit:
            rank_queries, rank_keys = heads_per_rank(heads, key_heads, self.ranks)
            queries = np.arange(rank_queries * self.ranks).clip(max=heads - 1)
            keys = queries[:: rank_queries // rank_keys] // (heads // key_heads)
            return HeadSplit(self, heads, segments.on_device(queries), segments.on_device(keys))

        return segments.derived(("heads", heads, key_heads), build)


@dataclass(frozen=True)
class HeadSplit:
    """Which heads each rank computes: the indices of all ranks' query heads, and those of their key heads."""

    shard: ContextShard
    heads: int
    queries: Tensor
    keys: Tensor

    def all_tokens(self, tensor: Tensor) -> Tensor:
        """From (this rank's tokens, query or key heads, ...) to (tokens, this rank's heads, ...)."""
        heads = self.queries if tensor.shape[1] == self.heads else self.keys
        tensor = tensor if len(heads) == tensor.shape[1] else tensor.index_select(1, heads)
        parts = tensor.unflatten(1, (self.shard.ranks, -1)).transpose(0, 1)
        return self._exchanged(parts).flatten(0, 1)[: self.shard.tokens]

    def all_heads(self, tensor: Tensor) -> Tensor:
        """The reverse of `all_tokens`, for query heads."""
        shard = self.shard
        tensor = functional.pad(tensor, (*[0] * (2 * tensor.ndim - 1), shard.ranks * shard.length - shard.tokens))
        return self._exchanged(tensor.unflatten(0, (shard.ranks, -1))).transpose(0, 1).flatten(1, 2)[:, : self.heads]

    def of_this_rank(self, weight: Tensor) -> Tensor:
        """The rows of a weight that has one for each query head."""
        return weight.index_select(0, self.queries.chunk(self.shard.ranks)[self.shard.group.rank()])

    def _exchanged(self, parts: Tensor) -> Tensor:
        return cast(Tensor, _Exchange.apply(parts, self.shard.group))  # type: ignore[no-untyped-call]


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
