"""Finds the tokens that no target depends on: a sample's last target, and all that follows it."""

from dataclasses import replace

import numpy as np

from sft_app.packing.arrays import FILLER_TOKENS, Ints, PackArrays


def without_tails(arrays: PackArrays) -> tuple[PackArrays, Ints] | None:
    """The arrays without those tokens, and the indices of the others. None if nothing can be left out.

    The result is for the model alone. Its samples are no longer whole, so it would not pass `validate_pack`.
    """
    starts, ends = arrays.cu_seqlens[:-1], arrays.cu_seqlens[1:]
    needed_ends = np.where(ends <= arrays.held, ends, starts).astype(np.int64)
    np.maximum.at(needed_ends, np.searchsorted(ends, arrays.target_positions, "right"), arrays.target_positions + 1)
    for segment in np.flatnonzero(arrays.parents >= 0)[::-1].tolist():
        if needed_ends[segment] > starts[segment]:
            needed_ends[arrays.parents[segment]] = ends[arrays.parents[segment]]
    lengths = needed_ends - starts
    if not arrays.held + FILLER_TOKENS <= lengths.sum() < ends[-1]:
        return None
    is_needed = np.arange(ends[-1]) < np.repeat(needed_ends, ends - starts)
    kept, numbers = np.flatnonzero(is_needed), np.append(np.cumsum(lengths > 0) - 1, -1)
    shorter = replace(
        arrays,
        input_ids=arrays.input_ids[kept],
        labels=arrays.labels[kept],
        position_ids=arrays.position_ids[kept],
        cu_seqlens=np.cumsum([0, *lengths[lengths > 0]], dtype=np.int32),
        max_seqlen=int(lengths.max()),
        target_positions=np.searchsorted(kept, arrays.target_positions),
        parents=numbers[arrays.parents[lengths > 0]].astype(np.int32),
        sample_segments=arrays.sample_segments[:0],
    )
    return shorter, kept
