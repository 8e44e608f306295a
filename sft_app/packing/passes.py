"""One pass over a set of samples: each once, in packs, in a random order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sft_app.packing.arrays import Ints
from sft_app.packing.bins import OPEN_PACK, pack_lengths, places_within

Cutting = Literal["none", "split", "wrapped"]
# Samples packed at once. It bounds the temporary arrays, and keeps the time linear in the corpus.
_WINDOW = 2**20


@dataclass(frozen=True)
class PackRules:
    max_length: int
    capacity: int  # of a planned pack; at most max_length
    bucket_limits: tuple[int, ...]
    cutting: Cutting


@dataclass(frozen=True)
class Packs:
    """Pieces in the order of training, and how many of them each pack holds."""

    samples: Ints  # [pieces] index in the corpus
    starts: Ints  # [pieces]
    lengths: Ints  # [pieces]
    sizes: Ints  # [packs]

    def totals(self, values: Ints | np.ndarray) -> np.ndarray:
        """The sum over each pack of a value given for each piece."""
        running = np.zeros(len(values) + 1, dtype=np.result_type(values, np.int64))
        np.cumsum(values, out=running[1:])
        return np.diff(running[np.cumsum(self.sizes)], prepend=0)

    def take(self, packs: Ints) -> "Packs":
        pieces = _members(self.sizes, packs)
        return Packs(self.samples[pieces], self.starts[pieces], self.lengths[pieces], self.sizes[packs])

    @staticmethod
    def join(parts: Sequence["Packs"]) -> "Packs":
        if len(parts) == 1:
            return parts[0]
        columns = [(part.samples, part.starts, part.lengths, part.sizes) for part in parts]
        return Packs(*(np.concatenate(column) for column in zip(*columns, strict=True)))


def _members(sizes: Ints, packs: Ints) -> Ints:
    pieces = places_within(sizes[packs])
    pieces += np.repeat((np.cumsum(sizes) - sizes)[packs], sizes[packs])
    return pieces


def random_order(*key: int) -> np.random.RandomState:
    """RandomState's algorithms are frozen, unlike Generator's, so a run resumes under any NumPy release."""
    return np.random.RandomState(np.random.PCG64(key))


def pack_pass(samples: Ints, lengths: Ints, rules: PackRules, rng: np.random.RandomState, open_room: int = 0) -> Packs:
    """Pack `samples`, whose lengths are `lengths`. The least full pack comes last.

    With `open_room`, the first pack (perhaps empty) is what goes into that much room in the last pass's last pack.
    """
    if rules.cutting == "wrapped":
        order = rng.permutation(len(samples))
        return _wrap(samples[order], lengths[order], rules.capacity, open_room)
    starts = np.zeros(len(samples), dtype=np.int32)
    if rules.cutting == "split":
        counts = -(-lengths // rules.max_length)
        starts = (places_within(counts) * rules.max_length).astype(np.int32)
        samples, lengths = np.repeat(samples, counts), np.minimum(np.repeat(lengths, counts) - starts, rules.max_length)
    order, sizes = _best_fit(lengths, rules, rng, open_room)
    return Packs(samples[order], starts[order], lengths[order], sizes)


def _best_fit(lengths: Ints, rules: PackRules, rng: np.random.RandomState, open_room: int) -> tuple[Ints, Ints]:
    """Pack random windows in turn, each with the worse packs of the one before. Returns the order and the pack sizes.

    There are at least two windows: packing everything at once would give the same packs in every epoch.
    """
    shuffled = np.arange(len(lengths), dtype=np.int32)
    rng.shuffle(shuffled)
    windows = np.array_split(shuffled, max(2, -(-len(lengths) // _WINDOW)))
    room, carried = open_room, shuffled[:0]
    opening, members, sizes = [], [], []
    for window in windows:
        pool = np.concatenate([carried, window])
        pool_lengths = lengths[pool]
        packs = pack_lengths(pool_lengths, rules.capacity, rules.bucket_limits, room)
        closed = packs != OPEN_PACK
        opening.append(pool[~closed])
        room -= int(pool_lengths[~closed].sum())
        pool, packs = pool[closed], packs[closed]
        tokens = np.bincount(packs, pool_lengths[closed])
        keep = np.ones(len(tokens), dtype=bool)
        if window is not windows[-1] and len(tokens):
            keep = tokens >= np.sort(tokens)[len(tokens) // 2]
            keep[tokens.argmin()] = False
        kept = keep[packs]
        carried = pool[~kept]
        members.append(pool[kept][np.argsort(packs[kept], kind="stable")])
        sizes.append(np.bincount(packs)[keep])

    all_sizes = np.concatenate(sizes)
    # Shuffling all the packs hides both the sorting and the windows from the order of steps.
    pack_order = rng.permutation(len(all_sizes))
    if len(tokens):
        emptiest = len(all_sizes) - len(tokens) + tokens.argmin()
        pack_order = np.append(pack_order[pack_order != emptiest], emptiest)
    order = np.concatenate([*opening, np.concatenate(members)[_members(all_sizes, pack_order)]])
    ordered_sizes = all_sizes[pack_order]
    return order, np.insert(ordered_sizes, 0, sum(map(len, opening))) if open_room else ordered_sizes


def _wrap(samples: Ints, lengths: Ints, capacity: int, open_room: int) -> Packs:
    """One stream, cut wherever a pack ends."""
    ends = np.cumsum(lengths, dtype=np.int64) + (capacity - open_room if open_room else 0)
    begins = ends - lengths
    counts = (ends - 1) // capacity - begins // capacity + 1
    begins, ends = np.repeat(begins, counts), np.repeat(ends, counts)
    packs = begins // capacity + places_within(counts)
    first, last = np.maximum(begins, packs * capacity), np.minimum(ends, (packs + 1) * capacity)
    starts, piece_lengths = (first - begins).astype(np.int32), (last - first).astype(np.int32)
    return Packs(np.repeat(samples, counts), starts, piece_lengths, np.bincount(packs))
