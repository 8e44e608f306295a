"""Compares what the model is handed with the samples as they stand in the corpus. Runs no model."""

from collections.abc import Sequence

import numpy as np

from sft_app.model.attention.segments import Segments
from sft_app.model.batch import PackedBatch
from sft_app.model.checks.verdict import Check
from sft_app.packing.arrays import Ints, PackArrays
from sft_app.packing.step import Sample


def check_structure(arrays: PackArrays, samples: Sequence[Sample]) -> list[Check]:
    batch = PackedBatch.from_arrays(arrays)
    places = [arrays.sample_positions(index) for index in range(len(samples))]
    tokens = [(batch.input_ids.numpy()[place], sample.tokens) for place, sample in zip(places, samples, strict=True)]
    positions = [(batch.position_ids.numpy()[place], np.arange(len(place))) for place in places]
    return [
        _equal("tokens", samples, tokens, "as in the corpus", "the pack holds other tokens than the sample"),
        _boundaries(Segments(batch), len(batch.input_ids), samples, places),
        _equal("positions", samples, positions, "count from 0", "positions are not reset at the start of each sample"),
        _labels(batch, samples, places),
    ]


def _first_difference(found: Ints, wanted: Ints) -> int | None:
    length = min(len(found), len(wanted))
    differing = np.flatnonzero(found[:length] != wanted[:length])
    return int(differing[0]) if len(differing) else None if len(found) == len(wanted) else length


def _equal(name: str, samples: Sequence[Sample], pairs: list[tuple[Ints, Ints]], claim: str, cause: str) -> Check:
    for sample, (found, wanted) in zip(samples, pairs, strict=True):
        if (token := _first_difference(found, wanted)) is not None:
            return Check(name, False, "not what the sample alone would have", cause, sample.id, token)
    return Check(name, True, f"{sum(len(found) for found, _ in pairs)} in {len(samples)} samples, {claim}")


def _boundaries(segments: Segments, length: int, samples: Sequence[Sample], places: list[Ints]) -> Check:
    """What the kernel lets a sample's last token see has to be that sample, and nothing else."""
    offsets = segments.offsets
    if offsets[0] != 0 or offsets[-1] != length or segments.cu_seqlens.tolist() != offsets:
        return Check("cu_seqlens", False, f"does not cover the {length} tokens", "offsets of another pack")
    for sample, place in zip(samples, places, strict=True):
        keys = segments.keys_of(int(np.searchsorted(offsets, place[-1], side="right")) - 1)
        if (token := _first_difference(keys, place)) is not None:
            wrong = len(np.setxor1d(keys, place))
            ends = np.array([other[-1] + 1 for other in places])
            shift = int(np.abs(ends[:, None] - np.array(offsets)).min(axis=1).max())
            cause = (
                "no boundaries between the samples" if len(offsets) == 2 else f"a boundary is off by {shift or wrong}"
            )
            token = min(token, len(place) - 1)
            return Check("cu_seqlens", False, "a segment is not its sample", cause, sample.id, token)
    return Check("cu_seqlens", True, f"{len(offsets) - 1} segments cover all {length} tokens")


def _labels(batch: PackedBatch, samples: Sequence[Sample], places: list[Ints]) -> Check:
    expected = sum(int(sample.mask[1:].sum()) for sample in samples)
    finding = f"{len(batch.target_ids)} supervised, {expected} in the corpus"
    for index, (sample, place) in enumerate(zip(samples, places, strict=True)):
        mine = batch.target_samples == index
        found = set(zip(batch.target_positions[mine].tolist(), batch.target_ids[mine].tolist(), strict=True))
        before = np.flatnonzero(sample.mask[1:])
        if wrong := found ^ set(zip(place[before].tolist(), sample.tokens[before + 1].tolist(), strict=True)):
            position = min(wrong)[0]
            cause = "the loss mask is not the sample's" if position in place[:-1] else "a label across a boundary"
            return Check("labels", False, finding, cause, sample.id, int(np.searchsorted(place, position)))
    return Check("labels", len(batch.target_ids) == expected, finding, "a target is counted twice")
