"""Cuts a micro-batch into short runs of queries, each with just the keys it may see."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from sft_app.model.attention.segments import Segments

# Softmax on a CPU takes twice as long on rows that are not whole vectors, and each new shape compiles its products.
_KEY_MULTIPLE = 32


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: Tensor
    open_keys: int  # so many of the first keys are seen by every query
    bias: Tensor  # (queries, 1, the other keys): 0 where seen, -inf elsewhere


def build_tiles(segments: Segments, window: int | None, rows: int, dtype: torch.dtype) -> list[Tile]:
    offsets, parents = segments.offsets, segments.parents
    lengths = np.diff(offsets)
    # Segments are in depth-first order, so a key is seen from itself up to the end of its subtree.
    subtree_end, first_position = offsets[1:], [0] * len(parents)
    for segment in reversed(range(len(parents))):
        if (parent := parents[segment]) >= 0:
            subtree_end[parent] = max(subtree_end[parent], subtree_end[segment])
    for segment, parent in enumerate(parents):
        if parent >= 0:
            first_position[segment] = first_position[parent] + lengths[parent]
    reach = np.repeat(subtree_end, lengths)
    position = np.arange(offsets[-1]) + np.repeat(np.subtract(first_position, offsets[:-1]), lengths)
    span = window or offsets[-1]

    tiles = []
    for start, end in _query_runs(segments, rows):
        own = position[start:end]
        keys = np.flatnonzero((reach[:end] > start) & (position[:end] > own.min() - span))
        seen_by_all = (keys < start) & (reach[keys] >= end) & (position[keys] > own.max() - span)
        open_keys = int(np.argmin(seen_by_all))
        rest, queries = keys[open_keys:], np.arange(start, end)[:, None]
        seen = (rest <= queries) & (queries < reach[rest]) & (position[rest] > own[:, None] - span)
        # The padding repeats a key of the tile's own, unseen, since a NaN in another sample's would get through.
        padding = (0, -len(keys) % _KEY_MULTIPLE)
        keys, seen = np.pad(keys, padding, "edge"), np.pad(seen, ((0, 0), padding))
        bias = segments.on_device(np.where(seen, 0, -np.inf).astype(np.float32)).to(dtype)
        tiles.append(Tile(slice(start, end), segments.on_device(keys), open_keys, bias[:, None]))
    return tiles


def _query_runs(segments: Segments, rows: int) -> list[tuple[int, int]]:
    """Short branches of one tree go together, and read their prefix once."""
    runs: list[tuple[int, int]] = []
    for start, end, parent in zip(segments.offsets, segments.offsets[1:], segments.parents, strict=False):
        if parent >= 0 and end - runs[-1][0] <= rows:
            runs[-1] = (runs[-1][0], end)
        else:
            runs.extend(pairwise([*range(start, end, rows), end]))
    return runs
