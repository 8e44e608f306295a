"""Which samples are held out. A sample's side depends on its own group's hash and on nothing else."""

import numpy as np

from sft_app.config.data import DataConfig
from sft_app.data.corpus import Corpus
from sft_app.notices import Notice, warning

# 2^64 divided by the golden ratio: multiples of it spread evenly over the 64-bit range.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


def split_samples(corpus: Corpus, options: DataConfig) -> tuple[Corpus, Corpus, list[Notice]]:
    """The training and the validation samples. With `val_path`, the corpus's last source is the validation data."""
    groups = corpus.numbers("group")
    notices = []
    if options.val_path is not None:
        held_out = corpus.source_ids == len(corpus.sources) - 1
        if shared := int(np.isin(groups[held_out], groups[~held_out]).sum()):
            text = f"{shared:,} validation samples have a prompt or group that is in the training data too."
            notices.append(warning("validation_overlap", text))
    else:
        held_out = groups / 2.0**64 < options.val_fraction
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
    return corpus.where(~held_out), corpus.where(validation), notices
