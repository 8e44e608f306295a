"""Cuts a micro-batch into short runs of queries, each with just the keys it may see, and stacks those of a size."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sft_app.model.attention.segments import Segments

# Softmax on a CPU takes twice as long on rows that are not whole vectors.
_KEY_MULTIPLE = 32
# In units of rows² scores: what the calls for one more stack cost, and the largest size of a stack.
_CALL_COST, _STACK_LIMIT = 0.5, 8
_OPEN_STACKS = 4  # how many of the latest stacks a tile may join


@dataclass(frozen=True)
class Stack:
    """Tiles padded to one shape, which one batched product serves."""

    tiles: int
    rows: int  # queries in each tile
    keys: Tensor  # the indices of each tile's keys, one tile after another
    open_keys: int  # how many of a tile's first keys every query sees
    bias: Tensor  # (tiles, rows, 1, the other keys): 0 where seen, -inf elsewhere

    @property
    def width(self) -> int:
        return len(self.keys) // self.tiles


@dataclass(frozen=True)
class Tiling:
    """A slot holds one token's queries for one key head. Slots are in the order of stack, key head, tile and row."""

    stacks: list[Stack]  # the narrowest first
    sources: Tensor  # for each slot: token * key heads + key head
    slots: Tensor  # the inverse
    padding: Tensor  # the slots that only repeat another


@dataclass(frozen=True)
class _Tile:
    queries: NDArray[np.int64]
    keys: NDArray[np.int64]
    open_keys: int
    seen: NDArray[np.bool_]  # (queries, the other keys)

    @property
    def width(self) -> int:
        return -(-len(self.keys) // _KEY_MULTIPLE) * _KEY_MULTIPLE


def build_tiles(segments: Segments, window: int | None, rows: int, key_heads: int, dtype: torch.dtype) -> Tiling:
    stacks, sources, real = [], [], []
    for tiles in sorted(_alike(list(_tiles(segments, window, rows)), rows), key=lambda tiles: tiles[-1].width):
        stacks.append(_stack(tiles, segments, dtype))
        height = stacks[-1].rows
        tokens = np.concatenate([_padded(tile.queries, height) for tile in tiles]) - segments.held
        sources.append((tokens * key_heads + np.arange(key_heads)[:, None]).ravel())
        real += [np.arange(height) < len(tile.queries) for tile in tiles] * key_heads
    source, is_real = np.concatenate(sources), np.concatenate(real)
    slots = np.flatnonzero(is_real)[np.argsort(source[is_real])]
    return Tiling(stacks, *map(segments.on_device, (source, slots, np.flatnonzero(~is_real))))


def _padded(tokens: NDArray[np.int64], length: int) -> NDArray[np.int64]:
    """Repeats the tile's last token, since a NaN in another sample's token would get through a weight of zero."""
    return np.pad(tokens, (0, length - len(tokens)), "edge")


def _stack(tiles: list[_Tile], segments: Segments, dtype: torch.dtype) -> Stack:
    rows, width = max(len(tile.queries) for tile in tiles), tiles[-1].width
    open_keys = min(tile.open_keys for tile in tiles)
    bias = np.full((len(tiles), rows, 1, width - open_keys), -np.inf, dtype=np.float32)
    for tile_bias, tile in zip(bias[:, :, 0], tiles, strict=True):
        first, end = tile.open_keys - open_keys, len(tile.keys) - open_keys
        tile_bias[:, :first] = 0
        tile_bias[:, first:end][np.pad(tile.seen, ((0, rows - len(tile.queries)), (0, 0)), "edge")] = 0
    keys = np.concatenate([_padded(tile.keys, width) for tile in tiles])
    return Stack(len(tiles), rows, segments.on_device(keys), open_keys, segments.on_device(bias).to(dtype))


def _alike(tiles: list[_Tile], rows: int) -> list[list[_Tile]]:
    """A tile joins a stack if the padding that this adds costs less than separate calls. The widest comes last."""
    stacks: list[list[_Tile]] = []
    heights: list[int] = []
    for tile in sorted(tiles, key=lambda tile: tile.width):
        chosen, least = None, len(tile.queries) * tile.width + _CALL_COST * rows**2
        for number in range(len(stacks))[-_OPEN_STACKS:]:
            count, height = len(stacks[number]), max(heights[number], len(tile.queries))
            added = (count + 1) * height * tile.width - count * heights[number] * stacks[number][-1].width
            # A tile of few rows has few scores, and still gathers all its keys.
            fits = (count + 1) * max(height, rows // 4) * tile.width <= _STACK_LIMIT * rows**2
            if fits and added <= least:
                chosen, least = number, added
        if chosen is None:
            stacks.append([tile])
            heights.append(len(tile.queries))
        else:
            stacks[chosen].append(tile)
            heights[chosen] = max(heights[chosen], len(tile.queries))
    return stacks


def _tiles(segments: Segments, window: int | None, rows: int) -> Iterator[_Tile]:
    offsets, parents = segments.offsets, segments.parents
    lengths = np.diff(offsets)
    first_position = [0] * len(parents)
    for segment, parent in enumerate(parents):
        if parent >= 0:
            first_position[segment] = first_position[parent] + lengths[parent]
    reach = np.repeat(segments.subtree_ends(), lengths)
    position = np.arange(offsets[-1]) + np.repeat(np.subtract(first_position, offsets[:-1]), lengths)
    span = window or offsets[-1]

    for start, end in _query_runs(segments, rows):
        query_position = position[start:end]
        keys = np.flatnonzero((reach[:end] > start) & (position[:end] > query_position.min() - span))
        seen_by_all = (keys < start) & (reach[keys] >= end) & (position[keys] > query_position.max() - span)
        open_keys = int(np.argmin(seen_by_all))
        rest, queries = keys[open_keys:], np.arange(start, end)[:, None]
        seen = (rest <= queries) & (queries < reach[rest]) & (position[rest] > query_position[:, None] - span)
        yield _Tile(queries[:, 0], keys, open_keys, seen)


def _query_runs(segments: Segments, rows: int) -> list[tuple[int, int]]:
    """Short branches of one tree go together, and read their prefix once."""
    runs: list[tuple[int, int]] = []
    for start, end, parent in zip(segments.offsets, segments.offsets[1:], segments.parents, strict=False):
        if end <= segments.held:
            continue
        if runs and parent >= 0 and end - runs[-1][0] <= rows:
            runs[-1] = (runs[-1][0], end)
        else:
            runs.extend(pairwise([*range(start, end, rows), end]))
    return runs
