"""Which samples belong to one chat, and so to one side of the validation split.

Rows of one chat open alike, so they share the group of their first user turn. But an opening that a crowd of chats
share, such as a greeting or worked examples, tells no chat from another, and then a later turn decides.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sft_app.data.store.format import Store

Hashes = NDArray[np.uint64]
# A crowd is more chats than both of these. Fewer may be the branches of one conversation.
_CROWD, _CROWD_SHARE = 8, 0.02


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
    return np.split(groups, np.cumsum([len(store) for store in stores])[:-1])


def _by_opening(hashes: Hashes, depths: NDArray[np.int64]) -> Hashes:
    """Each sample's shortest opening that no crowd shares. `hashes` holds `depths[i]` of them for sample i."""
    ends = np.cumsum(depths)
    distinct, nodes = np.unique(hashes, return_inverse=True)
    # A whole chat is a last user turn that no other row goes on from.
    is_continued = np.zeros(len(distinct), bool)
    is_continued[np.delete(nodes, np.concatenate([ends - 1, ends - 2]))] = True
    last_turns, firsts = np.unique(nodes[ends - 2], return_index=True)
    is_whole = np.zeros(len(depths), bool)
    is_whole[firsts[~is_continued[last_turns]]] = True
    chats = np.bincount(nodes[np.repeat(is_whole, depths)], minlength=len(distinct))
    is_telling = chats[nodes] <= _most_chats(int(is_whole.sum()))
    is_telling[ends - 1] = True
    places = np.flatnonzero(is_telling)
    return hashes[places[np.searchsorted(places, ends - depths)]]


def _by_id(chat_ids: Hashes, groups: Hashes, depths: NDArray[np.int64], is_row: NDArray[np.bool_]) -> Hashes:
    """A chat takes the group of its opening row, so that a copy under another id stays beside it."""
    order = np.argsort(depths, kind="stable")
    distinct, firsts = np.unique(chat_ids[order], return_index=True)
    chats, opening = np.searchsorted(distinct, chat_ids), groups[order[firsts]]
    has_several_rows = np.bincount(chats[is_row], minlength=len(distinct)) > 1
    shared, counts = np.unique(opening[has_several_rows], return_counts=True)
    in_crowd = has_several_rows & np.isin(opening, shared[counts > _most_chats(len(distinct))])
    return np.where(in_crowd, distinct, opening)[chats]


def _most_chats(total: int) -> float:
    return max(_CROWD, _CROWD_SHARE * total)
