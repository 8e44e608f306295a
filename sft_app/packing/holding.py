"""Lays out each rank's pieces so that no prefix is computed twice, however many micro-batches need it.

A prefix gets a forward pass of its own, and is held: the micro-batches after it read its keys and values, and its
backward pass follows theirs. Held tokens count against the budget, so the activations are those of one micro-batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from sft_app.packing.arrays import FILLER_TOKENS, Ints
from sft_app.packing.balance import RankBatches, regroup
from sft_app.packing.bins import group_members, pack_lengths
from sft_app.packing.step import FILLER, MicroBatch, causal_pairs


class _Subtree(NamedTuple):
    start: int  # this and `end` index the rank's sorted pieces
    end: int
    fork: int  # the leading tokens that it takes from a held prefix
    tokens: int  # all the others


@dataclass
class _Node:
    """What runs while a prefix is held. The root holds none."""

    prefix: MicroBatch
    branches: list[_Subtree] = field(default_factory=list)  # each fits beside the held tokens
    children: list["_Node"] = field(default_factory=list)  # they hold more

    @property
    def held(self) -> int:
        return 0 if self.prefix.is_filler else self.prefix.held + self.prefix.computed_tokens


@dataclass(frozen=True)
class RankPieces:
    """One rank's pieces in dictionary order."""

    order: Ints  # [pieces] indices into the step's arrays
    lengths: Ints  # [pieces]
    shared: Ints  # [pieces] tokens shared with the piece before
    budget: int
    attention_cost: float

    def tree(self, *, must_hold: bool) -> _Node:
        """With `must_hold`, a prefix that all the pieces share is held even if they fit one micro-batch."""
        roots = self._split(0, len(self.order), 0) if len(self.order) else []
        if must_hold and len(roots) == 1 and len(self.order) > 1:
            return _Node(FILLER, [], [self._hold(roots[0])])
        return self._node(FILLER, roots)

    def micro_batches(self, node: _Node, count: int | None = None) -> list[MicroBatch]:
        """The node's branches in the fewest micro-batches, or evenly in up to `count`. The costliest comes first."""
        if not node.branches:
            return []
        sizes, room = np.array([max(1, branch.tokens) for branch in node.branches]), max(1, self.budget - node.held)
        even = regroup(sizes, sizes, room, 1, count) if count else None
        groups = even[0] if even else group_members(pack_lengths(sizes, room))
        batches = [self._describe(node, [node.branches[n] for n in group]) for group in groups if len(group)]
        return sorted(batches, key=lambda batch: -batch.cost)

    def _split(self, start: int, end: int, depth: int) -> list[_Subtree]:
        edges = [start, *(start + 1 + np.flatnonzero(self.shared[start + 1 : end] <= depth)).tolist(), end]
        return [
            _Subtree(
                first, last, depth, int(self.lengths[first:last].sum() - self.shared[first + 1 : last].sum()) - depth
            )
            for first, last in pairwise(edges)
        ]

    def _common(self, subtree: _Subtree) -> int:
        return int(self.shared[subtree.start + 1 : subtree.end].min())

    def _node(self, prefix: MicroBatch, subtrees: list[_Subtree]) -> _Node:
        node = _Node(prefix)
        room = self.budget - node.held
        node.branches = [subtree for subtree in subtrees if subtree.tokens <= room]
        too_large = sorted((subtree for subtree in subtrees if subtree.tokens > room), key=lambda one: -one.tokens)
        node.children = [self._hold(subtree) for subtree in too_large]
        return node

    def _hold(self, subtree: _Subtree) -> _Node:
        """Follows the largest branch until the rest fits. One pass then holds a chat's history for all its answers."""
        held, depth, passed = subtree.fork, self._common(subtree), list[_Subtree]()
        while True:
            branches = self._split(subtree.start, subtree.end, depth)
            *others, largest = sorted(branches, key=lambda branch: branch.tokens)
            if largest.tokens <= self.budget - depth:
                break
            if max(branch.tokens for branch in (*passed, *others)) > self.budget - self._common(largest):
                break
            subtree, depth, passed = largest, self._common(largest), passed + others
        tokens, pairs = depth - held, int(causal_pairs(np.array(depth)) - causal_pairs(np.array(held)))
        cost, piece = tokens + self.attention_cost * pairs, int(self.order[subtree.start])
        prefix = replace(FILLER, computed_tokens=tokens, attention_pairs=pairs, cost=cost)
        return self._node(replace(prefix, held=held, prefix_piece=piece, is_prefix=True), passed + branches)

    def _describe(self, node: _Node, branches: list[_Subtree]) -> MicroBatch:
        branches = sorted(branches, key=lambda branch: (-branch.fork, branch.start))  # depth first
        members = np.concatenate([np.arange(branch.start, branch.end) for branch in branches])
        shared = np.concatenate([[branch.fork, *self.shared[branch.start + 1 : branch.end]] for branch in branches])
        tokens = sum(branch.tokens for branch in branches)
        tokens += FILLER_TOKENS * (node.held > 0 and tokens < FILLER_TOKENS)  # as `assemble` pads it
        pairs = int(causal_pairs(self.lengths[members]).sum() - causal_pairs(shared).sum())
        cost = tokens + self.attention_cost * pairs
        return MicroBatch(self.order[members], shared, False, tokens, pairs, cost, node.held, node.prefix.prefix_piece)


def with_held_prefixes(ranks: Sequence[RankPieces]) -> RankBatches | None:
    """None if no rank has a tree that is larger than a micro-batch."""
    if not any(rank.tree(must_hold=False).children for rank in ranks):
        return None
    return _in_step(ranks, [rank.tree(must_hold=True) for rank in ranks], 0)


def _in_step(ranks: Sequence[RankPieces], nodes: Sequence[_Node], depth: int) -> RankBatches:
    """Sharded ranks have to run their forward and backward passes in one order. Fillers make up the differences."""
    result: RankBatches = [[] for _ in ranks]
    free: list[list[int]] = [[] for _ in ranks]  # where a filler can give way to one of the node's micro-batches
    for children in zip_longest(*(node.children for node in nodes), fillvalue=_Node(FILLER)):
        for batches, slots, child, inner in zip(
            result, free, children, _in_step(ranks, children, depth + 1), strict=True
        ):
            batches.append(replace(child.prefix, is_prefix=True, depth=depth))
            if child.prefix.is_filler:
                slots += [len(batches) + n for n, batch in enumerate(inner) if not batch.is_prefix]
            batches += inner
    more = max(len(rank.micro_batches(node)) - len(slots) for rank, node, slots in zip(ranks, nodes, free, strict=True))
    for rank, node, batches, slots in zip(ranks, nodes, result, free, strict=True):
        slots += range(len(batches), len(batches) + more)
        batches += [replace(FILLER, depth=depth)] * more
        for slot, batch in zip(slots, rank.micro_batches(node, len(slots)), strict=False):
            batches[slot] = replace(batch, depth=batches[slot].depth)
    return result
