"""Which samples are held out. A sample's side depends on its own group's hash and on nothing else."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sft_app.config.data import DataConfig
from sft_app.data.corpus import Corpus

# 2^64 divided by the golden ratio: multiples of it spread evenly over the 64-bit range.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Split:
    train: NDArray[np.bool_]
    validation: NDArray[np.bool_]
    notes: list[str]
    warnings: list[str]


def split_samples(corpus: Corpus, options: DataConfig) -> Split:
    """With `val_path`, the corpus's last source is the validation data."""
    groups = corpus.numbers("group")
    notes, warnings = [], []
    if options.val_path is not None:
        held_out = corpus.source_ids == len(corpus.sources) - 1
        if shared := int(np.isin(groups[held_out], groups[~held_out]).sum()):
            warnings.append(f"{shared:,} validation samples have a prompt or group that is in the training data too.")
    else:
        held_out = groups / 2.0**64 < options.val_fraction
        for source_id in np.setdiff1d(corpus.source_ids, corpus.source_ids[~held_out]):
            held_out &= ~np.isin(groups, groups[corpus.source_ids == source_id])
            warnings.append(
                f"All of source '{corpus.sources[source_id]}' fell to validation, so it is used for training instead."
            )
        if options.val_fraction and not held_out.any():
            notes.append("No sample fell to validation. For a validation loss, raise data.val_fraction.")

    validation = held_out.copy()
    candidates = np.flatnonzero(held_out)
    if options.val_max_samples is not None and len(candidates) > options.val_max_samples:
        # Mixing in the row keeps the choice from being a few whole groups.
        order = np.argsort((groups[candidates] + corpus.rows[candidates].astype(np.uint64)) * _SPREAD, kind="stable")
        validation[candidates[order[options.val_max_samples :]]] = False
        notes.append(f"Validation uses {options.val_max_samples:,} of the {len(candidates):,} samples held out.")
    return Split(~held_out, validation, notes, warnings)
