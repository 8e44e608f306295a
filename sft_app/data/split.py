"""Which samples are held out. For a given share, a sample's side depends on its group's hash and on nothing else."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sft_app.config.data import DataConfig
from sft_app.data.corpus import Corpus
from sft_app.errors import InputError
from sft_app.notices import Notice, warning

# 2^64 divided by the golden ratio: multiples of it spread evenly over the 64-bit range.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
# `auto` holds out the most of: a fifth of the chats up to 30, a tenth up to 100, and 2% up to 2,000.
_AUTO_SHARES = ((5, 30), (10, 100), (50, 2000))
_OTHER_GROUP = (
    "If they only share a prompt, or a chat id that each file counts for itself, name a column that tells them apart "
    "as data.columns.group, or leave that key empty."
)
_FEWEST_CHATS = 10
_MOST_HELD_OUT = 0.3  # of the samples, since one chat may have given many


class Split(NamedTuple):
    train: Corpus
    validation: Corpus
    fraction: float  # `data.val_fraction`, as a number
    notices: list[Notice]


def split_samples(corpus: Corpus, options: DataConfig, *, keep_overlap: bool = False) -> Split:
    """With `val_path`, the last source is the validation data. Copies of it are trained on only with `keep_overlap`."""
    groups, notices = corpus.numbers("group"), []
    fraction, left_out = options.val_fraction, np.zeros(len(corpus), bool)
    if options.val_path is not None:
        fraction = 0.0 if fraction == "auto" else fraction
        held_out = corpus.source_ids == len(corpus.sources) - 1
        overlap = _also_held_out(corpus, held_out)
        related = "an image, a prompt or a chat" if corpus.has_images else "a prompt or a chat"
        subject = f"{overlap.sum():,} training samples have {related} that is in data.val_path too"
        if overlap.any() and keep_overlap:
            notices.append(warning("validation_overlap", f"{subject}. This run began with them, and keeps them."))
        elif overlap.any():
            _require_enough_left(corpus, overlap, options)
            left_out = overlap
            notices.append(Notice("validation_overlap", f"{subject}, and are not trained on. {_OTHER_GROUP}"))
    else:
        fraction = _auto_fraction(groups) if fraction == "auto" else fraction
        held_out = groups / 2.0**64 < fraction
        for source_id in np.setdiff1d(corpus.source_ids, corpus.source_ids[~held_out]):
            held_out &= ~np.isin(groups, groups[corpus.source_ids == source_id])
            name = corpus.sources[source_id]
            text = f"All of source '{name}' fell to validation, so it is used for training instead."
            notices.append(warning("source_not_held_out", text))
        if options.val_fraction and not held_out.any():
            text = "No sample fell to validation. For a validation loss, raise data.val_fraction."
            notices.append(Notice("no_validation", text))

    validation = held_out.copy()
    candidates = np.flatnonzero(held_out)
    if options.val_max_samples is not None and len(candidates) > options.val_max_samples:
        # Mixing in the row keeps the choice from being a few whole groups.
        order = np.argsort((groups[candidates] + corpus.rows[candidates].astype(np.uint64)) * _SPREAD, kind="stable")
        validation[candidates[order[options.val_max_samples :]]] = False
        text = f"Validation uses {options.val_max_samples:,} of the {len(candidates):,} samples held out."
        notices.append(Notice("validation_capped", text))
    return Split(corpus.where(~held_out & ~left_out), corpus.where(validation), fraction, notices)


def _auto_fraction(groups: NDArray[np.uint64]) -> float:
    """Resolves `val_fraction=auto` to a short decimal. In a saved config, it gives the same split again."""
    hashes, sizes = np.unique(groups / 2.0**64, return_counts=True)
    if len(hashes) < _FEWEST_CHATS:
        return 0.0
    wanted = max(min(len(hashes) // one_in, most) for one_in, most in _AUTO_SHARES)
    count = min(wanted, int(np.searchsorted(np.cumsum(sizes), _MOST_HELD_OUT * len(groups), side="right")))
    if not count:
        return 0.0
    last_in, first_out = hashes[count - 1 : count + 1].tolist()
    rounded = (round((last_in + first_out) / 2, digits) for digits in range(2, 18))
    return float(next((share for share in rounded if last_in < share <= first_out), first_out))


def _also_held_out(corpus: Corpus, held_out: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The training samples with a validation sample's group, or with its tokens."""
    found = np.zeros(len(corpus), bool)
    found[~held_out] = in_common(corpus.where(~held_out), corpus.where(held_out))
    return found


def in_common(corpus: Corpus, other: Corpus) -> NDArray[np.bool_]:
    """Which samples of `corpus` have the group or the tokens of one of `other`."""
    found = np.isin(corpus.numbers("group"), other.numbers("group"))
    ours, theirs = (part.lengths.astype(np.int64) << 32 | part.supervised for part in (corpus, other))
    contents = set(map(other.content_hash, np.flatnonzero(np.isin(theirs, ours[~found])).tolist()))
    for index in np.flatnonzero(~found & np.isin(ours, theirs)).tolist():
        found[index] = corpus.content_hash(index) in contents
    return found


def _require_enough_left(corpus: Corpus, overlap: NDArray[np.bool_], options: DataConfig) -> None:
    for source_id in np.unique(corpus.source_ids[overlap]):
        members = overlap[corpus.source_ids == source_id]
        if members.all() or members.mean() > options.max_dropped_fraction:
            accept = "" if members.all() else " To train on the rest, set data.max_dropped_fraction=1."
            raise InputError(
                f"{members.sum():,} of the {len(members):,} samples of source '{corpus.sources[source_id]}' have a "
                "prompt or a chat that is in data.val_path too, and held-out rows are not trained on. Name other "
                f"validation data. {_OTHER_GROUP}{accept}"
            )
