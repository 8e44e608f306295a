"""Finds the samples that begin alike, as those of one chat, one document or one image do.

It sorts a block of tokens at a time, and only while a sample still shares its start with another. So it reads each
shared token once, and holds a few numbers for each sample.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from sft_app.data.corpus import Corpus
from sft_app.data.spacing import evenly_spaced
from sft_app.packing.arrays import Ints
from sft_app.packing.passes import random_order
from sft_app.packing.prefixes import find_prefixes, with_image_numbers
from sft_app.packing.step import images_of

_BLOCK, _SAMPLES_AT_ONCE = 32, 2**16
_FACTORS = random_order(0).randint(1, 2**62, _BLOCK, np.uint64) * np.uint64(2) + np.uint64(1)
# A prefix is a common prompt, and makes no tree, if more chats have it than this count and this share, or than half.
_COMMON, _COMMON_SHARE = 16, 0.02
# Beyond a common prompt, a tree's samples share this many blocks, and sharing saves this part of their tokens.
_LEAST_BLOCKS, _LEAST_SAVING = 2, 0.2
# Trees that save less than this part of all tokens are there by chance, and the corpus is shuffled as if it had none.
_LEAST_TOTAL_SAVING = 0.02
_SURVEYED = 33


@dataclass(frozen=True)
class Trees:
    """The samples, tree after tree. Most trees are a single sample."""

    order: Ints  # [samples] indices into the corpus
    starts: NDArray[np.bool_]  # [samples] in that order: whether a tree begins here
    shared: Ints  # [samples] in that order: about how many tokens are computed again if a tree is cut here
    has_images: bool


_FOUND: WeakKeyDictionary[Corpus, dict[bool, Trees | None]] = WeakKeyDictionary()


def find_trees(corpus: Corpus, *, in_text: bool) -> Trees | None:
    """None if every sample stands alone. Without `in_text`, only an image makes a tree."""
    if not (in_text or corpus.has_images):
        return None
    if in_text not in (found := _FOUND.setdefault(corpus, {})):  # a run is planned several times
        alone = np.arange(len(corpus))
        labels, ranks, shared = _text_trees(corpus) if in_text else (alone, alone, np.zeros_like(alone))
        if corpus.has_images:
            prefixes = corpus.image_prefixes()
            by_image = np.unique(prefixes + corpus.source_ids.astype(np.uint64), return_inverse=True)[1]
            labels = np.where(prefixes != 0, len(corpus) + by_image, labels)
            # Shuffled, so that a sorted file whose rows all have one image still gives mixed steps.
            ranks = np.where(prefixes != 0, random_order(0).permutation(len(corpus)), ranks)
            shared = np.where(prefixes != 0, corpus.image_tokens, shared)
        order = np.lexsort((ranks, labels))
        starts = np.append(True, np.diff(labels[order]) != 0)
        found[in_text] = None if starts.all() else Trees(order, starts, shared[order], corpus.has_images)
    return found[in_text]


def usual_tree_tokens(corpus: Corpus, trees: Trees) -> int:
    """Half of all tokens are in trees of at most this size."""
    sizes = np.add.reduceat(corpus.lengths[trees.order].astype(np.int64), np.flatnonzero(trees.starts))
    return int(np.quantile(sizes, 0.5, method="inverted_cdf", weights=sizes))


def common_prompt_tokens(corpus: Corpus) -> float:
    """How many tokens a sample usually shares with one of a few others from all over the corpus."""
    chosen = evenly_spaced(len(corpus), _SURVEYED).tolist()
    rows = with_image_numbers([corpus.tokens(n) for n in chosen], [images_of(corpus, n) for n in chosen])
    return float(np.median(find_prefixes(rows)[1]))


def _text_trees(corpus: Corpus) -> tuple[Ints, Ints, Ints]:
    """For each sample: a label for its tree, its place in the sorted order, and what it shares with the one before."""
    order, shared, prompts = _sorted(corpus)
    ranks = np.argsort(order)
    joins = shared >= prompts + _LEAST_BLOCKS * _BLOCK
    labels = order[np.maximum.accumulate(np.where(joins, 0, np.arange(len(order))))][ranks]
    # A chat's first answer may be too short to show where it belongs. It goes with its row's last sample.
    ends_row = np.diff(corpus.numbers("record"), append=-1) | np.diff(corpus.source_ids, append=-1)
    lasts = np.flatnonzero(ends_row)
    labels = labels[lasts[np.searchsorted(lasts, np.arange(len(order)))]]
    saved = np.bincount(labels, ((shared - prompts) * joins)[ranks], len(order))
    tokens = np.bincount(labels, corpus.lengths - prompts[ranks], len(order))
    is_tree = (saved > 0) & (saved >= _LEAST_SAVING * tokens)
    if saved[is_tree].sum() < _LEAST_TOTAL_SAVING * tokens.sum():
        is_tree[:] = False
    return np.where(is_tree[labels], labels, -1 - np.arange(len(order))), ranks, shared[ranks]


def _sorted(corpus: Corpus) -> tuple[Ints, Ints, Ints]:
    """An order in which samples with one prefix are neighbours. In that order: the tokens that each shares with the one
    before, and those of its common prompt. Both are rounded down to whole blocks."""
    count = len(corpus)
    order, shared, prompts = np.arange(count), np.zeros(count, np.int64), np.zeros(count, np.int64)
    chats = np.unique(corpus.numbers("group"), return_inverse=True)[1]
    in_source = _distinct(corpus.source_ids.astype(np.int64), chats)
    most_chats = np.minimum(np.maximum(_COMMON, _COMMON_SHARE * in_source), np.maximum(1, in_source // 2))
    places, nodes, depth = np.arange(count), corpus.source_ids.astype(np.int64), 0
    while len(places):
        samples = order[places]
        is_long = corpus.lengths[samples] >= depth + _BLOCK
        hashes = np.zeros(len(places), np.uint64)
        for part in np.array_split(np.flatnonzero(is_long), 1 + len(places) // _SAMPLES_AT_ONCE):
            hashes[part] = (corpus.token_blocks(samples[part], depth, _BLOCK).astype(np.uint64) + 1) @ _FACTORS
        by_block = np.lexsort((hashes, nodes))
        order[places], hashes, depth = samples[by_block], hashes[by_block], depth + _BLOCK
        continues = np.append(False, (np.diff(nodes) == 0) & (np.diff(hashes) == 0)) & is_long[by_block]
        shared[places[continues]] = depth
        nodes, samples = np.cumsum(~continues) - 1, order[places]
        # The samples of a node have had the same prefix so far, so sorting them has not changed `prompts`.
        could_be_common = prompts[places] == depth - _BLOCK
        counts = _distinct(nodes[could_be_common], chats[samples[could_be_common]], len(places))
        prompts[places[counts[nodes] > most_chats[corpus.source_ids[samples]]]] = depth
        has_company = continues | np.append(continues[1:], False)
        places, nodes = places[has_company], nodes[has_company]
    return order, shared, prompts


def _distinct(owners: Ints, values: Ints, size: int = 0) -> Ints:
    """For each owner, the count of its distinct values. Both are below 2**31."""
    return np.bincount(np.unique(owners << 32 | values) >> 32, minlength=size)
