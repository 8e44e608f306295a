"""Find the prefix tree of a set of samples from their token ids.

In dictionary order, samples that share a prefix stand side by side. So the whole tree is that order, with one number
for each sample: how many leading tokens it shares with the one before.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from sft_app.data.images.files import PlacedImage
from sft_app.packing.arrays import Ints

# A shared run becomes a separate segment. Below this length, that costs attention more than it saves.
MIN_SHARED_RUN = 8


def find_prefixes(rows: Sequence[Ints], min_run: int = MIN_SHARED_RUN) -> tuple[Ints, Ints]:
    """Sorts the rows by their tokens. Returns that order, and how many tokens each shares with the row before."""
    keys = [np.asarray(row, dtype=np.int32).tobytes() for row in rows]
    order = sorted(range(len(rows)), key=keys.__getitem__)
    shared = np.zeros(len(rows), dtype=np.int64)
    shared[1:] = [common_length(rows[left], rows[right]) for left, right in pairwise(order)]
    return np.array(order, dtype=np.int64), _without_short_runs(shared, min_run)


def with_image_numbers(rows: Sequence[Ints], images: Sequence[Sequence[PlacedImage]]) -> list[Ints]:
    """Different images have equal tokens. Here each has a negative number of its own in their place."""
    numbers: dict[str, int] = {}
    numbered = []
    for row, placed in zip(rows, images, strict=True):
        numbered.append(np.array(row) if placed else row)
        for start, end, file, _ in placed:
            numbered[-1][start:end] = -1 - numbers.setdefault(file.hash, len(numbers))
    return numbered


def common_length(left: Ints, right: Ints) -> int:
    length = min(len(left), len(right))
    differs = left[:length] != right[:length]
    first = int(differs.argmax())
    return first if differs[first] else length


def shared_within(shared: Ints, members: Ints) -> Ints:
    """Recomputes `shared` for a subset of the sorted rows. `members` are their ascending indices."""
    result = np.zeros(len(members), dtype=np.int64)
    if len(members) > 1:
        result[1:] = np.minimum.reduceat(shared[1 : members[-1] + 1], members[:-1])
    return result


def _without_short_runs(shared: Ints, min_run: int) -> Ints:
    """Walk down from the root, and undo each fork that comes less than `min_run` tokens after the last one kept."""
    kept = np.zeros_like(shared)
    pending = [(1, len(shared), 0)]
    while pending:
        start, end, kept_depth = pending.pop()
        depths = shared[start:end]
        if depths.max(initial=0) - kept_depth < min_run:
            kept[start:end] = kept_depth
            continue
        depth = int(depths.min())
        if depth - kept_depth >= min_run:
            kept_depth = depth
        forks = start + np.flatnonzero(depths == depth)
        kept[forks] = kept_depth
        edges = [start - 1, *forks.tolist(), end]
        pending += [(left + 1, right, kept_depth) for left, right in pairwise(edges) if right > left + 1]
    return kept
