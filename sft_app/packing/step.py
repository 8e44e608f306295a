"""What the plan hands to the layout, and the layout to the assembly."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from sft_app.data.images.files import PlacedImage
from sft_app.packing.arrays import FILLER_TOKENS, Ints


class Samples(Protocol):
    """Where token ids come from. Such as a `Corpus`."""

    def tokens(self, index: int, /) -> Ints: ...
    def loss_mask(self, index: int, /) -> NDArray[np.bool_]: ...
    def sample_id(self, index: int, /) -> str: ...


def images_of(samples: Samples, index: int) -> tuple[PlacedImage, ...]:
    """Only a source of samples that has images needs a method for them."""
    return tuple(samples.images(index)) if getattr(samples, "has_images", False) else ()  # type: ignore[attr-defined]


class Sample(NamedTuple):
    id: str
    tokens: Ints  # (tokens,)
    mask: NDArray[np.bool_]  # (tokens,): which are supervised
    images: tuple[PlacedImage, ...] = ()


@dataclass(frozen=True)
class Step:
    """One optimizer step, as pieces. A piece is a whole sample unless the strategy cuts."""

    number: int  # from 1
    samples: Ints  # [pieces] index in the corpus
    starts: Ints  # [pieces] the first token's position in its sample
    lengths: Ints  # [pieces]
    packs: Ints  # [pieces] the planned pack, from 0

    @classmethod
    def of(cls, samples: Ints, lengths: Ints) -> "Step":
        """A step outside any plan, of whole samples."""
        return cls(1, samples, np.zeros_like(samples), lengths, np.arange(len(samples)))

    def without(self, samples: Collection[int]) -> "Step":
        keep = ~np.isin(self.samples, list(samples))
        return Step(self.number, self.samples[keep], self.starts[keep], self.lengths[keep], self.packs[keep])

    def spans(self) -> list[tuple[int, slice]]:
        """For each piece, its sample and the part of that sample's tokens."""
        pieces = zip(self.samples.tolist(), self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [(sample, slice(start, start + length)) for sample, start, length in pieces]


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass: some pieces, a prefix that is held for later passes, or a filler that keeps ranks in sync."""

    pieces: Ints  # [pieces] indices into the step's arrays, in the order of the assembled sample_ids
    shared: Ints  # [pieces] the leading tokens that each piece takes over from the one before, or from the held prefix
    padded: bool
    computed_tokens: int
    attention_pairs: int  # (query, key) pairs under the causal mask
    cost: float  # estimated FLOPs, in units of one token's pass through the weights
    held: int = 0  # the leading tokens of `prefix_piece` that earlier passes have computed
    prefix_piece: int = -1
    is_prefix: bool = False  # it computes the next tokens of `prefix_piece`, and holds them
    depth: int = 0  # how many earlier passes still wait for their backward pass

    @property
    def is_filler(self) -> bool:
        return not len(self.pieces) and self.prefix_piece < 0


def causal_pairs(lengths: Ints) -> Ints:
    return lengths * (lengths + 1) // 2


FILLER = MicroBatch(np.zeros(0, np.int64), np.zeros(0, np.int64), False, FILLER_TOKENS, 3, float(FILLER_TOKENS))
