"""Best-fit decreasing, one pack at a time, on the histogram of lengths.

A pack opens with the longest sample left, and each gap takes the sample that fits it best. That choice of lengths is
repeated while the histogram can supply it, so the Python loop runs over distinct lengths, however many samples there
are.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sft_app.packing.arrays import Ints

OPEN_PACK = -1
# Closing a smaller gap than this share of a pack would use up short samples that later packs need more.
_TOLERATED_GAP = 0.002
_UNDO_DEPTH = 2


class _Unpacked:
    """The lengths not yet packed. Bit sets find the best fit, or an exact pair, in one operation."""

    def __init__(self, lengths: Ints) -> None:
        histogram = np.bincount(lengths)
        self.counts: list[int] = histogram.tolist()
        self._top = len(histogram) - 1
        self._present = _bit_set(histogram > 0)
        self._mirrored = _bit_set(histogram[::-1] > 0)

    def add(self, length: int, count: int) -> None:
        before = self.counts[length]
        self.counts[length] += count
        if (before == 0) != (self.counts[length] == 0):
            self._present ^= 1 << length
            self._mirrored ^= 1 << (self._top - length)

    def longest(self, at_most: int | None = None) -> int:
        """The longest unpacked length up to `at_most`, or 0 if there is none."""
        fitting = self._present if at_most is None or at_most >= self._top else self._present & ((2 << at_most) - 1)
        return max(fitting.bit_length() - 1, 0)

    def pair(self, total: int, at_least: int) -> list[int]:
        """The two most equal lengths that add up to `total`, if there are any."""
        shift = self._top - total
        matches = self._present & (self._mirrored >> shift if shift >= 0 else self._mirrored << -shift)
        half = total // 2
        if total % 2 or half > self._top or self.counts[half] < 2:
            half = (total - 1) // 2
        shorter = (matches & ((2 << half) - 1)).bit_length() - 1
        return [total - shorter, shorter] if shorter >= at_least else []


def _bit_set(flags: np.ndarray) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def pack_lengths(lengths: Ints, capacity: int, bucket_limits: Sequence[int] = (), open_room: int = 0) -> Ints:
    """The pack of each length, from 0. Equal lengths are used in the order given; one over `capacity` stands alone.

    `open_room` is the room left in an earlier pack, which is filled first. Its lengths get OPEN_PACK.
    """
    if len(lengths) == 0:
        return np.empty(0, dtype=np.int64)
    unpacked, tolerated = _Unpacked(lengths), int(capacity * _TOLERATED_GAP)
    taken: list[int] = []
    _fill(unpacked, taken, open_room, 1, tolerated)
    # One entry for each length in each choice: the length, how many a pack holds, the first pack, the pack count.
    entries = [(length, count, OPEN_PACK, 1) for length, count in Counter(taken).items()]
    packs = 0
    while opener := unpacked.longest():
        unpacked.add(opener, -1)
        taken, room = [opener], max(capacity - opener, 0)
        if bucket := bisect_left(bucket_limits, opener):
            room = _fill(unpacked, taken, room, bucket_limits[bucket - 1] + 1, tolerated)
        _fill(unpacked, taken, room, 1, tolerated)
        choice = Counter(taken)
        repeats = min(unpacked.counts[length] // count for length, count in choice.items())
        for length, count in choice.items():
            unpacked.add(length, -count * repeats)
            entries.append((length, count, packs, repeats + 1))
        packs += repeats + 1
    return _assign(lengths, entries)


def _fill(unpacked: _Unpacked, taken: list[int], room: int, at_least: int, tolerated: int) -> int:
    """Move lengths of `at_least` or more from `unpacked` to `taken`, and return the room left."""
    while (length := unpacked.longest(room)) >= at_least:
        count = min(unpacked.counts[length], room // length)
        unpacked.add(length, -count)
        taken += [length] * count
        room -= length * count
    if room <= tolerated or not unpacked.longest():
        return room
    # Nothing fits the gap. Look for a pair that fills it exactly, in place of the last one or two taken.
    undone = taken[max(1, len(taken) - _UNDO_DEPTH) :]
    for depth, length in enumerate(reversed(undone), 1):
        unpacked.add(length, 1)
        if pair := unpacked.pair(room + sum(undone[-depth:]), at_least):
            taken[-depth:] = pair
            for member in pair:
                unpacked.add(member, -1)
            return 0
    for length in undone:
        unpacked.add(length, -1)
    return room


def _assign(lengths: Ints, entries: list[tuple[int, int, int, int]]) -> Ints:
    """Give the entries' places to the samples: both are sorted by length, and then matched one to one."""
    _, per_pack, first_pack, packs = np.array(sorted(entries, key=lambda entry: entry[0])).T
    places = per_pack * packs
    result = np.empty(len(lengths), dtype=np.int64)
    narrow = lengths.astype(np.uint16) if lengths.max() < 2**16 else lengths  # NumPy radix-sorts 16-bit keys
    within_entry = places_within(places) // np.repeat(per_pack, places)
    result[np.argsort(narrow, kind="stable")] = np.repeat(first_pack, places) + within_entry
    return result


def places_within(sizes: Ints) -> Ints:
    """0, 1, ... counted anew in each group: [2, 3] gives [0, 1, 0, 1, 2]."""
    places = np.arange(sizes.sum())
    places -= np.repeat(np.cumsum(sizes) - sizes, sizes)
    return places


def group_members(groups: Ints) -> list[Ints]:
    """For each group number in use, the rising indices that have it."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(groups) else []
