"""One micro-batch as flat NumPy arrays, and the check that attention, positions and loss stay within each sample."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sft_app.data.images.files import PlacedImage
from sft_app.errors import RunError

Ints = NDArray[np.signedinteger[Any]]
IGNORE_LABEL = -100
FILLER_TOKENS = 2


class PackError(RunError):
    """A micro-batch breaks an invariant."""


@dataclass(frozen=True)
class PackArrays:
    """Tokens are stored in segments. A sample is one segment or, when prefixes are shared, a chain of them.

    A padded layout has `rows` rows of one width: a sample, then a padding segment that belongs to no sample.
    """

    input_ids: Ints  # [tokens]
    labels: Ints  # [tokens] unshifted; a shared token has its label if any sample supervises it
    position_ids: Ints  # [tokens]
    cu_seqlens: Ints  # [segments + 1]
    max_seqlen: int
    sample_ids: tuple[str, ...]
    target_positions: Ints  # [targets] the position whose output predicts the target
    target_ids: Ints  # [targets]
    target_samples: Ints  # [targets] index into sample_ids
    parents: Ints  # [segments] the segment that each one continues, or -1; segments come in depth-first pre-order
    sample_segments: Ints  # [samples] each sample's last segment
    rows: int = 1
    cut_samples: tuple[int, ...] = ()  # indices of samples that were cut to fit, and so may have no target
    sample_weights: NDArray[np.float32] | None = None  # [samples] loss weights; None if all are 1
    images: tuple[PlacedImage, ...] = ()  # in the tokens' order, with flat positions. A shared one is there once
    # Within a step, earlier passes have computed the first `held` tokens. Run alone, a micro-batch computes them too.
    held: int = 0
    is_prefix: bool = False  # this and `depth` are those of its `MicroBatch`
    depth: int = 0

    def sample_positions(self, sample: int) -> Ints:
        """The flat positions of a sample's tokens, in order."""
        parts = []
        segment = int(self.sample_segments[sample])
        while segment >= 0:
            parts.append(np.arange(self.cu_seqlens[segment], self.cu_seqlens[segment + 1], dtype=np.int64))
            segment = int(self.parents[segment])
        return np.concatenate(parts[::-1])


def validate_pack(arrays: PackArrays) -> None:
    """Raise PackError, naming the invariant, unless attention, position and loss all stay inside each sample."""
    _check_offsets(arrays)
    _check_tree(arrays)
    _check_positions(arrays)
    _check_targets(arrays)
    _check_images(arrays)


def _require(holds: object, invariant: str) -> None:
    if not holds:
        raise PackError(f"Broken micro-batch: {invariant}.")


def _within(values: Ints, count: int) -> bool:
    return bool(((values >= 0) & (values < count)).all())


def _check_offsets(arrays: PackArrays) -> None:
    total, offsets = len(arrays.input_ids), arrays.cu_seqlens
    _require(
        arrays.input_ids.shape == arrays.labels.shape == arrays.position_ids.shape == (total,),
        "input_ids, labels and position_ids must be flat and of one length",
    )
    _require(offsets.dtype == np.int32, "cu_seqlens must be int32")
    _require(len(offsets) >= 2 and offsets[0] == 0, "cu_seqlens must start at 0")
    _require((np.diff(offsets) > 0).all(), "cu_seqlens must rise strictly")
    _require(offsets[-1] == total, "cu_seqlens must end at the length")
    _require(arrays.max_seqlen == np.diff(offsets).max(), "max_seqlen must be the longest segment")
    _require(
        arrays.rows >= 1 and total % arrays.rows == 0 and set(range(0, total, total // arrays.rows)) <= set(offsets),
        "rows must be of one width, and each must start a segment",
    )


def _check_tree(arrays: PackArrays) -> None:
    segments = len(arrays.cu_seqlens) - 1
    _require(len(arrays.parents) == segments, "parents must have one entry for each segment")
    path: list[int] = []
    for segment, parent in enumerate(arrays.parents.tolist()):
        while path and path[-1] != parent:
            path.pop()
        _require(path or parent == -1, "segments must follow their parents in depth-first order")
        path.append(segment)
    _require(
        len(arrays.sample_segments) == len(arrays.sample_ids) and _within(arrays.sample_segments, segments),
        "sample_segments must name one segment for each sample",
    )
    chain = int(np.searchsorted(arrays.cu_seqlens, arrays.held))
    _require(
        chain < segments
        and arrays.cu_seqlens[chain] == arrays.held
        and np.array_equal(arrays.parents[:chain], np.arange(chain) - 1),
        "the held tokens must be whole segments that continue each other, and others must follow",
    )


def _check_positions(arrays: PackArrays) -> None:
    starts, ends = arrays.cu_seqlens[:-1], arrays.cu_seqlens[1:]
    first = np.where(arrays.parents < 0, 0, arrays.position_ids[ends[arrays.parents] - 1] + 1)
    expected = np.arange(ends[-1]) + np.repeat(first - starts, ends - starts)
    _require(np.array_equal(arrays.position_ids, expected), "each sample's positions must count from 0")


def _check_images(arrays: PackArrays) -> None:
    for start, end, file, _ in arrays.images:
        first, last = np.searchsorted(arrays.cu_seqlens, [start, end - 1], side="right")
        _require(first == last, f"the image {file.path} is split")
        _require((arrays.labels[start:end] == IGNORE_LABEL).all(), f"the image {file.path} has a label")


def _check_targets(arrays: PackArrays) -> None:
    positions, owners = arrays.target_positions, arrays.target_samples
    _require(len(positions) == len(arrays.target_ids) == len(owners), "the target arrays must be of one length")
    _require(_within(positions, len(arrays.input_ids)), "a target's position must lie in the micro-batch")
    _require(_within(owners, len(arrays.sample_ids)), "a target must belong to a sample")
    predicted = np.zeros(len(arrays.input_ids), dtype=bool)
    by_owner = np.argsort(owners, kind="stable")
    bounds = np.searchsorted(owners[by_owner], np.arange(len(arrays.sample_ids) + 1))
    for sample, name in enumerate(arrays.sample_ids):
        targets, places = by_owner[bounds[sample] : bounds[sample + 1]], arrays.sample_positions(sample)
        _require(len(targets) or sample in arrays.cut_samples, f"sample {name} has no target")
        # A position id is the token's index in its sample, which _check_positions has established.
        index = arrays.position_ids[positions[targets]]
        _require(
            (index < len(places) - 1).all() and np.array_equal(places[index], positions[targets]),
            f"a target of sample {name} lies across a boundary",
        )
        _require(np.bincount(index).max(initial=0) <= 1, f"a target of sample {name} is counted twice")
        following = places[index + 1]
        _require((arrays.labels[following] != IGNORE_LABEL).all(), f"a target of sample {name} lies in its prompt")
        _require(
            np.array_equal(arrays.input_ids[following], arrays.target_ids[targets]),
            f"a target of sample {name} is not its next token",
        )
        predicted[following] = True
    labelled = arrays.labels != IGNORE_LABEL
    _require(
        not (labelled & (arrays.position_ids == 0)).any(), "a label on a sample's first token lies across a boundary"
    )
    _require(np.array_equal(labelled, predicted), "every label must have a target")
    _require(np.array_equal(arrays.labels[labelled], arrays.input_ids[labelled]), "labels must be unshifted input_ids")
