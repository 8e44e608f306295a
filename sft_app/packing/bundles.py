"""Samples that begin with the same image are planned as one, so that they meet in a step and can share it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sft_app.packing.arrays import Ints
from sft_app.packing.bins import places_within
from sft_app.packing.mix import Lengths
from sft_app.packing.passes import Packs, random_order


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
    def of(cls, corpus: Lengths, prefixes: NDArray[np.uint64], *, most_tokens: int, seed: int) -> "Bundles":
        """Bundles a source's samples with equal `prefixes`, other than 0. Those beyond `most_tokens` start another."""
        # Shuffled, so that a sorted file whose rows all have one image still gives mixed steps.
        order = random_order(seed).permutation(len(prefixes))
        order = order[np.lexsort((prefixes[order], corpus.source_ids[order]))]
        prefixes, source_ids, lengths = prefixes[order], corpus.source_ids[order], corpus.lengths[order]
        continues = np.zeros(len(order), bool)
        continues[1:] = (prefixes[1:] == prefixes[:-1]) & (source_ids[1:] == source_ids[:-1]) & (prefixes[1:] != 0)
        tokens = 0
        for index in np.flatnonzero(continues).tolist():
            tokens = (tokens if continues[index - 1] else int(lengths[index - 1])) + int(lengths[index])
            continues[index] = tokens <= most_tokens
        firsts = np.flatnonzero(~continues)
        totals = (np.add.reduceat(values, firsts).astype(np.int32) for values in (lengths, corpus.supervised[order]))
        labels = source_ids[firsts], corpus.domain_ids[order[firsts]], corpus.sources, corpus.domains
        return cls(next(totals), next(totals), *labels, order, np.diff(firsts, append=len(order)))

    def unbundled(self, packs: Packs, corpus: Lengths) -> Packs:
        """The same packs, as pieces of the corpus."""
        counts, firsts = self.sizes[packs.samples], np.cumsum(self.sizes) - self.sizes
        samples = self.members[np.repeat(firsts[packs.samples], counts) + places_within(counts)].astype(np.int32)
        return Packs(samples, np.zeros_like(samples), corpus.lengths[samples], packs.totals(counts))
