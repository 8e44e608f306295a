"""The samples of a tree are planned as one, so that they meet in a step and can share their prefixes."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from sft_app.packing.arrays import Ints
from sft_app.packing.bins import places_within
from sft_app.packing.mix import Lengths
from sft_app.packing.passes import Packs
from sft_app.packing.trees import Trees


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
        order, starts = trees.order, trees.starts.copy()
        lengths, firsts = corpus.lengths[order].astype(np.int64), np.flatnonzero(starts)
        ends = np.append(firsts[1:], len(order))
        is_large = (np.add.reduceat(lengths, firsts) > most_tokens) & (ends - firsts > 1)
        for first, end in zip(firsts[is_large].tolist(), ends[is_large].tolist(), strict=True):
            starts[first:end][cheapest_cuts(lengths[first:end], trees.shared[first:end], most_tokens)] = True
        firsts = np.flatnonzero(starts)
        totals = (np.add.reduceat(values, firsts).astype(np.int32) for values in (lengths, corpus.supervised[order]))
        labels = corpus.source_ids[order[firsts]], corpus.domain_ids[order[firsts]], corpus.sources, corpus.domains
        return cls(next(totals), next(totals), *labels, order, np.diff(firsts, append=len(order)))

    def unbundled(self, packs: Packs, corpus: Lengths) -> Packs:
        """The same packs, as pieces of the corpus."""
        counts, firsts = self.sizes[packs.samples], np.cumsum(self.sizes) - self.sizes
        samples = self.members[np.repeat(firsts[packs.samples], counts) + places_within(counts)].astype(np.int32)
        return Packs(samples, np.zeros_like(samples), corpus.lengths[samples], packs.totals(counts))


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
