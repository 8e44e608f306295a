"""Adds replay samples to a plan's steps. The other samples stay in the steps that they have without replay."""

from dataclasses import dataclass, replace

import numpy as np

from sft_app.config.fields import Auto
from sft_app.packing.arrays import Ints
from sft_app.packing.mix import Lengths, MixRow
from sft_app.packing.passes import Packs, random_order

USUAL_FRACTION = 0.2
_STREAM = 2**31  # keeps the order apart from those of epochs and sources


@dataclass(frozen=True)
class Replay:
    corpus: Lengths  # the planned samples, and then those to replay
    first: int  # the index of the first one to replay
    fraction: float | Auto  # of a step's tokens
    common_prompt: int = 0  # tokens that the planned samples share, and that count once in a step

    @property
    def domain(self) -> str:
        return self.corpus.domains[int(self.corpus.domain_ids[self.first])]

    def with_targets_for_the_rest(self, rows: list[MixRow]) -> list[MixRow]:
        """Sources' weights divide what replay leaves."""
        rest = 1 - sum(row.planned_share for row in rows if row.name == self.domain)
        return [replace(row, target_share=row.target_share * rest if row.target_share else None) for row in rows]

    def added_to(self, packs: Packs, step_ends: Ints, seed: int, capacity: int) -> tuple[Packs, Ints]:
        """The packs and step ends with replay packs at the end of each step. A longer run starts in the same way."""
        pack_steps = np.repeat(np.arange(len(step_ends)), np.diff(step_ends, prepend=0))
        packs, lengths = packs.take(np.arange(len(pack_steps))), self.corpus.lengths[self.first :]
        counted = np.bincount(pack_steps, packs.totals(np.maximum(packs.lengths - self.common_prompt, 1)))
        # A very small step would seldom get a sample, and the model would forget in between.
        fraction, least = (USUAL_FRACTION, lengths.mean()) if self.fraction == "auto" else (self.fraction, 0)
        # A second copy of a sample in one step would teach nothing more.
        budgets = np.clip((counted + self.common_prompt) * fraction / (1 - fraction), least, lengths.sum())
        passes = range(int(budgets.sum() // lengths.sum()) + 1)
        order = np.concatenate([random_order(seed, _STREAM, number).permutation(len(lengths)) for number in passes])
        starts = np.cumsum(lengths[order], dtype=np.int64) - lengths[order]
        steps = np.searchsorted(np.cumsum(budgets), starts + lengths[order] / 2)
        order, starts, steps = (values[steps < len(budgets)] for values in (order, starts, steps))
        places = (starts - starts[np.searchsorted(steps, steps)]) // capacity
        firsts = np.flatnonzero(np.diff(steps, prepend=-1) | np.diff(places, prepend=-1))
        samples = (order + self.first).astype(np.int32)
        added = Packs(samples, np.zeros_like(samples), lengths[order], np.diff(firsts, append=len(order)))
        pack_steps = np.append(pack_steps, steps[firsts])
        return Packs.join([packs, added]).take(np.argsort(pack_steps, kind="stable")), np.bincount(pack_steps).cumsum()
