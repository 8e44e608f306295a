"""Turn a micro-batch's samples into the arrays that the model reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sft_app.data.images.files import PlacedImage
from sft_app.packing.arrays import FILLER_TOKENS, IGNORE_LABEL, Ints, PackArrays, PackError, validate_pack
from sft_app.packing.prefixes import MIN_SHARED_RUN, find_prefixes, with_image_numbers
from sft_app.packing.step import MicroBatch, Sample, Samples, Step, images_of


@dataclass(frozen=True)
class _Piece:
    sample_id: str
    tokens: Ints
    mask: NDArray[np.bool_]
    images: tuple[PlacedImage, ...] = ()
    cut: bool = False


@dataclass
class _Segments:
    """The tokens of a micro-batch, in the order in which they are stored."""

    tokens: list[Ints] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    positions: list[Ints] = field(default_factory=list)
    offsets: list[int] = field(default_factory=lambda: [0])

    def add(self, tokens: Ints, parent: int = -1) -> int:
        first = 0 if parent < 0 else int(self.positions[parent][-1]) + 1
        self.tokens.append(tokens)
        self.parents.append(parent)
        self.positions.append(np.arange(first, first + len(tokens)))
        self.offsets.append(self.offsets[-1] + len(tokens))
        return len(self.tokens) - 1

    def places(self, chain: Sequence[int]) -> Ints:
        return np.concatenate([np.arange(self.offsets[segment], self.offsets[segment + 1]) for segment in chain])


def assemble(micro_batch: MicroBatch, step: Step, samples: Samples, pad_id: int = 0) -> PackArrays:
    """The validated arrays of one micro-batch of a laid-out step."""
    pieces = []
    for index in micro_batch.pieces.tolist():
        sample, start, length = int(step.samples[index]), int(step.starts[index]), int(step.lengths[index])
        tokens, span = samples.tokens(sample), slice(start, start + length)
        mask, images = samples.loss_mask(sample)[span], images_of(samples, sample)
        pieces.append(_Piece(samples.sample_id(sample), tokens[span], mask, images, cut=length < len(tokens)))
    prefix = np.zeros(0, np.int64)
    if micro_batch.prefix_piece >= 0:
        sample, start = int(step.samples[micro_batch.prefix_piece]), int(step.starts[micro_batch.prefix_piece])
        prefix = samples.tokens(sample)[start:]
    if micro_batch.is_prefix and not micro_batch.is_filler:
        arrays = prefix_arrays(prefix[: micro_batch.held + micro_batch.computed_tokens], micro_batch.held)
    else:
        order, held = np.arange(len(pieces)), prefix[: micro_batch.held]
        arrays = _build(pieces, order, micro_batch.shared, micro_batch.padded, pad_id, held)
    arrays = replace(arrays, is_prefix=micro_batch.is_prefix, depth=micro_batch.depth)
    weights = getattr(samples, "weights", None)
    return arrays if weights is None else replace(arrays, sample_weights=weights[step.samples[micro_batch.pieces]])


def prefix_arrays(tokens: Ints, held: int = 0) -> PackArrays:
    """The pass that computes and holds `tokens`, less the first `held`. It has no sample, and so no target."""
    ends, nothing = [held, len(tokens)] if held else [len(tokens)], np.zeros(0, np.int64)
    return PackArrays(
        input_ids=tokens.astype(np.int64),
        labels=np.full(len(tokens), IGNORE_LABEL),
        position_ids=np.arange(len(tokens)),
        cu_seqlens=np.array([0, *ends], np.int32),
        max_seqlen=max(held, len(tokens) - held),
        sample_ids=(),
        target_positions=nothing,
        target_ids=nothing,
        target_samples=nothing,
        parents=np.arange(len(ends), dtype=np.int32) - 1,
        sample_segments=nothing.astype(np.int32),
        held=held,
        is_prefix=True,
    )


def in_two_passes(arrays: PackArrays) -> list[PackArrays]:
    """Holds the first segment, which others have to continue."""
    held = int(arrays.cu_seqlens[1])
    return [prefix_arrays(arrays.input_ids[:held]), replace(arrays, held=held, depth=1)]


def pack_samples(
    samples: Sequence[Sample | tuple[str, ArrayLike, ArrayLike]],
    *,
    share_prefixes: bool = False,
    padded: bool = False,
    pad_id: int = 0,
    min_run: int = MIN_SHARED_RUN,
) -> PackArrays:
    """One validated micro-batch from samples, or (id, tokens, loss mask) triples. `sample_ids` keeps their order."""
    if share_prefixes and padded:
        raise ValueError("Padded rows cannot share prefixes.")
    pieces = [
        _Piece(name, np.asarray(tokens), np.asarray(mask, dtype=bool), images[0] if images else ())
        for name, tokens, mask, *images in samples
    ]
    if share_prefixes:
        rows = with_image_numbers([piece.tokens for piece in pieces], [piece.images for piece in pieces])
        order, shared = find_prefixes(rows, min_run)
    else:
        order, shared = np.arange(len(pieces)), np.zeros(len(pieces), dtype=np.int64)
    return _build(pieces, order, shared, padded, pad_id)


def _build(
    pieces: Sequence[_Piece], order: Ints, shared: Ints, padded: bool, pad_id: int, held: Ints | None = None
) -> PackArrays:
    """Store the `held` tokens, then `pieces` in `order`, each less the `shared` tokens that it has from before."""
    held = np.zeros(0, np.int64) if held is None else held
    segments = _Segments()
    chains: list[list[int]] = [[] for _ in pieces]
    width = max((len(piece.tokens) for piece in pieces), default=0)
    path: list[tuple[int, int]] = []  # the last piece's segments, each with the depth at which it ends
    depths = [0, *shared.tolist()]
    for index, depth, forks in zip([None, *order.tolist()], depths, _later_forks(depths), strict=True):
        tokens = held if index is None else pieces[index].tokens
        path = [(segment, end) for segment, end in path if end <= depth]
        for end in (*forks, len(tokens)):
            if end > depth:
                path.append((segments.add(tokens[depth:end], path[-1][0] if path else -1), end))
                depth = end
        if index is None:
            continue
        chains[index] = [segment for segment, _ in path]
        if padded and len(tokens) < width:
            segments.add(np.full(width - len(tokens), pad_id))
    # A pass needs tokens, and the compiler would make another graph for a single one.
    if not pieces or (len(held) and segments.offsets[-1] - len(held) < FILLER_TOKENS):
        segments.add(np.full(FILLER_TOKENS, pad_id))

    input_ids = np.concatenate(segments.tokens, dtype=np.int64)
    labels = np.full_like(input_ids, IGNORE_LABEL)
    targets = [np.empty((3, 0), dtype=np.int64)]
    images: dict[int, PlacedImage] = {}
    for index, (piece, chain) in enumerate(zip(pieces, chains, strict=True)):
        places = segments.places(chain)
        for start, end, file, pixel_values in piece.images:
            if end > len(places):
                raise PackError(f"Broken micro-batch: an image of sample {piece.sample_id} is cut off.")
            placed = PlacedImage(int(places[start]), int(places[end - 1]) + 1, file, pixel_values)
            if images.setdefault(placed.start, placed).file.hash != file.hash:
                raise PackError(f"Broken micro-batch: sample {piece.sample_id} shares the tokens of another image.")
        supervised = np.flatnonzero(piece.mask[1:]) + 1  # nothing predicts a piece's first token
        labels[places[supervised]] = piece.tokens[supervised]
        targets.append(np.stack([places[supervised - 1], piece.tokens[supervised], np.full(len(supervised), index)]))
    target_positions, target_ids, target_samples = np.concatenate(targets, axis=1, dtype=np.int64)
    arrays = PackArrays(
        input_ids=input_ids,
        labels=labels,
        position_ids=np.concatenate(segments.positions, dtype=np.int64),
        cu_seqlens=np.array(segments.offsets, dtype=np.int32),
        max_seqlen=max(map(len, segments.tokens)),
        sample_ids=tuple(piece.sample_id for piece in pieces),
        target_positions=target_positions,
        target_ids=target_ids,
        target_samples=target_samples,
        parents=np.array(segments.parents, dtype=np.int32),
        sample_segments=np.array([chain[-1] for chain in chains], dtype=np.int32),
        rows=len(pieces) if padded and pieces else 1,
        cut_samples=tuple(index for index, piece in enumerate(pieces) if piece.cut),
        images=tuple(sorted(images.values())),
        held=len(held),
    )
    validate_pack(arrays)
    return arrays


def _later_forks(shared: list[int]) -> list[list[int]]:
    """For each piece, the rising depths at which later pieces leave its tokens. Its segments have to end there."""
    forks: list[list[int]] = []
    depths: list[int] = []
    for depth in reversed(shared):
        forks.append(depths)
        depths = [*(earlier for earlier in depths if earlier < depth), depth]
    return forks[::-1]
