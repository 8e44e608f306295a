"""The samples of a tree are planned as one, so that they meet in a step and can share their prefixes."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from sft_app.packing.arrays import Ints
from sft_app.packing.bins import pack_lengths, places_within
from sft_app.packing.mix import Lengths
from sft_app.packing.passes import Packs
from sft_app.packing.trees import Trees

# Steps count as full at this rate. To reach it, bundles are cut to these parts of a step, for this much more work.
_FULL, _PARTS, _MOST_WORK = 0.9, (2, 4), 1.1


@dataclass(frozen=True)
class Bundles:
    """To the planner, this is a corpus with one sample for each bundle."""

    lengths: Ints
    supervised: Ints
    source_ids: Ints
    domain_ids: Ints
    sources: tuple[str, ...]
    domains: tuple[str, ...]
    members: Ints  # [samples] indices into the corpus, bundle after bundle
    sizes: Ints  # [bundles]

    @classmethod
    def of(cls, corpus: Lengths, trees: Trees, *, most_tokens: int) -> "Bundles":
        """A bundle is a whole tree, or a part of one that has more than `most_tokens`."""
        order, lengths = trees.order, corpus.lengths[trees.order].astype(np.int64)
        firsts = _cut(np.flatnonzero(trees.starts), True, lengths, trees.shared, most_tokens)
        if not trees.has_images:  # each part would need the tower again
            firsts = _filling_steps(firsts, lengths, trees, most_tokens)
        totals = (np.add.reduceat(values, firsts).astype(np.int32) for values in (lengths, corpus.supervised[order]))
        labels = corpus.source_ids[order[firsts]], corpus.domain_ids[order[firsts]], corpus.sources, corpus.domains
        return cls(next(totals), next(totals), *labels, order, np.diff(firsts, append=len(order)))

    def unbundled(self, packs: Packs, corpus: Lengths) -> Packs:
        """The same packs, as pieces of the corpus."""
        counts, firsts = self.sizes[packs.samples], np.cumsum(self.sizes) - self.sizes
        samples = self.members[np.repeat(firsts[packs.samples], counts) + places_within(counts)].astype(np.int32)
        return Packs(samples, np.zeros_like(samples), corpus.lengths[samples], packs.totals(counts))


def _filling_steps(firsts: Ints, lengths: Ints, trees: Trees, step_tokens: int) -> Ints:
    """Bundles of nearly a step's size leave gaps. Those are cut further, unless that would compute much more."""
    prompt, allowed = float(np.median(trees.shared[trees.starts])), math.inf
    trial = firsts
    for parts in (*_PARTS, None):
        if (sizes := np.add.reduceat(lengths, trial)).max() < (1 - _FULL) * step_tokens:
            break
        steps = pack_lengths(sizes, step_tokens)
        fill = np.bincount(steps, sizes) / step_tokens
        work = (lengths - trees.shared).sum() + (trees.shared[trial] - prompt).clip(0).sum() + prompt * len(fill)
        if work > allowed:
            break
        firsts, allowed = trial, min(allowed, _MOST_WORK * work)
        if not parts or fill.sum() - fill.min() >= _FULL * (len(fill) - 1):
            break
        trial = _cut(firsts, fill[steps] < _FULL, lengths, trees.shared, step_tokens // parts)
    return firsts


def _cut(firsts: Ints, may_cut: np.ndarray | bool, lengths: Ints, shared: Ints, most_tokens: int) -> Ints:
    """From where each bundle begins, to where they do once those over `most_tokens` are cut."""
    ends, found = np.append(firsts[1:], len(lengths)), [firsts]
    is_large = may_cut & (np.add.reduceat(lengths, firsts) > most_tokens) & (ends - firsts > 1)
    for first, end in zip(firsts[is_large].tolist(), ends[is_large].tolist(), strict=True):
        found.append(first + np.array(cheapest_cuts(lengths[first:end], shared[first:end], most_tokens)))
    return np.unique(np.concatenate(found))


def cheapest_cuts(lengths: Ints, costs: Ints, most_tokens: int) -> list[int]:
    """Where parts begin, so that each has at most `most_tokens` or one sample, at the least sum of `costs` there."""
    before, previous = [0, *np.cumsum(lengths).tolist()], []
    starts: deque[tuple[int, int]] = deque()  # those that are in reach, each with its least cost, which rises
    least = 0
    for index, cost in enumerate(costs.tolist()):
        total = least + (cost + 1) * (index > 0)  # of two equal sums, the one with fewer cuts wins
        while starts and starts[-1][1] >= total:
            starts.pop()
        starts.append((index, total))
        while len(starts) > 1 and before[index + 1] - before[starts[0][0]] > most_tokens:
            starts.popleft()
        previous.append(starts[0][0])
        least = starts[0][1]
    cuts = [previous[-1]]
    while cuts[-1]:
        cuts.append(previous[cuts[-1] - 1])
    return cuts[::-1]
