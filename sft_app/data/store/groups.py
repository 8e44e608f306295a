"""Which samples belong to one chat, and so to one side of the validation split.

Rows of one chat start with the same turns (their "opening"), so they are grouped by their first user turn. Where many
chats share an opening, such as a greeting or few-shot examples, it cannot tell them apart, and a later turn decides.
Rows with images are grouped by those.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sft_app.data.store.format import Store

Hashes = NDArray[np.uint64]
# An opening is common if it starts more chats than this count and this share. Fewer may be branches of one chat.
_COMMON, _COMMON_SHARE = 8, 0.02
_COMMON_IMAGE_SHARE = 0.2  # of the rows with images


def chat_groups(stores: Sequence[Store]) -> list[Hashes]:
    """For each store, the group of each sample. A row of one exchange keeps the hash of its prompt."""
    groups = np.concatenate([store.numbers("group") for store in stores])
    openings = pa.chunked_array(
        [chunk for store in stores for chunk in store.table["openings"].chunks], pa.large_list(pa.uint64())
    ).combine_chunks()
    depths = np.asarray(openings.value_lengths().to_numpy(), np.int64)
    if depths.max(initial=0) > 2:
        groups[depths > 0] = _by_opening(openings.flatten().to_numpy(), depths[depths > 0])
    chat_ids = np.concatenate([store.numbers("chat") for store in stores])
    if (named := chat_ids != 0).any():
        is_row = np.concatenate([store.parts <= 1 for store in stores])
        groups[named] = _by_id(chat_ids[named], groups[named], depths[named], is_row[named])
    if any(len(store.images) for store in stores):
        _join_by_images(groups, stores, chat_ids, is_free=depths > 0)
    return np.split(groups, np.cumsum([len(store) for store in stores])[:-1])


def _by_opening(hashes: Hashes, depths: NDArray[np.int64]) -> Hashes:
    """The hash of each sample's shortest opening that is not common. `hashes` has `depths[i]` entries for sample i."""
    ends = np.cumsum(depths)
    distinct, nodes = np.unique(hashes, return_inverse=True)
    # Chats are counted by their last user turns that no other row continues.
    is_continued = np.zeros(len(distinct), bool)
    is_continued[np.delete(nodes, np.concatenate([ends - 1, ends - 2]))] = True
    last_turns, firsts = np.unique(nodes[ends - 2], return_index=True)
    is_whole = np.zeros(len(depths), bool)
    is_whole[firsts[~is_continued[last_turns]]] = True
    chats = np.bincount(nodes[np.repeat(is_whole, depths)], minlength=len(distinct))
    is_distinctive = chats[nodes] <= _common_threshold(int(is_whole.sum()))
    is_distinctive[ends - 1] = True
    places = np.flatnonzero(is_distinctive)
    return hashes[places[np.searchsorted(places, ends - depths)]]


def _by_id(chat_ids: Hashes, groups: Hashes, depths: NDArray[np.int64], is_row: NDArray[np.bool_]) -> Hashes:
    """Rows with one chat id take the group of the shortest, so that a copy under another id gets the same group."""
    order = np.argsort(depths, kind="stable")
    distinct, firsts = np.unique(chat_ids[order], return_index=True)
    chats, opening = np.searchsorted(distinct, chat_ids), groups[order[firsts]]
    has_several_rows = np.bincount(chats[is_row], minlength=len(distinct)) > 1
    shared, counts = np.unique(opening[has_several_rows], return_counts=True)
    is_common = has_several_rows & np.isin(opening, shared[counts > _common_threshold(len(distinct))])
    return np.where(is_common, distinct, opening)[chats]


def _join_by_images(groups: Hashes, stores: Sequence[Store], chat_ids: Hashes, is_free: NDArray[np.bool_]) -> None:
    """Rows with an image in common get one group, whatever they ask. A logo that many rows have joins none."""
    firsts = np.cumsum([0, *map(len, stores)])
    samples = np.concatenate([store.images.samples + first for store, first in zip(stores, firsts, strict=False)])
    keys = np.concatenate([store.images.numbers("key") for store in stores])
    # All samples of a row go together, also those from before its first image.
    rows = np.cumsum(np.concatenate([store.parts <= 1 for store in stores]), dtype=np.uint64)
    pairs = np.unique(np.stack([rows[samples], keys], axis=1)[is_free[samples]], axis=0)
    _, which, counts = np.unique(pairs[:, 1], return_inverse=True, return_counts=True)
    pairs = pairs[counts[which] <= max(_COMMON, _COMMON_IMAGE_SHARE * len(np.unique(pairs[:, 0])))]
    chats = np.unique(np.stack([rows, chat_ids], axis=1)[is_free & (chat_ids != 0)], axis=0)
    pairs = np.concatenate([pairs, chats[np.isin(chats[:, 1], chats[np.isin(chats[:, 0], pairs[:, 0]), 1])]])
    pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]

    joined: dict[int, int] = {}

    def root(key: int) -> int:
        while key in joined:
            joined[key] = joined.get(joined[key], joined[key])  # halves the path
            key = joined[key]
        return key

    for index in np.flatnonzero(pairs[1:, 0] == pairs[:-1, 0]).tolist():
        low, high = sorted(map(root, pairs[index : index + 2, 1].tolist()))
        if low != high:
            joined[high] = low
    has_key = np.isin(rows, pairs[:, 0])
    found = pairs[np.searchsorted(pairs[:, 0], rows[has_key]), 1]
    groups[has_key] = np.fromiter(map(root, map(int, found)), np.uint64, len(found))


def _common_threshold(total: int) -> float:
    return max(_COMMON, _COMMON_SHARE * total)
